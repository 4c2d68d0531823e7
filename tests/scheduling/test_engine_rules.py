"""A request's names are read by the rules of the engine that will serve it."""

import json

import pytest

from extproc.engine_rules import SGLANG, VLLM
from extproc.prompts.chat import for_tokenize_route
from extproc.types import Outcome, Request
from tests.support.fleets import Bench, hashes_of, ids, request, stored

BASE = frozenset(["org/base:8b"])


def pool(*engines):
    bench = Bench(len(engines))
    for number, engine in enumerate(engines):
        bench.serves(number, models=BASE, engine=engine)
    return bench


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"model": "org/base:8b"}, 320),
        ({"model": "default"}, 320),
        ({"model": "poet"}, 320),
        ({"model": "org/base:8b:poet"}, 160),
        ({"model": "any: poet"}, 160),
        ({"model": "default", "lora_path": "poet"}, 160),
        ({"model": "any:other", "lora_path": "poet"}, 0),
        ({"model": "default", "cache_salt": "tenant"}, 80),
        ({"model": "default", "extra_key": "tenant"}, 0),
    ],
    ids=str,
)
async def test_sglang_names_its_model_and_adapters_in_its_own_ways(fields, cached):
    bench = pool("sglang")
    bench.serves(0, adapters=frozenset(["poet"]))
    prompt = ids(321)
    bench.feed(0, stored(prompt), stored(prompt, list(range(1, 11)), lora_name="poet"))
    bench.feed(0, stored(prompt, list(range(21, 26)), cache_salt="tenant"))
    assert await bench.cached(prompt, **fields) == [cached]


async def test_an_extra_key_is_matched_by_history_and_vllm_ignores_it():
    prompt = ids(321)
    sglang, vllm = pool("sglang"), pool("vllm")
    for bench in (sglang, vllm):
        (await bench.pick(prompt, extra_key="a")).finish(Outcome.DONE)
        bench.feed(0, stored(prompt))
        bench.wait(3)
    assert [await sglang.expected(prompt, extra_key=key) for key in "ab"] == [[320], [0]]
    assert await vllm.cached(prompt, extra_key="b", lora_path="poet") == [320]
    body = json.dumps({"input_ids": prompt, "extra_key": ["a"]}).encode()
    assert (await sglang.choose(Request("/generate", body))).overlap.expected.sum() == 320


@pytest.mark.parametrize(
    ("fields", "slots"),
    [
        ({"model": "org/base:8b"}, [0, 1, 2]),
        ({"model": "default"}, [1, 2]),
        ({"model": "poet"}, [0]),
        ({"model": "default:critic"}, [2]),
        ({"model": "org/base:8b", "lora_path": "critic"}, [2]),
    ],
    ids=str,
)
async def test_in_a_mixed_pool_a_name_goes_to_the_engines_that_serve_it(fields, slots):
    bench = pool("vllm", "sglang", "sglang")
    bench.serves(0, adapters=frozenset(["poet"]))
    bench.serves(2, adapters=frozenset(["critic"]))
    assert (await bench.choose(request(ids(20), **fields))).costs.slots.tolist() == slots


async def test_a_map_in_the_place_of_the_adapters_name_gives_the_salt():
    bench = Bench(2)
    salted, plain = ids(33), ids(33)
    bench.feed(
        1,
        ["BlockStored", [11, 12], None, salted[:32], 16, None, "GPU", {"cache_salt": "tenant-7"}],
        ["BlockStored", hashes_of(plain), None, plain[:32], 16, None, "GPU"],
    )
    assert (await bench.cached(salted, cache_salt="tenant-7"), await bench.cached(salted)) == ([0, 32], [0, 0])
    assert await bench.cached(plain) == [0, 32]


def test_each_engine_passes_tools_to_the_template_in_its_own_order():
    tools = [
        {"function": {"parameters": {"b": 1, "a": 2}, "name": name, "other": 1}, "type": "function"} for name in "fg"
    ]
    as_vllm = '{"type": "function", "function": {"name": "f", "description": null, "parameters": {"b": 1, "a": 2}}}'
    as_sglang = '{"type": "function", "function": {"parameters": {"b": 1, "a": 2}, "name": "f", "description": null}}'
    assert [json.dumps(rules.tools({"tools": tools})[0]) for rules in (VLLM, SGLANG)] == [as_vllm, as_sglang]
    chosen = {"tools": tools, "tool_choice": {"function": {"name": "g"}}}
    assert [[tool["function"]["name"] for tool in rules.tools(chosen)] for rules in (VLLM, SGLANG)] == [
        ["f", "g"],
        ["g"],
    ]
    assert SGLANG.tools({"tools": tools, "tool_choice": "none"}) is None


def test_tokenize_gets_add_generation_prompt_only_when_it_is_off():
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    assert set(for_tokenize_route(body)) == {"messages", "chat_template_kwargs"}
    assert for_tokenize_route(body | {"add_generation_prompt": False})["add_generation_prompt"] is False
