"""Engines that fail in each way, behind a real Envoy that does not retry."""

import asyncio
import contextlib
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from tests.support import until
from tests.support.command import KVPICK, run
from tests.support.gateways import by_header
from tests.support.rig import CHAT, COMPLETIONS, chat, completion, spec, text
from tests.support.scripted import ScriptedEngine

EVERY_PATH = ("/",)
PROMPTS = (CHAT, COMPLETIONS)


async def pool(rig, count, settings=None, **config):
    engines = await rig.engines(count, **config)
    picker = await rig.picker(engines, **settings or {})
    return engines, picker, await rig.front(picker, edit=by_header)


async def attempt(front, body, patience=30):
    """The reply, or None if the client gave up or the stream was cut."""
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):
        return await front.send(CHAT, body, timeout=aiohttp.ClientTimeout(patience))


def problem(picker, check):
    async def reported():
        return (await picker.failing()).get(check)

    return until(reported)


async def test_a_retry_leaves_a_hung_engine_that_has_its_prompt(rig):
    (hung, idle), picker, front = await pool(rig, 2)
    body = chat(text(3000))
    await rig.direct(hung).send(CHAT, body)
    await picker.settled(hung)
    hung.hung_paths = PROMPTS
    for _ in range(7):
        if reply := await attempt(front, body, patience=1):
            break
    assert reply.engine == idle.address
    assert len(hung.requests) >= 3


async def test_an_engine_that_answers_nothing_is_ejected_shown_with_its_name_and_taken_back(rig):
    sick, *_ = engines = await rig.engines(4)
    picker = await rig.picker(engines, endpoint=[spec(e).replace("127.0.0.1", "localhost") for e in engines])
    front = await rig.front(picker, edit=by_header)
    sick.hung_paths = EVERY_PATH
    assert (await problem(picker, "endpoints")).startswith(f"{sick.address}: localhost has stopped answering")
    assert await picker.metric(f'kvpick_endpoint_ejected{{endpoint="{sick.address}",pod_name="localhost"}}') == 1
    assert await picker.metric('kvpick_ejections_total{cause="unreachable"}') == 1
    assert sick.address not in {(await front.send(CHAT, chat(text(20)))).engine for _ in range(30)}
    _, shown, _ = await run(*KVPICK, "top", f"--admin-port={picker.app.admin.port}")
    assert shown.count("localhost") >= 4
    assert "ejected: unreachable" in shown
    sick.hung_paths = ()

    async def serves():
        return (await front.send(CHAT, chat(text(20)))).engine == sick.address

    await until(serves)
    assert await picker.failing_after_next_check() == {}


@pytest.mark.parametrize(("fault", "cause"), [("error", "errors"), ("reset", "resets")])
async def test_an_engine_whose_streams_fail_after_the_first_token_is_ejected(rig, fault, cause):
    (sick, _), picker, front = await pool(rig, 2)
    sick.stream_fault = fault
    for _ in range(40):
        await attempt(front, chat(text(20), stream=True))
    assert len(sick.requests) <= 12
    assert (await picker.endpoints())[sick.address]["out_of_service"] == cause


async def test_an_engine_that_stops_in_the_middle_of_its_streams_is_ejected(rig):
    (sick, _), picker, front = await pool(rig, 2)
    sick.stream_fault = "stall"

    async def ejected():
        await attempt(front, chat(text(20), stream=True), patience=1)
        return (await picker.endpoints())[sick.address]["out_of_service"]

    assert await until(ejected) == "silence"


async def test_a_body_that_fails_everywhere_leaves_other_conversations_with_their_cache(rig):
    engines, picker, front = await pool(rig, 3)
    for engine in engines:
        opening = text(900)
        await rig.direct(engine).send(CHAT, chat(opening))
        await picker.settled(*engines)
        for each in engines:
            each.fail_status = 500
        for _ in range(3):
            assert (await front.send(CHAT, chat(opening, "Yes.", "Poison."))).status == 500
        for each in engines:
            each.fail_status = None
        await picker.settled()
        assert (await front.send(CHAT, chat(opening, "Yes.", "Why?"))).engine == engine.address
    assert await picker.metric("kvpick_ejections_total") == 0


async def test_clients_that_leave_and_a_slow_engine_eject_nobody(rig):
    fast = await rig.engines(2)
    (slow,) = await rig.engines(1, seconds_per_output_token=0.05)
    picker = await rig.picker([*fast, slow])
    front = await rig.front(picker, edit=by_header)
    while len(slow.requests) < 9:
        await attempt(front, chat(text(20), stream=True, max_tokens=40), patience=0.5)
    assert await picker.failing_after_next_check() == {}
    assert await picker.metric("kvpick_ejections_total") == 0


