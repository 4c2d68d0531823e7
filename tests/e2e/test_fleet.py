"""Unequal and shared endpoints, tiers, adapters, rewrites, prefill/decode, sessions and fallbacks, through Envoy."""

import asyncio
import json
import re
from collections import Counter

import pytest

from extproc.gateway.messages import DESTINATION
from tests.support import until
from tests.support.fleets import hashes_of, ids, removed, stored
from tests.support.gateways import by_metadata, with_metadata_in_response
from tests.support.redis import start_redis
from tests.support.rig import CHAT, COMPLETIONS, DUPLEX, MODEL, chat, completion, spec, text
from tests.support.scripted import ScriptedEngine


async def shares(front, bodies, at_once=1, **options):
    """Send these chats, and count how many of them each engine answered."""
    bodies = list(bodies)
    counts = Counter()

    async def user():
        while bodies:
            reply = await front.send(CHAT, bodies.pop(), **options)
            assert reply.status == 200
            counts[reply.engine] += 1

    await asyncio.gather(*(user() for _ in range(at_once)))
    return counts


async def scripted(rig, count, pages=()):
    engines = [await rig.enter_async_context(ScriptedEngine()) for _ in range(count)]
    for engine, page in zip(engines, pages, strict=False):
        engine.page = page
    picker = await rig.picker([], endpoint=tuple(engine.spec() for engine in engines))
    for engine in engines:
        await engine.subscribed()
    return engines, picker, await rig.front(picker)


async def samples(picker, name):
    """The values of a metric that has one label, by the label's value. The metric must exist."""
    page = (await picker.send("/metrics")).body.decode()
    found = re.findall(rf'^{name}{{\w+="([^"]+)"}} (\S+)$', page, re.MULTILINE)
    assert found
    return {label: float(value) for label, value in found}


async def outcomes(picker):
    counts = await samples(picker, "kvpick_responses_total")
    return {outcome: count for outcome, count in counts.items() if count}


async def test_a_slower_endpoint_gets_a_smaller_share(rig):
    engines = await rig.engines(1, seconds_per_prefill_token=1e-4, seconds_per_output_token=2e-3)
    engines += await rig.engines(1, seconds_per_prefill_token=4e-4, seconds_per_output_token=8e-3)
    front = await rig.front(await rig.picker(engines))
    counts = await shares(front, (chat(text(200)) for _ in range(80)), at_once=6)
    assert counts[engines[0].address] > 1.8 * counts[engines[1].address] > 0


async def test_traffic_that_bypasses_the_picker_is_seen_and_forgotten_when_it_ends(rig):
    (busy, free), picker, front = await rig.pool(2)
    busy.gate.clear()
    bypass = asyncio.gather(*(rig.direct(busy).send(CHAT, chat(text(300))) for _ in range(8)))

    async def costs():
        return [each["cost"] for each in (await picker.explain(CHAT, chat("Hello")))["endpoints"]]

    async def seen():
        busy_cost, free_cost = await costs()
        return busy_cost > 3 * free_cost

    async def forgotten():
        return len(set(await costs())) == 1

    await until(seen)
    assert await shares(front, (chat(text(50)) for _ in range(6))) == {free.address: 6}
    busy.gate.set()
    await bypass
    await until(forgotten)


async def test_a_new_endpoint_warms_up_without_being_flooded(rig, tmp_path):
    *old, new = await rig.engines(4, seconds_per_prefill_token=1e-4, seconds_per_output_token=0.05)
    path = tmp_path / "endpoints"
    path.write_text("\n".join(map(spec, old)))
    picker = await rig.picker(old, endpoint=(), endpoints_file=path)
    front = await rig.front(picker)
    openings = [text(800) for _ in range(6)]

    def traffic(count):
        return shares(front, (chat(openings[n % 6] + text(200)) for n in range(count)), at_once=24)

    await traffic(24)
    path.write_text("\n".join(map(spec, [*old, new])))
    await picker.listening(new)
    assert 0.08 < (await traffic(96))[new.address] / 96 < 0.4


async def test_the_gpu_beats_cpu_memory_which_beats_storage_which_beats_nothing(rig):
    engines, picker, front = await scripted(rig, 4)
    prompt = ids(321)
    hashes = hashes_of(prompt)
    for engine, medium in zip(engines, ["GPU", "CPU", "STORAGE"], strict=False):
        await engine.publish(stored(prompt), stored([], hashes, size=0, medium=medium), removed(hashes))
    for engine, medium in zip(engines, ["GPU", "CPU", "STORAGE"], strict=False):
        await picker.settled(*engines)
        assert (await front.send(COMPLETIONS, completion(prompt))).engine == engine.address
        await picker.settled()  # A prompt that is still in flight would count as cached even after the clear.
        await engine.publish(removed(hashes, medium=medium), {"type": "AllBlocksCleared"})


