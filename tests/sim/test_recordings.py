"""Compares the simulated engine with recordings of a real vLLM."""

import base64
import json
from pathlib import Path

import aiohttp
import msgspec
import pytest

from extproc.sim import Engine, EngineConfig
from extproc.sim.blocks import BlockCache
from extproc.sim.events import to_wire

DATA = Path(__file__).parents[1] / "data" / "vllm"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATHS = ("/v1/completions", "/v1/chat/completions")


def lines(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def renumbered(batches):
    """Hashes are opaque, so each is replaced by its order of appearance."""
    seen = {None: None}
    for event in (event for batch in batches for event in batch if "block_hashes" in event):
        event["block_hashes"] = [seen.setdefault(h, (type(h), len(seen))) for h in event["block_hashes"]]
        if "parent_block_hash" in event:
            parent = event["parent_block_hash"]  # A window group may name a parent that it never stored.
            event["parent_block_hash"] = seen.setdefault(parent, (type(parent), len(seen)))
    return batches


@pytest.mark.parametrize(
    ("name", "byte_hashes", "count"), [("kv-events.jsonl", False, 29), ("kv-events-lora-bytes.jsonl", True, 5)]
)
def test_cache_gives_the_recorded_hits_and_events(name, byte_hashes, count):
    config = EngineConfig(SMOL, adapters=("demo-lora",), block_size=32, byte_hashes=byte_hashes)
    cache = BlockCache(128, 32)
    ours = []
    theirs = []

    def step():
        events = cache.take_events()
        if events:
            ours.append([to_wire(event, config) for event in events])

    for line in lines(name):
        if line["type"] == "zmq":
            theirs.append(msgspec.msgpack.decode(base64.b64decode(line["frames"][2]))[1])
        elif line["type"] == "reset":
            assert cache.reset()
        elif "vllm_xargs" in line["body"]:
            break  # The rest of that capture uses request options that are not simulated.
        else:
            body = line["body"]
            prompt = line["prompt_token_ids"]
            output = line["output_token_ids"]
            adapter = None if body["model"] == SMOL else body["model"]
            salt = body.get("cache_salt")
            assert cache.peek(prompt, adapter, salt) == line["cached_tokens"], line["name"]
            allocation = cache.admit(prompt, adapter, salt, max_tokens=len(output))
            assert allocation.cached_tokens == line["cached_tokens"], line["name"]
            step()
            for token in output[:-1]:
                cache.extend(allocation, token)
                step()
            cache.release(allocation)
    assert len(ours) == count
    assert renumbered(ours) == renumbered(theirs)


TOKEN_CASES = lines("tokenize-cases.jsonl") + [c for c in lines("tokenize-models.jsonl") if c["model"] == "tiny-bos"]


@pytest.mark.parametrize("case", [c for c in TOKEN_CASES if c["path"] in PATHS], ids=lambda case: case["name"])
async def test_prompts_give_the_recorded_ids(case):
    template = DATA / "templates" / f"{case.get('template')}.jinja"
    config = EngineConfig(
        str(DATA / "tiny-bos") if "model" in case else SMOL,
        served_names=(case.get("model", SMOL),),
        chat_template=template.read_text() if template.exists() else None,
    )
    async with Engine(config) as engine, aiohttp.ClientSession(f"http://{engine.address}") as http:
        response = await http.post(case["path"], json=case["body"] | {"return_token_ids": True})
        served = await response.json()
        assert response.status == case.get("status", 200), served
        if "status" in case:
            return
        rendered = await (await http.post(case["path"] + "/render", json=case["body"])).json()
    expected = case["token_ids"] if isinstance(case["token_ids"][0], list) else [case["token_ids"]]
    chat = "chat" in case["path"]
    assert [item["prompt_token_ids"] for item in ([served] if chat else served["choices"])] == expected
    assert [item["token_ids"] for item in ([rendered] if chat else rendered)] == expected


# The values of these fields vary from one response to the next, so only their types are compared.
FREE_VALUES = {"id", "request_id", "created", "content", "text", "message", "permission"}
OMITTED = {"system_fingerprint", "created_cache_tokens", "sampling_params", "output_mode", "stream", "priority"}


def assert_agrees(ours, theirs, where):
    """Our response may have no field that vLLM's lacks. It may leave out only null fields and those in OMITTED."""
    if isinstance(theirs, dict):
        assert {key for key, value in theirs.items() if value is not None} - OMITTED <= set(ours) <= set(theirs), where
        for key, value in ours.items():
            if key in FREE_VALUES and not isinstance(value, dict):
                assert type(value) is type(theirs[key]), (where, key)
            else:
                assert_agrees(value, theirs[key], (where, key))
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_agrees(*pair, where)
    else:
        assert ours == theirs, where


def chunks(stream):
    items = [item.removeprefix("data: ") for item in stream.split("\n\n")]
    return [json.loads(item) if item.startswith("{") else item for item in items]


async def test_responses_agree_with_the_samples():
    config = EngineConfig(SMOL, block_size=32, num_blocks=128, max_model_len=3072)
    async with Engine(config) as engine, aiohttp.ClientSession(f"http://{engine.address}") as http:
        for sample in json.loads((DATA / "http-samples.json").read_text()):
            name = sample["name"]
            request = sample["request"]
            expected = sample["response"]
            if request["path"].startswith(("/v1/messages", "/v1/responses", "/tokenizer_info")):
                continue
            response = await http.request(request["method"], request["path"], json=request.get("body"))
            text = await response.text()
            assert (response.status, response.headers["x-sim-engine"]) == (expected["status"], engine.address), name
            if name == "max-tokens-beyond-context":  # The real model ended its answer early.
                assert json.loads(text)["usage"]["total_tokens"] == 3072
            elif expected["content_type"] == "application/json":
                assert_agrees(json.loads(text), expected["body"], name)
            elif expected["content_type"]:
                assert response.headers["Content-Type"] == expected["content_type"]
                assert_agrees(chunks(text), chunks(expected["body"]), name)


async def test_metrics_and_event_sources_use_the_recorded_names():
    config = EngineConfig(SMOL, adapters=("demo-lora",), block_size=32, num_blocks=128)
    async with Engine(config) as engine, aiohttp.ClientSession(f"http://{engine.address}") as http:
        page = await (await http.get("/metrics")).text()
        sources = await (await http.get("/kv_event_sources")).json()
    recorded = (DATA / "metrics.txt").read_text() + (DATA / "metrics-lora.txt").read_text()
    for series in (line.rpartition(" ")[0] for line in page.splitlines() if not line.startswith("#")):
        if series.startswith("vllm:cache_config_info"):
            assert all(label in recorded for label in series.partition("{")[2].rstrip("}").split(","))
        else:
            assert f"\n{series} " in recorded
    ports = {"18100": engine.port, "18110": engine.events_port, "18111": engine.replay_port}
    expected = (DATA / "kv-event-sources.json").read_text()
    for old, new in ports.items():
        expected = expected.replace(f":{old}", f":{new}")
    assert sources == json.loads(expected)
