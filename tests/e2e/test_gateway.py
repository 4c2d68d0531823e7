"""The ext-proc protocol against a real Envoy."""

import asyncio
import hashlib
import json
import random
import ssl

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc.gateway import tls
from extproc.gateway.messages import DESTINATION, ROUTING_HEADERS
from extproc.gateway.wire import SERVICE, ProcessingRequest
from tests.support import until
from tests.support.gateways import by_metadata, with_trailers, without
from tests.support.rig import CHAT, DUPLEX, chat, text

both_modes = pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])


def events(reply):
    return [json.loads(line[6:])["choices"] for line in reply.body.splitlines() if line.startswith(b"data: {")]


@both_modes
@pytest.mark.parametrize("response", [DUPLEX, "STREAMED", "BUFFERED", "NONE"])
async def test_streamed_responses_arrive_whole(rig, mode, response):
    engines, picker, front = await rig.pool(2, request=mode, response=response)
    bodies = [chat(text(50), stream=True, max_tokens=200) for _ in range(8)]
    replies = await asyncio.gather(*(front.send(CHAT, body) for body in bodies))
    for body, reply in zip(bodies, replies, strict=True):
        assert reply.body.endswith(b"data: [DONE]\n\n")
        assert events(reply) == events(await rig.direct(engines[0]).send(CHAT, body))
    await picker.settled()


@pytest.mark.parametrize("response", [DUPLEX, "NONE"])
async def test_a_token_arrives_before_the_next_is_made_and_the_request_counts_until_its_end(rig, response):
    (engine,), picker, front = await rig.pool(1, response=response)
    engine.gate.clear()
    async with front.open(CHAT, chat("Hello", stream=True)) as reply:
        assert (await reply.content.readline()).startswith(b"data: {")
        assert (await picker.endpoints())[engine.address]["in_flight"] == 1
        engine.gate.set()
        assert (await reply.read()).endswith(b"[DONE]\n\n")
    await picker.settled()


@both_modes
async def test_bodies_pass_byte_for_byte(rig, mode):
    (engine,), picker, front = await rig.pool(1, request=mode)
    for size in (0, 1, 62_000, 2**20, 6 * 2**20 + 1):
        data = random.Random(size).randbytes(size)
        assert (await front.send("/v1/audio/transcriptions", data)).json["sha256"] == hashlib.sha256(data).hexdigest()
    for odd, status in [
        (b'{ "messages":[{"content":"\\u00e9","role":"user"}],\r\n"model":"demo"}', 200),
        (b"{no", 400),
    ]:
        assert (await front.send(CHAT, odd)).status == status
        assert engine.requests[-1].body == odd
    assert (await front.send("/v1/models")).json["data"][0]["id"] == "demo"
    assert await picker.metric('kvpick_fallbacks_total{reason="invalid-body"}') == 1
    assert await picker.metric("kvpick_requests_total") == 8


async def test_in_streamed_request_mode_the_body_passes_and_the_request_is_routed_on_load(rig):
    engines, picker, front = await rig.pool(2, request="STREAMED")
    by_address = {engine.address: engine for engine in engines}

    async def in_flight():
        return sorted(endpoint["in_flight"] for endpoint in (await picker.endpoints()).values())

    # The second request repeats the first one's prompt, and still goes to the idle engine.
    body = json.dumps(chat(text(200), stream=True), indent=3).encode()
    for engine in engines:
        engine.gate.clear()
    async with front.open(CHAT, body) as first:
        await first.content.readline()
        assert await in_flight() == [0, 1]
        async with front.open(CHAT, body) as second:
            await second.content.readline()
            assert await in_flight() == [1, 1]
            for engine in engines:
                engine.gate.set()
            for reply in (first, second):
                assert (await reply.read()).endswith(b"[DONE]\n\n")
                assert by_address[reply.headers["x-sim-engine"]].requests[-1].body == body

    # Envoy sends a body this large to the picker in many chunks.
    data = random.Random(0).randbytes(2**20 + 1)
    assert (await front.send("/v1/audio/transcriptions", data)).json["sha256"] == hashlib.sha256(data).hexdigest()

    await picker.settled()
    assert await in_flight() == [0, 0]
    assert await picker.metric("kvpick_requests_total") == 3
    assert await picker.metric('kvpick_requests_total{token_source="none"}') == 3
    assert await picker.metric('kvpick_responses_total{outcome="done"}') == 3


@both_modes
@pytest.mark.parametrize("body", [None, chat("Hello")])
async def test_routing_headers_from_a_client_are_removed(rig, mode, body):
    engine, outsider = await rig.engines(2)
    front = await rig.front(await rig.picker([engine]), request=mode, edit=without("drop_destination"))
    names = [f"x-gateway-destination-endpoint{end}" for end in ("", "-served", "-subset", "-scores")]
    names += [f"x-{name}-host-port" for name in ("prefiller", "kv-cache-source", "data-parallel")]
    names += ["x-encoder-hosts-ports", "x-llm-d-inference-objective", "x-gateway-inference-fairness-id"]
    names += ROUTING_HEADERS  # The names above are repeated here so that this list cannot shrink unnoticed.
    reply = await front.send(CHAT if body else "/other", body, headers=dict.fromkeys(names, outsider.address))
    assert reply.engine == engine.address
    assert outsider.address not in engine.requests[-1].headers.values()


async def test_the_local_proxy_takes_http_1_0(rig):
    _, _, front = await rig.pool(1)
    reader, writer = await asyncio.open_connection(*front.url[7:].split(":"))
    writer.write(b"GET /v1/models HTTP/1.0\r\n\r\n")
    assert (await asyncio.wait_for(reader.read(), 30)).startswith(b"HTTP/1.0 200")
    writer.close()


