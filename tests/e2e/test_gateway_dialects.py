"""Each gateway's way of speaking ext-proc. Those built on Envoy are a real Envoy, configured as they configure it."""

import asyncio
import json

import pytest

from tests.support import until
from tests.support.ext_proc import ask_as_agentgateway, ask_as_nginx
from tests.support.gateways import by_header, by_metadata
from tests.support.rig import CHAT, COMPLETIONS, DUPLEX, MODEL, chat, completion, text


@pytest.mark.parametrize("gateway", ["istio", "ai-gateway", "ai-gateway-buffered", "agentgateway", "nginx"])
async def test_a_conversation_returns_to_its_cache(rig, gateway):
    engines = await rig.engines(3)
    picker = await rig.picker(engines, secure_serving=False)
    mode = "BUFFERED" if "buffered" in gateway else DUPLEX
    edit = by_metadata(engines) if gateway == "istio" else by_header
    front = await rig.front(picker, request=mode, response=mode, tls=False, edit=edit)

    async def destination(body):
        if gateway == "nginx":
            return await ask_as_nginx(rig, picker, body)
        if gateway == "agentgateway":
            return await ask_as_agentgateway(rig, picker, CHAT, body)
        return (await front.send(CHAT, body)).engine

    for engine in engines:
        opening = text(900)
        await rig.direct(engine).send(CHAT, chat(opening))
        await picker.settled(*engines)
        assert await destination(chat(opening, "Yes.", text(20), max_tokens=2)) == engine.address
    await picker.reaches('kvpick_requests_total{token_source="local"}', 3)
    await picker.reaches(f'kvpick_responses_total{{outcome="{"unseen" if gateway == "nginx" else "done"}"}}', 3)
    assert await picker.failing_after_next_check() == {}


async def test_behind_nginx_load_lasts_for_an_estimated_time_and_history_forms(rig):
    engines = await rig.engines(2, events_port=None)
    picker = await rig.picker(engines, secure_serving=False)
    body = chat(text(300), max_tokens=100)
    first = await ask_as_nginx(rig, picker, body)
    assert (await picker.endpoints())[first]["in_flight"] == 1
    assert await ask_as_nginx(rig, picker, chat(text(300), max_tokens=1)) != first

    async def remembered():
        row = (await picker.endpoints())[first]
        return row["history_blocks"] and not row["in_flight"]

    await until(remembered)
    assert await ask_as_nginx(rig, picker, body) == first
    assert await ask_as_nginx(rig, picker, None) in {engine.address for engine in engines}


async def test_with_no_path_the_api_is_told_from_the_body(rig):
    (engine,) = await rig.engines(1)
    picker = await rig.picker([engine], secure_serving=False)
    words = text(50)
    bodies = {
        COMPLETIONS: completion(words),
        CHAT: chat(words),
        "/v1/messages": chat(words, system="Be brief.", max_tokens=1),
        "/v1/responses": {"model": MODEL, "input": words},
        "/v1/embeddings": {"model": MODEL, "input": [words, words]},
        "/generate": {"text": words},
    }
    total = 0
    for path, body in bodies.items():
        await ask_as_nginx(rig, picker, body)
        total += (await picker.explain(path, body))["tokens"]
        await picker.reaches("kvpick_prompt_tokens_total", total)
    assert await picker.metric("kvpick_fallbacks_total") == 0


async def test_the_errors_of_another_pool_eject_nobody_and_fail_a_check(rig):
    engines = await rig.engines(4)
    picker = await rig.picker(engines, secure_serving=False)
    for _ in range(43):
        await ask_as_agentgateway(rig, picker, CHAT, chat(text(20)), status=503, served="192.0.2.1:8000")
    await picker.settled()
    assert list(await picker.failing_after_next_check()) == ["served-endpoint"]
    assert await picker.metric('kvpick_responses_total{outcome="failed"}') == 0


@pytest.mark.parametrize("gateway", ["istio", "ai-gateway"])
async def test_a_websocket_is_routed_at_once_and_its_frames_pass_both_ways(rig, gateway):
    engines = await rig.engines(2)
    picker = await rig.picker(engines)
    front = await rig.front(picker, edit=by_metadata(engines) if gateway == "istio" else by_header)
    async with rig.session.ws_connect(f"{front.url}/v1/realtime") as socket:
        for message in (b"hello", bytes(200_000)):
            await socket.send_bytes(message)
            assert await socket.receive_bytes() == message
    await picker.settled()


@pytest.mark.parametrize("mode", ["STREAMED", "NONE"])
async def test_a_gateway_that_does_not_wait_for_the_body_fails_a_check(rig, mode):
    (engine,), picker, front = await rig.pool(1, request=mode)
    await front.send("/v1/models")
    assert await picker.failing_after_next_check() == {}
    engine.gate.clear()
    body = json.dumps(chat("Hi", stream=True)).encode().ljust(40_000)
    async with front.open(CHAT, body):
        assert picker.served.parts.tracker.totals()[1].tolist() == [10_000]
    await picker.reaches('kvpick_fallbacks_total{reason="body-mode"}', 1)
    assert "FULL_DUPLEX_STREAMED" in (await picker.failing_after_next_check())["body-mode"]


async def test_with_response_bodies_off_the_end_of_a_drain_cuts_no_response(rig):
    (engine,), picker, front = await rig.pool(1, response="NONE", settings={"drain_timeout": 0})
    engine.gate.clear()
    requests = [asyncio.create_task(front.send(CHAT, chat(text(20), stream=bool(n % 2)))) for n in range(6)]
    await until(lambda: engine.running == 6)
    await picker.app.drain()
    engine.gate.set()
    replies = await asyncio.gather(*requests)
    assert [reply.status for reply in replies] == [200] * 6
    assert all(reply.body.endswith(b"[DONE]\n\n") for reply in replies[1::2])


async def test_a_header_is_read_as_utf_8(rig):
    (engine,), _, front = await rig.pool(1, adapters=("modèle",))
    reply = await front.send(CHAT, chat("Hi"), headers={"x-gateway-model-name-rewrite": "modèle"})
    assert json.loads(engine.requests[-1].body)["model"] == "modèle" != reply.json["model"]
