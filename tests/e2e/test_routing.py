"""Cache-aware routing through a real Envoy."""

import asyncio
from collections import Counter

import pytest

from tests.support import until
from tests.support.rig import CHAT, COMPLETIONS, DUPLEX, chat, completion, text

both_modes = pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])


@both_modes
async def test_a_follow_up_turn_reaches_the_endpoint_whose_events_hold_its_prefix(rig, mode):
    engines, picker, front = await rig.pool(3, request=mode)
    for engine in engines * 2:
        opening = text(300)
        await rig.direct(engine).send(CHAT, chat(opening))  # Past the picker, so only events can tell it.
        await picker.settled(*engines)
        follow_up = chat(opening, "Yes.", text(20))
        predicted = await picker.holds(CHAT, follow_up)
        reply = await front.send(CHAT, follow_up)
        assert reply.engine == engine.address
        assert reply.cached == predicted[engine.address] > 250


@both_modes
async def test_an_eviction_moves_the_conversation(rig, mode):
    (a, b), picker, front = await rig.pool(2, request=mode, num_blocks=64)
    prompt = list(range(10, 330))
    await rig.direct(a).send(COMPLETIONS, completion(prompt))
    await rig.direct(b).send(COMPLETIONS, completion(prompt[:100]))
    await picker.settled(a, b)
    assert (await front.send(COMPLETIONS, completion(prompt + [5] * 20))).engine == a.address
    await rig.direct(a).send(COMPLETIONS, completion([7] * 1000))
    await picker.settled(a, b)
    assert await picker.holds(COMPLETIONS, completion(prompt), "expected_tokens") == {a.address: 0, b.address: 96}
    assert (await front.send(COMPLETIONS, completion(prompt + [5] * 40))).engine == b.address


@both_modes
async def test_a_hot_prefix_spreads_under_load(rig, mode):
    engines, picker, front = await rig.pool(3, request=mode)
    hot = text(1000)
    await rig.direct(engines[0]).send(CHAT, chat(hot))
    await picker.settled(*engines)
    assert (await front.send(CHAT, chat(hot + text(200)))).engine == engines[0].address
    for engine in engines:
        engine.gate.clear()
    requests = [asyncio.create_task(front.send(CHAT, chat(hot + text(200)))) for _ in range(30)]
    await until(lambda: sum(engine.running for engine in engines) == 30)
    for engine in engines:
        engine.gate.set()
    shares = Counter(reply.engine for reply in await asyncio.gather(*requests))
    assert min(shares[engine.address] for engine in engines) >= 6


async def test_salts_adapters_and_aliases_meet_only_their_own_blocks(rig):
    engines, picker, front = await rig.pool(3, served_names=("demo", "alias"), adapters=("poet",))
    prompt = text(200)
    kinds = [{}, {"cache_salt": "tenant"}, {"model": "poet"}]
    for engine, kind in zip(engines, kinds, strict=True):
        await rig.direct(engine).send(COMPLETIONS, completion(prompt, **kind))
    await picker.settled(*engines)
    for engine, kind in zip([*engines, engines[0]], [*kinds, {"model": "alias"}], strict=True):
        held = await picker.holds(COMPLETIONS, completion(prompt, **kind))
        assert [address for address, tokens in held.items() if tokens] == [engine.address]
        assert (await front.send(COMPLETIONS, completion(prompt, **kind))).cached == held[engine.address]
    assert (await front.send(COMPLETIONS, completion(prompt, model="unknown"))).status == 404


@pytest.mark.parametrize("fault", ["503", "down"])
async def test_an_endpoint_that_fails_fast_does_not_attract_traffic(rig, fault):
    (good, bad), _, front = await rig.pool(2, response="NONE")
    if fault == "down":
        await bad.stop()
    bad.fail_status = 503
    good.gate.clear()  # Load piles up here, while the other stays idle.
    requests = []
    for _ in range(40):
        requests.append(asyncio.create_task(front.send(CHAT, chat(text(30)))))
        await until(lambda: good.running + sum(request.done() for request in requests) == len(requests))
    good.gate.set()
    assert sum(reply.status != 200 for reply in await asyncio.gather(*requests)) <= 6


@both_modes
async def test_a_rejected_prompt_leaves_no_load_and_no_prefix(rig, mode):
    (engine,), picker, front = await rig.pool(1, request=mode, max_model_len=256)
    body = chat(text(600))
    assert (await front.send(CHAT, body)).status == 400
    await picker.settled()
    assert await picker.holds(CHAT, body, "expected_tokens") == {engine.address: 0}


@pytest.mark.parametrize("response", [DUPLEX, "NONE"])
@pytest.mark.parametrize("stream", [True, False])
async def test_an_aborted_request_leaves_no_load_and_no_prefix(rig, response, stream):
    (engine,), picker, front = await rig.pool(1, response=response, seconds_per_prefill_token=1.0)
    blocker = asyncio.create_task(rig.direct(engine).send(CHAT, chat(text(100))))
    await until(lambda: engine.running == 1)
    body = chat(text(300), stream=stream)
    if stream:
        async with front.open(CHAT, body) as reply:
            assert (await picker.holds(CHAT, body, "expected_tokens"))[engine.address] > 250
            reply.close()
    else:
        request = asyncio.create_task(front.send(CHAT, body))
        await until(lambda: engine.running == 2)
        request.cancel()
    await picker.settled()

    async def forgotten():
        return await picker.holds(CHAT, body, "expected_tokens") == {engine.address: 0}

    await until(forgotten)
    blocker.cancel()