@pytest.mark.parametrize("loading", ["silent", "503"])
async def test_a_new_endpoint_gets_no_request_until_it_has_answered(rig, tmp_path, loading):
    path = tmp_path / "endpoints"
    old = await rig.engines(2)
    path.write_text("\n".join(map(spec, old)))
    picker = await rig.picker(old, endpoint=(), endpoints_file=path)
    front = await rig.front(picker, edit=by_header)
    loaded = asyncio.Event()

    @web.middleware
    async def while_loading(request, handler):
        if loading == "503" and not loaded.is_set():
            raise web.HTTPServiceUnavailable
        await loaded.wait()
        return await handler(request)

    new = await rig.enter_async_context(ScriptedEngine(middlewares=[while_loading]))
    path.write_text("\n".join([*map(spec, old), new.spec()]))
    await until(lambda: len(picker.served.parts.pool) == 3)
    replies = [await front.send(COMPLETIONS, completion(text(20))) for _ in range(30)]
    assert {reply.engine for reply in replies} == {engine.address for engine in old}
    rows = (await picker.explain(COMPLETIONS, completion("Hi")))["endpoints"]
    assert rows[-1]["ruled_out"] == "it has not answered yet"
    loaded.set()

    async def serves():
        return (await front.send(COMPLETIONS, completion(text(20)))).engine == new.address

    await until(serves)


async def test_an_engine_with_only_its_metrics_broken_is_named_and_keeps_its_share(rig):
    engines, picker, front = await pool(rig, 3)
    engines[0].hung_paths = ("/metrics",)
    assert (await problem(picker, "scrapes")).startswith(f"{engines[0].address}: /metrics did not answer")
    calls = engines[0].calls["/metrics"]
    await until(lambda: engines[0].calls["/metrics"] > calls)
    assert engines[0].address in {(await front.send(CHAT, chat(text(20)))).engine for _ in range(9)}
    assert await picker.metric("kvpick_ejections_total") == 0


async def test_an_engine_that_hangs_when_asked_to_tokenize_is_soon_left_out(rig):
    engines = await rig.engines(4)
    for engine in engines:
        engine.config.model = "/no/such/model"  # The engines now name a model that the picker cannot load.
    picker = await rig.picker(engines, tokenizer=None)
    front = await rig.front(picker, edit=by_header)
    engines[0].hung_paths = (f"{CHAT}/render", "/tokenize")
    for _ in range(40):
        await front.send(CHAT, chat(text(20)))
    await picker.reaches("kvpick_requests_total", 40)
    assert 1 <= await picker.metric('kvpick_requests_total{token_source="approximate"}') <= max(rig.workers, 1)


async def test_an_adapter_is_found_when_it_is_loaded_and_when_it_moves(rig):
    engines, picker, front = await pool(rig, 3)
    for holder in engines[:2]:
        for engine in engines:
            engine.config.adapters = ("poet",) if engine is holder else ()
        scrapes = holder.calls["/metrics"]
        await front.send(CHAT, chat(text(20), model="poet"))

        async def known(holder=holder):
            return [address for address, row in (await picker.endpoints()).items() if "poet" in row["models"]] == [
                holder.address
            ]

        await until(known)
        assert holder.calls["/metrics"] - scrapes <= 4  # The periodic reading comes after ten scrapes.
        replies = [await front.send(CHAT, chat(text(20), model="poet")) for _ in range(12)]
        assert Counter((reply.status, reply.engine) for reply in replies) == {(200, holder.address): 12}
    assert await picker.metric("kvpick_ejections_total") == 0
    assert await picker.metric('kvpick_responses_total{outcome="failed"}') == 0


async def test_unknown_names_cause_few_calls_to_the_engines(rig):
    (engine,), _, front = await pool(rig, 1)
    before = engine.calls.copy()
    for number in range(100):
        assert (await front.send(CHAT, chat("Hi", model=f"typo-{number}"))).status == 404
    made = engine.calls - before
    assert 1 <= made["/v1/models"] <= 3 * (made["/metrics"] + 1)


async def test_a_failing_prefiller_is_ejected_and_its_decoders_are_not(rig):
    sick, _ = prefillers = await rig.engines(2)

    async def sidecar(request):
        failed = request.headers.get("x-prefiller-host-port") == sick.address
        return web.json_response({}, status=500 if failed else 200)

    decoders = [ScriptedEngine(), ScriptedEngine()]
    for decoder in decoders:
        decoder.routes = [web.post(CHAT, sidecar)]
        await rig.enter_async_context(decoder)
    endpoints = [f"{spec(each)},role=prefill" for each in prefillers] + [
        f"{each.spec()},role=decode" for each in decoders
    ]
    picker = await rig.picker(prefillers, endpoint=endpoints)
    front = await rig.front(picker, edit=by_header)
    statuses = [(await front.send(CHAT, chat(text(1024)))).status for _ in range(40)]
    assert statuses.count(500) <= 10
    assert (await problem(picker, "endpoints")).startswith(f"{sick.address}: It fails")
    assert await picker.metric("kvpick_ejections_total") == 1
