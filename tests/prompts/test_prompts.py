import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from unittest.mock import Mock

import pytest
from huggingface_hub import snapshot_download

from extproc.prompts import apis
from extproc.prompts.errors import LoadError
from extproc.prompts.template import ChatTemplate
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.loader import TokenizerLoader
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.tokenization.threads import pool_size
from extproc.types import Request
from tests.support import RECORDINGS, SMOL, recorded
from tests.support.fleets import Bench

CASES = [case for name in ("cases", "models", "agents") for case in recorded(f"tokenize-{name}.jsonl")]


@functools.cache
def load(name, template):
    text = None if template == "default" else (RECORDINGS / f"templates/{template}.jinja").read_text()
    return ChatTokenizer(
        str(RECORDINGS / name) if name == "tiny-bos" else name, text, now=lambda: datetime(2026, 12, 25)
    )


async def read(model, path, body, **more):
    metrics = Metrics()
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    prompt = await TokenizerService(TokenizerState(model), None, metrics, Checks()).read(Request(path, raw, **more))
    return prompt, [sample.labels["reason"] for sample in metrics.fallbacks.collect()[0].samples if sample.value]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
async def test_recorded_requests_give_the_recorded_ids(case):
    model = load(case.get("model", SMOL), case.get("template", "default"))
    prompt, fallbacks = await read(model, case["path"], case["body"])
    if expected := case.get("token_ids"):
        assert [ids.tolist() for ids in prompt.sequences] == (expected if isinstance(expected[0], list) else [expected])
    else:
        assert prompt.length >= 1
        assert fallbacks != ["error"]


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
    prompt, fallbacks = await read(smol, "/v1/completions", body)
    assert (prompt.source, fallbacks) == ("none", ["invalid-body"])


@pytest.mark.parametrize("raw", [b'\xef\xbb\xbf{"prompt": "Hi"}', b'{"prompt": "Hi", "top_p": NaN}'])
async def test_a_body_that_only_a_lenient_parser_takes_is_still_exact(smol, raw):
    prompt, _ = await read(smol, "/team/v1/completions?trace=1", raw)
    assert prompt.sequences[0].tolist() == smol.encoder.encode("Hi").tolist()


async def test_a_large_prompt_is_read_off_the_loop_and_given_up_at_the_deadline(smol, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(apis, "parse", lambda *_: release.wait(30))
    prompt, fallbacks = await read(smol, "/v1/completions", {"prompt": "word " * 50_000}, timeout=0.01)
    release.set()
    assert (prompt.source, fallbacks) == ("none", ["deadline"])


def test_many_threads_share_one_tokenizer(smol):
    api = apis.find_api("/v1/chat/completions")
    bodies = [{"messages": [{"role": "user", "content": f"Pier {n} opens  at {n * 7}. " * 200}]} for n in range(64)]

    def tokenize(body):
        return api.read(body, smol).tokenized(smol, None).sequences[0].tolist()

    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(tokenize, bodies * 4)) == list(map(tokenize, bodies)) * 4


@pytest.mark.parametrize(
    ("cores", "quota", "threads"),
    [(8, "max 100000", 7), (8, "400000 100000", 3), (8, "50000 100000", 1), (1, None, 1), (200, None, 64)],
)
def test_the_thread_pool_leaves_one_core_of_the_quota_free(tmp_path, monkeypatch, cores, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert pool_size(tmp_path) == threads


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% set a = messages[1:] %}{% for m in a %}{% for p in m['content']|list %}{% endfor %}{% endfor %}", True),
        (
            "{% macro f(c) %}{% for p in c %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
            True,
        ),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False),
        ("{% for p in content %}{% endfor %}", True),
    ],
)
def test_content_format_is_read_from_the_template(text, parts):
    assert ChatTemplate(text).wants_parts is parts


