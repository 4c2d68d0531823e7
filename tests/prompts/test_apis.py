"""Request bodies of each API give the token ids that vLLM computes for them."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from extproc.prompts import apis
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.files import load_tokenizer
from extproc.types import Request
from tests.support import RECORDINGS, SMOL, recorded
from tests.support.fleets import local_service

CASES = [case for name in ("cases", "models", "agents") for case in recorded(f"tokenize-{name}.jsonl")]


@functools.cache
def load(name, template):
    text = None if template == "default" else (RECORDINGS / f"templates/{template}.jinja").read_text()
    model = str(RECORDINGS / name) if name == "tiny-bos" else name
    return load_tokenizer(model, text, now=lambda: datetime(2026, 12, 25))


async def tokenize(tokenizer, path, body):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return await local_service(tokenizer, Metrics()).tokenize(Request(path, raw))


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
async def test_recorded_requests_give_the_recorded_ids(case):
    tokenizer = load(case.get("model", SMOL), case.get("template", "default"))
    prompt = await tokenize(tokenizer, case["path"], case["body"])
    if expected := case.get("token_ids"):
        assert [ids.tolist() for ids in prompt.sequences] == (expected if isinstance(expected[0], list) else [expected])
    else:
        assert prompt.length >= 1
        assert prompt.fallback != "error"


@pytest.mark.parametrize("raw", [b'\xef\xbb\xbf{"prompt": "Hi"}', b'{"prompt": "Hi", "top_p": NaN}'])
async def test_a_body_that_only_a_lenient_parser_takes_is_still_exact(smol, raw):
    prompt = await tokenize(smol, "/team/v1/completions?trace=1", raw)
    assert prompt.sequences[0].tolist() == smol.encoder.encode("Hi").tolist()


def test_many_threads_share_one_tokenizer(smol):
    api = apis.find_api("/v1/chat/completions")
    bodies = [{"messages": [{"role": "user", "content": f"Pier {n} opens  at {n * 7}. " * 200}]} for n in range(64)]

    def ids_of(body):
        return api.read(body, smol).tokenized(smol, None).sequences[0].tolist()

    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(ids_of, bodies * 4)) == list(map(ids_of, bodies)) * 4


@pytest.mark.parametrize(
    ("path", "body", "completion"),
    [
        ("/v1/embeddings", {"input": ["a b", "c"]}, {"prompt": ["a b", "c"]}),
        ("/v1/embeddings", {"input": [[5, 6]]}, {"prompt": [5, 6]}),
        ("/inference/v1/generate", {"token_ids": [5, 6], "model": "m"}, {"prompt": [5, 6], "model": "m"}),
        ("/generate", {"input_ids": [[5], [6]], "lora_path": "m"}, {"prompt": [[5], [6]], "model": "m"}),
        ("/generate", {"text": "a b", "cache_salt": "s"}, {"prompt": "a b", "cache_salt": "s"}),
    ],
)
async def test_embeddings_and_generate_routes_read_like_completions(path, body, completion):
    def summary(prompt):
        return prompt.source, prompt.model, prompt.salt, [ids.tolist() for ids in prompt.sequences]

    tokenizer = load("tiny-bos", "default")
    prompt = await tokenize(tokenizer, path, body)
    assert summary(prompt) == summary(await tokenize(tokenizer, "/v1/completions", completion))
    assert prompt.source != "none"


def test_truncating_to_the_context_leaves_room_for_output():
    api = apis.find_api("/v1/completions")
    query = api.read({"prompt": list(range(100)), "truncate_prompt_tokens": -1}, None)
    assert query.given(context=10).sequences[0].tolist() == list(range(91, 100))


async def test_a_late_system_message_moves_to_the_front_if_the_template_refuses_it():
    strict = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and not loop.first }}"
    strict += "{{ m.content }}|{% endfor %}"
    turns = [{"role": "user", "content": "u"}, {"role": "system", "content": "late"}]
    tokenizer = load_tokenizer(str(RECORDINGS / "tiny-bos"), strict)
    prompt = await tokenize(tokenizer, "/v1/messages", {"system": "early", "messages": turns})
    assert prompt.sequences[0].tolist() == tokenizer.encoder.encode("earlylate|u|").tolist()
