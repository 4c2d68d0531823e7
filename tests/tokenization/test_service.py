"""The service gives every request a prompt, whatever goes wrong."""

import json
import threading
from unittest.mock import Mock

import pytest

from extproc.prompts import apis
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.service import thread_count
from extproc.types import Request
from tests.support.fleets import local_service


async def tokenize(tokenizer, body, **request_fields):
    """The prompt of a completion request, and the reasons of the fall-backs that were counted."""
    metrics = Metrics()
    service = local_service(tokenizer, metrics)
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    prompt = await service.tokenize(Request("/v1/completions", raw, **request_fields))
    return prompt, [sample.labels["reason"] for sample in metrics.fallbacks.collect()[0].samples if sample.value]


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff\xfe", b"[" * 50_000, {}, {"prompt": []}, {"prompt": [[]]}, {"prompt": 5}),
        *({"prompt": [-1]}, {"prompt": [2**32 - 1]}, {"prompt": [2**70]}, {"prompt": [1.5]}, {"prompt": {"a": 1}}),
        *({"prompt": "a", "model": 5}, {"prompt": "\ud800"}),
    ],
    ids=lambda body: str(body)[:30].encode("ascii", "replace").decode(),
)
async def test_an_unreadable_body_gives_a_length_and_a_counted_reason(smol, body):
    prompt, fallbacks = await tokenize(smol, body)
    assert (prompt.source, fallbacks) == ("none", ["invalid-body"])


async def test_the_deadline_includes_the_wait_before_tokenizing(smol):
    assert (await tokenize(smol, {"prompt": "a"}, waited=2.5))[1] == ["deadline"]


async def test_a_large_prompt_is_read_off_the_loop_and_given_up_at_the_deadline(smol, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(apis, "parse", lambda *_: release.wait(30))
    prompt, fallbacks = await tokenize(smol, {"prompt": "word " * 50_000}, timeout=0.01)
    release.set()
    assert (prompt.source, fallbacks) == ("none", ["deadline"])


async def test_an_error_that_quotes_the_prompt_is_logged_without_it(smol, monkeypatch):
    def parse(body):
        raise RuntimeError(body)

    log = Mock()
    monkeypatch.setattr(apis, "parse", parse)
    monkeypatch.setattr("extproc.tokenization.service.log", log)
    prompt, _ = await tokenize(smol, {"prompt": [31337, 42424]})
    assert prompt.fallback == "error"
    assert "RuntimeError" in str(log.mock_calls)
    assert "31337" not in str(log.mock_calls)
    assert not log.exception.called


@pytest.mark.parametrize(
    ("cores", "quota", "threads"),
    [(8, "max 100000", 7), (8, "400000 100000", 3), (8, "50000 100000", 1), (1, None, 1), (200, None, 64)],
)
def test_the_thread_pool_leaves_one_core_of_the_quota_free(tmp_path, monkeypatch, cores, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert thread_count(tmp_path) == threads