def test_a_copy_from_an_earlier_download_serves_while_the_hub_fails(smol, monkeypatch):
    def failing(name, local_files_only=False, **more):
        if not local_files_only:
            raise OSError("404")
        return snapshot_download(name, local_files_only=True, **more)

    monkeypatch.setattr("huggingface_hub.snapshot_download", failing)
    assert ChatTokenizer(SMOL).encoder.encode("tide").tolist() == smol.encoder.encode("tide").tolist()
    with pytest.raises(LoadError, match=r"the hub did not give it \(404\)"):
        ChatTokenizer("never/downloaded")


def test_load_errors_name_their_cause(tmp_path):
    with pytest.raises(LoadError, match=r"has no tokenizer\.json"):
        ChatTokenizer(str(tmp_path))
    with pytest.raises(LoadError, match="no folder"):
        ChatTokenizer(str(tmp_path / "absent"))
    with pytest.raises(LoadError, match="line 2"):
        ChatTokenizer(str(RECORDINGS / "tiny-bos"), "\n{% if %}")


@pytest.mark.parametrize(
    ("path", "body", "like"),
    [
        ("/v1/embeddings", {"input": ["a b", "c"]}, {"prompt": ["a b", "c"]}),
        ("/v1/embeddings", {"input": [[5, 6]]}, {"prompt": [5, 6]}),
        ("/inference/v1/generate", {"token_ids": [5, 6], "model": "m"}, {"prompt": [5, 6], "model": "m"}),
        ("/generate", {"input_ids": [[5], [6]], "lora_path": "m"}, {"prompt": [[5], [6]], "model": "m"}),
        ("/generate", {"text": "a b", "cache_salt": "s"}, {"prompt": "a b", "cache_salt": "s"}),
    ],
)
async def test_embeddings_and_generate_routes_read_like_completions(path, body, like):
    model = load("tiny-bos", "default")
    prompts = [(await read(model, *each))[0] for each in ((path, body), ("/v1/completions", like))]
    ours, theirs = ((p.source, p.model, p.salt, [ids.tolist() for ids in p.sequences]) for p in prompts)
    assert ours == theirs
    assert ours[0] != "none"


def test_truncating_to_the_context_leaves_room_for_output():
    api = apis.find_api("/v1/completions")
    query = api.read({"prompt": list(range(100)), "truncate_prompt_tokens": -1}, None)
    assert query.given(context=10).sequences[0].tolist() == list(range(91, 100))


async def test_a_late_system_message_moves_to_the_front_if_the_template_refuses_it():
    strict = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and not loop.first }}"
    strict += "{{ m.content }}|{% endfor %}"
    turns = [{"role": "user", "content": "u"}, {"role": "system", "content": "late"}]
    model = ChatTokenizer(str(RECORDINGS / "tiny-bos"), strict)
    prompt, _ = await read(model, "/v1/messages", {"system": "early", "messages": turns})
    assert prompt.sequences[0].tolist() == model.encoder.encode("earlylate|u|").tolist()


async def test_a_tokenizer_that_cannot_be_had_is_tried_once_and_off_the_loop():
    bench, local, threads = Bench(1), TokenizerState(), []
    bench.endpoints[0].facts.root = "alias"

    def load(_):
        threads.append(threading.current_thread())
        raise LoadError("the hub is out of reach")

    finder, reader = (
        TokenizerLoader(bench.fleet, local, load, Checks()),
        TokenizerService(local, None, Metrics(), Checks()),
    )
    for _ in range(3):
        await finder._look()
        prompt = await reader.read(Request("/v1/completions", b'{"model": "alias", "prompt": "Hi"}'))
        assert (prompt.source, prompt.fallback) == ("approximate", "no-tokenizer")
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()
    assert "--tokenizer" in local.lack


async def test_an_error_that_quotes_the_prompt_is_logged_without_it(smol, monkeypatch):
    def parse(body):
        raise RuntimeError(body)

    monkeypatch.setattr(apis, "parse", parse)
    monkeypatch.setattr("extproc.tokenization.service.log", log := Mock())
    assert (await read(smol, "/v1/completions", {"prompt": [31337, 42424]}))[0].fallback == "error"
    assert "RuntimeError" in str(log.mock_calls)
    assert "31337" not in str(log.mock_calls)
    assert not log.exception.called
