"""The simulated engine's sockets, scheduling and controls, on the demo model."""

import asyncio
import hashlib
import json
import random
import socket
import sys
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import msgspec
import pytest
import zmq
import zmq.asyncio

from extproc.sim import Engine, EngineConfig, sample_text, write_demo_model
from extproc.sim.config import join_address
from tests.support import until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_demo_model(tmp_path_factory.mktemp("model")))


@asynccontextmanager
async def serving(model, **options):
    async with (
        asyncio.timeout(60),
        Engine(EngineConfig(model, **options)) as engine,
        aiohttp.ClientSession(f"http://{engine.address}") as http,
    ):
        yield engine, http


@contextmanager
def connected(kind, engine):
    context = zmq.asyncio.Context()
    peer = context.socket(kind)
    peer.ipv6 = ":" in engine.config.host
    port = engine.events_port if kind == zmq.SUB else engine.replay_port
    peer.connect(f"tcp://{join_address(engine.config.host, port)}")
    if kind == zmq.SUB:
        peer.subscribe(b"")
    try:
        yield peer
    finally:
        context.destroy(linger=0)


def post(http, token, length=33, **fields):
    return http.post("/v1/completions", json={"prompt": [token] * length, "max_tokens": 2, **fields})


async def cached(http, token, **fields):
    response = await post(http, token, **fields)
    return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]


async def metric(http, name):
    page = await (await http.get("/metrics")).text()
    return next(float(line.split()[-1]) for line in page.splitlines() if line.startswith(name))


async def until_metric(http, name, value):
    while await metric(http, name) != value:
        await asyncio.sleep(0.005)


async def batch(subscriber):
    _, sequence, payload = await subscriber.recv_multipart()
    return int.from_bytes(sequence, "big"), msgspec.msgpack.decode(payload)[1]


async def replay(engine, start):
    with connected(zmq.DEALER, engine) as dealer:
        await dealer.send_multipart([b"", start.to_bytes(8, "big")])
        sequences = []
        while True:
            frames = await dealer.recv_multipart()
            if frames == [b"", b"", b"\xff" * 8, b""]:
                return sequences
            sequences.append(int.from_bytes(frames[2], "big"))


async def would_wait_for_subscribers(engine, count):
    waiting = asyncio.create_task(engine.wait_for_subscribers(count))
    await asyncio.sleep(0)
    still_waiting = not waiting.done()
    waiting.cancel()
    return still_waiting


async def test_dropped_batches_can_be_replayed_while_the_buffer_holds_them(model):
    async with serving(model, replay_buffer=3) as (engine, http):
        with connected(zmq.SUB, engine) as subscriber:
            await engine.wait_for_subscribers()
            for number in range(4):
                engine.drop_events = number in (1, 2)
                await cached(http, number)
            assert [(await batch(subscriber))[0] for _ in range(2)] == [0, 3]
        assert [await replay(engine, start) for start in (0, 2, 9)] == [[1, 2, 3], [2, 3], []]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.7", "::1"])
async def test_restart_keeps_the_ports_and_nothing_else(model, host):
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        pytest.skip(f"{host} is not available")
    async with serving(model, host=host) as (engine, http):
        with connected(zmq.SUB, engine) as subscriber:
            await engine.wait_for_subscribers()
            started = await metric(http, "process_start_time_seconds")
            engine.gate.clear()
            cut = await post(http, 1, stream=True)
            before = await batch(subscriber)
            after = asyncio.create_task(batch(subscriber))  # ZMQ subscribes again only while its socket is read.
            await engine.restart()
            with pytest.raises(aiohttp.ClientError):
                await cut.read()
            engine.gate.set()
            assert (engine.sequence, engine.running, await replay(engine, 0)) == (None, 0, [])
            await engine.wait_for_subscribers()
            assert await cached(http, 1) == 0
            assert await after == before
            assert await metric(http, "process_start_time_seconds") > started


async def test_only_connected_subscribers_count(model):
    async with serving(model) as (engine, _):
        assert await would_wait_for_subscribers(engine, 1)
        with connected(zmq.SUB, engine):
            with connected(zmq.SUB, engine):
                await engine.wait_for_subscribers(2)
                assert await would_wait_for_subscribers(engine, 3)
            await until(lambda: would_wait_for_subscribers(engine, 2))
            assert not await would_wait_for_subscribers(engine, 1)
        await until(lambda: would_wait_for_subscribers(engine, 1))


async def test_a_clear_is_announced_with_the_next_batch(model):
    async with serving(model, event_format="array") as (engine, http):
        with connected(zmq.SUB, engine) as subscriber:
            await engine.wait_for_subscribers()
            await cached(http, 1)
            assert await (await http.post("/reset_prefix_cache")).json() == {"success": True}
            assert engine.sequence == 0
            assert await cached(http, 1) == 0
            _, [stored] = await batch(subscriber)
            assert stored[2:7] == [None, [1] * 32, 16, None, "GPU"]
            assert await batch(subscriber) == (1, [["AllBlocksCleared"], stored])