async def test_an_adapter_goes_where_it_is_loaded_and_else_where_there_is_room(rig):
    def page(running):
        labels = f'max_lora="2",running_lora_adapters="{running}",waiting_lora_adapters=""'
        older = 'vllm:lora_requests_info{max_lora="2",running_lora_adapters="x"} 1.0'
        return f"vllm:lora_requests_info{{{labels}}} 2.0\n{older}"

    (full, loaded, roomy), picker, front = await scripted(rig, 3, [page("a, b"), page("c,poet"), page("a")])
    for name in ("poet", "cook"):  # These engines list no models, so only events show that a name is an adapter.
        await full.publish(stored(ids(16), lora_name=name))
    await picker.settled(full)
    await until(lambda: all(endpoint.metrics.max_adapters for endpoint in picker.served.parts.pool))
    for name, engine in [("poet", loaded), ("cook", roomy)] * 3:
        assert (await front.send(COMPLETIONS, completion(ids(100), model=name))).engine == engine.address


async def test_an_adapter_goes_only_to_engines_that_have_it_and_a_long_prompt_only_where_it_fits(rig):
    (short,) = await rig.engines(1, max_model_len=256, adapters=("poet",))
    (long,) = await rig.engines(1)
    picker = await rig.picker([short, long])
    front = await rig.front(picker)
    assert await shares(front, (chat(text(20), model="poet") for _ in range(4))) == {short.address: 4}
    assert await shares(front, (chat(text(400)) for _ in range(4))) == {long.address: 4}
    assert len(await shares(front, (chat(text(20)) for _ in range(4)))) == 2
    assert (await picker.explain(CHAT, chat(text(400))))["endpoints"][0]["ruled_out"] == "its context is too short"
    assert (await front.send(CHAT, chat(text(40_000)))).status == 400  # It fits nowhere, so an engine refuses it.


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])
async def test_a_rewrite_changes_only_the_model_and_keys_follow_the_new_name(rig, mode):
    engines, picker, front = await rig.pool(2, request=mode, adapters=("poet-v2",))
    prompt = text(200)
    await rig.direct(engines[0]).send(COMPLETIONS, completion(prompt))
    await rig.direct(engines[1]).send(COMPLETIONS, completion(prompt, model="poet-v2"))
    await picker.settled(*engines)
    body = (
        f'\ufeff{{"x": {{"model": "demo"}},\n "prompt":"{prompt}", "model" : "%s", "user": "\\"model\\": \\"demo\\""}}'
    )
    reply = await front.send(COMPLETIONS, (body % "demo").encode(), headers={"x-llm-d-model-name-rewrite": "poet-v2"})
    assert engines[1].requests[-1].body == (body % "poet-v2").encode()
    assert (reply.engine, reply.json["model"], reply.cached > 150) == (engines[1].address, MODEL, True)


