"""Prompts with media match KV events up to the first item, and routing history from there on."""

import json

import pytest

from extproc.tokenization.files import load_tokenizer
from extproc.types import Outcome, Request
from tests.support import RECORDINGS, SMOL
from tests.support.fleets import Bench, stored

RULES = "Describe what you are given, briefly. " * 20
QUESTION = "What is in it, and where was it made? " * 20


def chat(item):
    content = [{"type": "image_url", "image_url": {"url": item}}, {"type": "text", "text": QUESTION}]
    return "/v1/chat/completions", {
        "messages": [{"role": "system", "content": RULES}, {"role": "user", "content": content}]
    }


def audio(item):
    path, body = chat(item)
    body["messages"][1]["content"][0] = {"type": "input_audio", "input_audio": {"data": item, "format": "wav"}}
    return path, body


def responses(item):
    content = [{"type": "input_image", "image_url": item}, {"type": "input_text", "text": QUESTION}]
    return "/v1/responses", {"instructions": RULES, "input": [{"role": "user", "content": content}]}


def messages(item):
    content = [{"type": "image", "source": {"type": "base64", "data": item}}, {"type": "text", "text": QUESTION}]
    return "/v1/messages", {"system": RULES, "messages": [{"role": "user", "content": content}]}


def generate(item):
    features = {"mm_hashes": {"image": [item]}, "mm_placeholders": {"image": [{"offset": 150, "length": 100}]}}
    return "/inference/v1/generate", {"token_ids": list(range(150)) + [7] * 300, "features": features}


def request(path, body):
    return Request(path, json.dumps(body).encode())


@pytest.fixture(scope="module", params=["string", "parts"])
def model(request):
    template = (RECORDINGS / "templates/parts.jinja").read_text() if request.param == "parts" else None
    return load_tokenizer(SMOL, template)


@pytest.mark.parametrize("shape", [chat, audio, responses, messages])
async def test_blocks_are_exact_up_to_the_first_item_and_history_knows_only_equal_media(model, shape):
    bench = Bench(1, model)

    async def overlap(item):
        choice = await bench.choose(request(*shape(item)))
        return choice.overlap.cached.sum(), choice.overlap.expected.sum()

    prompt = (await bench.choose(request(*shape("cat")))).request.prompt
    before = prompt.sequences[0][: (prompt.sequences[0] >= 2**31).argmax()].tolist()
    exact = len(before) // 16 * 16
    pick = await bench.send(request(*shape("cat")))
    bench.feed(0, stored(before + [7] * 300))  # Even an engine that does not mark the item's blocks.
    pick.finish(Outcome.DONE)
    bench.wait(3)
    assert exact >= 128
    assert await overlap("cat") == (exact, (prompt.length - 1) // 16 * 16)
    assert await overlap("dog") == (exact, exact)


async def test_a_request_that_gives_its_items_hashes_is_matched_exactly():
    bench = Bench(1)
    _, body = generate("cat")
    extra_keys = [[["cat", 150 - start]] if 134 < start < 250 else None for start in range(0, 448, 16)]
    bench.feed(0, stored(body["token_ids"], extra_keys=extra_keys))
    cached = [(await bench.choose(request(*generate(item)))).overlap.cached.sum() for item in ("cat", "dog")]
    assert cached == [448, 144]


async def test_approximate_keys_tell_media_apart_too():
    bench = Bench(1)
    (await bench.send(request(*chat("cat")))).finish(Outcome.DONE)
    same, other = [(await bench.choose(request(*chat(item)))).overlap.expected.sum() for item in ("cat", "dog")]
    assert other < (len(RULES) + 64) / 4 < same - 150