async def test_a_request_waits_for_the_blocks_that_a_disconnect_frees(model):
    async with serving(model, num_blocks=5) as (engine, http):
        engine.gate.clear()
        first = await post(http, 1, stream=True)
        await first.content.readline()
        second = await post(http, 2, stream=True)
        await until_metric(http, "vllm:num_requests_waiting", 1)
        assert (engine.running, await metric(http, "vllm:kv_cache_usage_perc")) == (2, 0.75)
        assert await (await http.post("/reset_prefix_cache")).json() == {"success": False}
        first.close()
        await second.content.readline()
        second.close()
        await until_metric(http, "vllm:kv_cache_usage_perc", 0)
        assert (await post(http, 3, length=65)).status == 400


async def test_prefill_is_announced_at_its_start_and_makes_others_queue(model):
    async with serving(model, seconds_per_prefill_token=100) as (engine, http):
        streams = [await post(http, token, stream=True) for token in range(3)]
        await until_metric(http, "vllm:num_requests_waiting", 2)
        assert engine.sequence == 0
        streams[0].close()
        await until_metric(http, "vllm:num_requests_waiting", 1)
        assert engine.sequence == 1


async def test_draining_lets_a_request_finish(model):
    async with serving(model) as (engine, http):
        engine.gate.clear()
        stream = await post(http, 1, stream=True)
        await stream.content.readline()
        # This request leaves an idle connection open, which must not delay the drain.
        await metric(http, "vllm:num_requests_running")
        stopping = asyncio.create_task(engine.stop(drain=True))
        await asyncio.sleep(0)
        with pytest.raises(aiohttp.ClientConnectionError):
            await post(http, 2)
        engine.gate.set()
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")
        await stopping


async def test_the_next_turn_reuses_generated_blocks(model):
    async with serving(model) as (engine, http):
        messages = [{"role": "user", "content": sample_text(random.Random(0), 200)}]
        body = {"messages": messages, "max_tokens": 64, "tools": [{"function": {"name": "ping"}}]}
        first = await (await http.post("/v1/chat/completions", json=body)).json()
        again = await (await http.post("/v1/chat/completions", json=body)).json()
        assert first["choices"] == again["choices"]
        assert 200 < first["usage"]["prompt_tokens"] < 350
        messages += [first["choices"][0]["message"], {"role": "user", "content": "Why?"}]
        await http.post("/v1/chat/completions", json=body)
        assert engine.requests[-1].cached_tokens == (first["usage"]["total_tokens"] - 1) // 16 * 16


async def test_adapters_and_salts_have_their_own_blocks(model):
    async with serving(model, served_names=("base",), adapters=("tuned",)) as (_, http):
        variants = [{}, {"model": "tuned"}, {"cache_salt": "tuned"}]
        assert [await cached(http, 1, **fields) for fields in variants * 2] == [0, 0, 0, 32, 32, 32]
        cards = (await (await http.get("/v1/models")).json())["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("tuned", "base")]


async def test_features_can_be_off(model):
    off = dict.fromkeys(("render", "tokenize", "event_sources", "prefix_caching"), False)
    async with serving(model, **off) as (engine, http):
        paths = ["/v1/completions/render", "/tokenize", "/kv_event_sources"]
        assert [(await http.post(path, json={"prompt": "a"})).status for path in paths] == [403, 404, 404]
        assert [await cached(http, 1), await cached(http, 1), engine.sequence] == [0, 0, None]


async def test_refusals(model):
    async with serving(model, api_key="key") as (engine, http):
        assert [(await http.get(path)).status for path in ("/v1/models", "/health")] == [401, 200]
        http.headers["Authorization"] = "Bearer key"
        for bad in (b"{", b"[]", b'{"prompt": [-1]}', b'{"prompt": "a", "cache_salt": "a/b"}'):
            assert (await http.post("/v1/completions", data=bad)).status == 400
        engine.fail_status = 503
        assert (await post(http, 1)).status == 503


async def test_other_paths_are_echoed_and_recorded(model):
    async with serving(model) as (engine, http):
        body = b"\xff" * 500_000
        echo = await (await http.put("/v1/other", data=body, headers={"X-Note": "a"})).json()
        digest = hashlib.sha256(body).hexdigest()
        assert echo == {"method": "PUT", "path": "/v1/other", "length": len(body), "sha256": digest}
        await http.get("/health")
        [record] = engine.requests
        assert (record.path, record.headers["x-note"], record.body) == ("/v1/other", "a", body)


@pytest.mark.parametrize("ending", ["signal", "stdin"])
async def test_the_command_reports_its_ports_and_exits_cleanly(model, ending):
    flags = ["--model", model, "--replay-port", "off", "--adapters", "a", "b", "--render=false", "--exit-with-stdin"]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "extproc.sim", *flags, stdin=pipe, stdout=pipe)
    try:
        ports = json.loads(await process.stdout.readline())
        assert ports["events_port"]
        assert ports["replay_port"] is None
        async with aiohttp.ClientSession(f"http://{ports['address']}") as http:
            assert await cached(http, 1, model="b") == 0
        if ending == "signal":
            process.terminate()
        else:
            process.stdin.close()
        assert await process.wait() == 0
    finally:
        process.stdin.close()