async def test_the_local_proxy_drops_a_clients_destination_before_the_picker(rig):
    (engine,) = await rig.engines(1)
    front = await rig.front(await rig.picker([engine]), edit=without("ext_proc"))
    reply = await front.send("/v1/models", headers={DESTINATION: engine.address})
    assert (reply.status, reply.engine) == (503, None)


@both_modes
async def test_trailers_pass_in_both_directions(rig, mode):
    seen = []

    async def backend(reader, writer):
        try:
            seen.append(await reader.readuntil(b"x-sum: 7\r\n\r\n"))
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nx-done: 1\r\n\r\n")
        except asyncio.IncompleteReadError:  # The picker's own scrapes also arrive here, and time out.
            pass
        writer.close()

    # With two endpoints, our own Envoy could retry, and would then keep a copy of the body.
    servers = [await asyncio.start_server(backend, "127.0.0.1", 0) for _ in range(2)]
    for server in servers:
        rig.callback(server.close)
    picker = await rig.picker([], endpoint=[f"127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in servers])
    front = await rig.front(picker, request=mode, edit=with_trailers)
    reader, writer = await asyncio.open_connection(*front.url[7:].split(":"))
    writer.write(b"POST /x HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\nx-sum: 7\r\n\r\n")
    assert b"\r\nok\r\n" in await asyncio.wait_for(reader.readuntil(b"x-done: 1\r\n"), 30)
    writer.close()
    assert seen[0].endswith(b"\r\n\r\n3\r\nabc\r\n0\r\nx-sum: 7\r\n\r\n")
    await picker.settled()


@both_modes
async def test_a_gateway_that_reads_metadata_and_sends_subset_hints(rig, mode):
    engines = await rig.engines(3)
    picker = await rig.picker(engines)
    front = await rig.front(picker, request=mode, edit=by_metadata(engines))
    opening = text(200)
    await rig.direct(engines[2]).send(CHAT, chat(opening))
    await picker.settled(*engines)
    for _ in range(4):
        # The engine must be idle, because a prompt this short is cheaper to recompute than to queue.
        await picker.settled()
        assert (await front.send(CHAT, chat(opening))).engine == engines[2].address
    assert (await front.send(CHAT, chat(opening), headers={"subset": engines[0].address})).engine == engines[0].address
    assert (await front.send("/other", headers={"subset": engines[1].address})).engine == engines[1].address
    assert (await front.send(CHAT, chat(opening), headers={"subset": "127.0.0.9"})).status == 503


async def test_the_reservation_moves_to_the_endpoint_that_served(rig):
    engines = await rig.engines(2)
    picked, other = engines
    picker = await rig.picker(engines)
    front = await rig.front(picker, edit=by_metadata([other]))
    other.gate.clear()
    async with front.open(CHAT, chat("Hello", stream=True), headers={"subset": picked.address}) as reply:
        await reply.content.readline()

        async def moved():
            return [each["in_flight"] for each in (await picker.endpoints()).values()] == [0, 1]

        await until(moved)


@both_modes
async def test_refusals(rig, mode, tmp_path):
    empty = tmp_path / "endpoints"
    empty.touch()
    picker = await rig.picker([], endpoints_file=empty, max_body_bytes=1000)
    front = await rig.front(picker, request=mode)

    async def unannounced():
        yield bytes(1001)

    for body, status in [(None, 503), (bytes(1000), 503), (bytes(1001), 413), (unannounced(), 413)]:
        reply = await front.send(CHAT, body, headers={DESTINATION: "127.0.0.1:1"})
        assert reply.status == reply.json["error"]["code"] == status
    assert reply.headers["x-llm-d-request-dropped-reason"] == "rejected-too-large"


async def test_a_message_that_is_not_ext_proc_ends_only_its_own_stream(rig):
    picker = await rig.picker(await rig.engines(1), secure_serving=False)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{picker.grpc_port}") as channel:
        process = channel.stream_stream(f"/{SERVICE}/Process")
        good = process()
        bad = process()
        await bad.write(b"\xff\xff")
        assert await bad.code() == grpc.StatusCode.INVALID_ARGUMENT
        await good.write(ProcessingRequest(request_headers={"end_of_stream": True}).SerializeToString())
        assert DESTINATION.encode() in await good.read()


async def test_health_answers_to_every_name_on_both_ports_and_readiness_fails_on_drain(rig):
    app = (await rig.picker(await rig.engines(1), secure_serving=False)).app
    names = ["liveness", "", "readiness", "inference-extension", "envoy.service.ext_proc.v3.ExternalProcessor"]

    async def serving(port):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            return [(await check(health_pb2.HealthCheckRequest(service=name))).status == 1 for name in names]

    assert await serving(app.gateway.ports[""]) == await serving(app.health.port) == [True] * 5
    await app.drain()
    assert await serving(app.health.port) == [True, False, False, False, False]


async def test_a_supplied_certificate_is_served_and_reloaded_when_it_rotates(rig, tmp_path):
    def rotate():
        key, certificate = tls.self_signed()
        (tmp_path / "tls.key").write_bytes(key)
        (tmp_path / "tls.crt").write_bytes(certificate)
        return ssl.PEM_cert_to_DER_cert(certificate.decode())

    async def served():
        context = ssl.create_default_context()
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        _, writer = await asyncio.open_connection("127.0.0.1", picker.grpc_port, ssl=context)
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.transport.abort()
        return certificate

    first = rotate()
    picker = await rig.picker(await rig.engines(1), cert_path=tmp_path)
    assert await served() == first
    second = rotate()
    assert await served() == second
    assert await picker.failing_after_next_check() == await picker.failing_after_next_check() == {}
    (tmp_path / "tls.key").write_bytes(tls.self_signed()[0])
    assert await served() == second
    assert "certificate" in await until(picker.failing)