@pytest.mark.parametrize("prompt", [text(600), list(range(10, 310)) * 2], ids=["text", "ids"])
async def test_prefill_and_decode_are_both_chosen_by_the_index_and_both_count_the_load(rig, prompt):
    engines = await rig.engines(4)
    *prefills, decode, other = engines
    roles = ["prefill", "prefill", "decode", "decode"]
    picker = await rig.picker(
        engines, endpoint=tuple(f"{spec(e)},role={r}" for e, r in zip(engines, roles, strict=True))
    )
    front = await rig.front(picker)
    await rig.direct(prefills[1]).send(COMPLETIONS, completion(prompt))
    await rig.direct(decode).send(COMPLETIONS, completion(prompt[: len(prompt) // 4]))
    await picker.settled(*engines)
    decode.gate.clear()
    request = asyncio.create_task(
        front.send(COMPLETIONS, completion(prompt), headers={"x-prefiller-host-port": "forged"})
    )
    await until(lambda: decode.running)
    assert decode.requests[-1].headers["x-prefiller-host-port"] == prefills[1].address
    assert [each["in_flight"] for each in (await picker.endpoints()).values()] == [0, 1, 1, 0]
    decode.gate.set()
    await request
    await picker.settled(*engines)
    await front.send(COMPLETIONS, completion(prompt))
    assert "x-prefiller-host-port" not in decode.requests[-1].headers
    assert set(await shares(front, (chat(text(20)) for _ in range(8)))) == {decode.address, other.address}


@pytest.fixture
async def disaggregated(rig):
    """One prefiller and one decoder, a picker for them, and an Envoy."""
    prefiller, decoder = await rig.engines(2)
    endpoints = (f"{spec(prefiller)},role=prefill", f"{spec(decoder)},role=decode")
    picker = await rig.picker([prefiller, decoder], endpoint=endpoints)
    return prefiller, decoder, picker, await rig.front(picker)


async def wait_until_no_load(picker):
    async def no_load():
        rows = (await picker.endpoints()).values()
        return [(row["in_flight"], row["queued_tokens"], row["memory_share"]) for row in rows] == [(0, 0, 0)] * 2

    await until(no_load)
    assert list((await samples(picker, "kvpick_requests_in_flight")).values()) == [0, 0]


async def test_a_decoders_error_releases_both_endpoints_and_counts_as_one_failure(disaggregated):
    prefiller, decoder, picker, front = disaggregated
    decoder.fail_status = 500
    reply = await front.send(COMPLETIONS, completion(text(600)))
    assert (reply.status, reply.engine) == (500, decoder.address)
    assert decoder.requests[-1].headers["x-prefiller-host-port"] == prefiller.address
    await wait_until_no_load(picker)
    assert await outcomes(picker) == {"failed": 1}


async def test_a_client_that_leaves_releases_both_endpoints_and_counts_as_one_abort(disaggregated):
    prefiller, decoder, picker, front = disaggregated
    # The response is not streamed, so the decoder sends no headers yet, and the prefiller's load is still counted.
    decoder.gate.clear()
    request = asyncio.create_task(front.send(COMPLETIONS, completion(text(600))))
    await until(lambda: decoder.running)
    assert [row["in_flight"] for row in (await picker.endpoints()).values()] == [1, 1]
    assert await samples(picker, "kvpick_requests_in_flight") == {prefiller.address: 1, decoder.address: 1}
    assert await outcomes(picker) == {}
    request.cancel()
    await wait_until_no_load(picker)
    assert await outcomes(picker) == {"aborted": 1}


async def test_a_session_returns_to_its_endpoint_across_replicas_and_restarts_while_it_lives(rig, tmp_path):
    redis = await start_redis(rig, tmp_path)
    engines = await rig.engines(3)
    path = tmp_path / "endpoints"
    path.write_text("\n".join(map(spec, engines)))
    settings = {"endpoint": (), "endpoints_file": path, "session_header": "X-Session", **redis.settings}
    one = await rig.picker(engines, **settings)
    two = await rig.picker(engines, **settings)
    headers = {"x-session": "abc"}

    async def endpoint_of_session(picker):
        (address,) = await shares(await rig.front(picker), (chat(text(30)) for _ in range(4)), headers=headers)
        return address

    first = await endpoint_of_session(one)
    await until(lambda: any(map(two.served.parts.sessions.on, two.served.parts.pool)))
    assert await endpoint_of_session(two) == first
    three = await rig.picker(engines, **settings)
    assert await endpoint_of_session(three) == first
    path.write_text("\n".join(spec(engine) for engine in engines if engine.address != first))
    await until(lambda: len(three.served.parts.pool) == 2)
    assert await endpoint_of_session(three) != first


async def test_a_gateway_falls_back_along_the_list_and_the_load_follows(rig):
    engines = await rig.engines(2)
    warm, spare = engines
    picker = await rig.picker(engines, fallback_endpoints=2)
    front = await rig.front(picker, edit=by_metadata(engines))
    body = chat(text(200), stream=True)
    await rig.direct(warm).send(CHAT, body)
    await picker.settled(*engines)
    await warm.stop()
    spare.gate.clear()
    async with front.open(CHAT, body) as reply:
        await reply.content.readline()
        assert spare.requests[-1].headers[DESTINATION] == f"{warm.address},{spare.address}"

        async def moved():
            return [each["in_flight"] for each in (await picker.endpoints()).values()] == [0, 1]

        await until(moved)


@pytest.mark.parametrize("on", [True, False])
async def test_scores_reach_the_gateway_only_when_asked_for(rig, on):
    engines = await rig.engines(2)
    warm, cold = engines
    picker = await rig.picker(engines, emit_endpoint_scores=on)
    front = await rig.front(picker, edit=with_metadata_in_response)
    body = chat(text(200))
    await rig.direct(warm).send(CHAT, body)
    await picker.settled(*engines)
    scores = json.loads((await front.send(CHAT, body)).headers["metadata"]).get(f"{DESTINATION}-scores")
    if on:
        assert scores[warm.address] == 1 > scores[cold.address] > 0
    else:
        assert scores is None
