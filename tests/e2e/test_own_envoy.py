"""What the Envoy of --proxy-port does beyond routing: retries, TLS to the engines, WebSockets and the drain."""

import asyncio
import contextlib
import hashlib
import random

import aiohttp
import pytest
from aiohttp import web

from tests.support import free_port, until
from tests.support.certificates import engine_certificate
from tests.support.command import serve
from tests.support.rig import CHAT, COMPLETIONS, Client, chat, completion, spec, text
from tests.support.scripted import ScriptedEngine


async def proxied(rig, engines, **settings):
    port = free_port()
    picker = await rig.picker(engines, proxy_port=port, **settings)
    return picker, Client(rig.session, f"127.0.0.1:{port}")


async def in_flight(picker):
    return [row["in_flight"] for row in (await picker.endpoints()).values()]


@pytest.mark.parametrize("padding", [0, 3 * 2**20])
async def test_a_refused_connection_goes_to_the_next_best_endpoint_and_the_load_follows(rig, padding):
    best, second, third, cold = engines = await rig.engines(4)
    picker, front = await proxied(rig, engines)
    prompt = list(range(10, 310)) * 6
    for engine, length in [(best, 1800), (second, 1200), (third, 600)]:
        await rig.direct(engine).send(COMPLETIONS, completion(prompt[:length]))
    await picker.settled(*engines)
    await asyncio.gather(best.stop(), second.stop())
    third.gate.clear()
    async with front.open(COMPLETIONS, completion(prompt, stream=True, user="x" * padding)) as reply:
        assert (reply.status, reply.headers["x-sim-engine"]) == (200, third.address)

        async def moved():
            return await in_flight(picker) == [0, 0, 1, 0]

        await until(moved)
    assert not cold.requests


async def test_killing_an_engine_fails_no_request_that_it_had_not_accepted(rig):
    engines = await rig.engines(3)
    _, front = await proxied(rig, engines)
    await engines[0].stop()
    replies = await asyncio.gather(*(front.send(CHAT, chat(text(20))) for _ in range(60)))
    assert {reply.status for reply in replies} == {200}


async def test_a_request_that_an_engine_took_is_never_sent_again(rig):
    engines = await rig.engines(2)
    _, front = await proxied(rig, engines)
    for engine in engines:
        engine.gate.clear()
    request = asyncio.create_task(front.send(CHAT, chat(text(20))))
    (taker,) = await until(lambda: [engine for engine in engines if engine.running])
    await taker.stop()
    assert (await request).status == 503
    assert sum(len(engine.requests) for engine in engines) == 1


@pytest.mark.parametrize("size", [1, 70_000, 2**20, 9 * 2**20])
async def test_the_copy_that_is_kept_for_a_retry_never_changes_a_body(rig, size):
    _, front = await proxied(rig, await rig.engines(2))
    body = random.Random(0).randbytes(size)

    async def in_pieces():
        for start in range(0, size, 50_000):
            yield body[start : start + 50_000]

    for data in (body, in_pieces()):
        assert (await front.send("/upload", data)).json["sha256"] == hashlib.sha256(body).hexdigest()


async def test_a_client_cannot_name_where_a_retry_goes(rig):
    member, outsider = await rig.engines(2)
    _, front = await proxied(rig, [member])
    await member.stop()
    forged = dict.fromkeys(("x-kvpick-retry-1", "x-kvpick-retry-2"), outsider.address)
    assert (await front.send(CHAT, chat("Hi"), headers=forged)).status == 503
    assert not outsider.requests


@pytest.mark.parametrize("trust", ["file", "environment", "unverified"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_engines_that_serve_tls_are_read_and_reached_beside_plain_ones(rig, tmp_path, monkeypatch, trust, host):
    certificate = engine_certificate(tmp_path, host)
    (plain,) = await rig.engines(1)
    (secure,) = await rig.engines(1, ssl_certfile=str(certificate), adapters=("poet",))
    if trust == "environment":
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    settings = {"file": {"engine_ca_file": certificate}, "unverified": {"engine_tls_verify": False}}.get(trust, {})
    endpoints = (spec(plain), "https://" + spec(secure).replace("127.0.0.1", host))
    picker, front = await proxied(rig, [plain, secure], endpoint=endpoints, **settings)
    assert {(await front.send(CHAT, chat(text(20), model="poet"))).engine for _ in range(6)} == {secure.address}
    assert {(await front.send(CHAT, chat(text(20)))).engine for _ in range(6)} == {plain.address, secure.address}
    assert secure.calls["/metrics"]
    assert await picker.failing_after_next_check() == {}


@pytest.mark.parametrize(
    ("scheme", "name", "trusted", "cause"),
    [
        ("", "127.0.0.1", True, "write https://"),
        ("https://", "127.0.0.1", False, "self-signed certificate"),
        ("https://", "elsewhere.example", True, "mismatch"),
    ],
)
async def test_an_engine_that_cannot_be_read_fails_a_check_and_gets_no_request(
    rig, tmp_path, scheme, name, trusted, cause
):
    certificate = engine_certificate(tmp_path, name)
    (engine,) = await rig.engines(1, ssl_certfile=str(certificate))
    settings = {"endpoint": (scheme + spec(engine),), "engine_ca_file": certificate if trusted else None}
    picker, front = await proxied(rig, [], **settings)

    async def reported():
        return (await picker.failing()).get("scrapes")

    assert cause in await until(reported)
    assert (await front.send(CHAT, chat("Hi"))).status == 503
    assert not engine.requests


async def test_a_websocket_is_routed_by_its_model_and_counts_until_it_closes(rig):
    engines = [*await rig.engines(1), *await rig.engines(1, adapters=("poet",))]
    picker, front = await proxied(rig, engines, max_body_bytes=100_000)
    async with rig.session.ws_connect(f"{front.url}/v1/realtime?model=poet") as socket:
        for message in ("hello", *["x" * 90_000] * 3):
            await socket.send_str(message)
            assert await socket.receive_str() == message
        assert await in_flight(picker) == [0, 1]
    await picker.settled()


async def test_sigterm_closes_the_port_and_lets_a_slow_client_read_its_whole_response(rig):
    size = 12 * 10**6

    async def large(_):
        return web.Response(body=bytes(size))

    engine = ScriptedEngine()
    engine.routes = [web.get("/large", large)]
    await rig.enter_async_context(engine)
    port = free_port()
    picker = await serve(rig, f"--endpoint={engine.spec()}", "--proxy-port", port, f"--tokenizer={rig.model}")
    front = Client(rig.session, f"127.0.0.1:{port}")

    async def is_closed():
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{front.url}/v1/models") as other:
                assert other.status == 404  # This is the engine's own answer.
                return False
        return True

    async with front.open("/large") as reply:
        picker.process.terminate()
        await until(is_closed)
        received = 0
        async for chunk in reply.content.iter_chunked(2**16):
            received += len(chunk)
            await asyncio.sleep(0.005)  # This is the client's slowness, and not a wait for anything.
    assert received == size
    assert await picker.process.wait() == 0
