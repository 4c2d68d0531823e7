"""What each process of a replica with workers spends in a pool of 256 engines, behind a real Envoy and with Redis.

Two cores cannot run such a pool at its full rate. So a request, a block and a streamed chunk are each measured alone,
at a rate that fits, and `benchmarks.sizing` adds them up.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
import uvloop
from aiohttp import web

from benchmarks import sizing
from benchmarks.common import cpu_seconds, machine, resident_bytes, show
from benchmarks.engine import CHUNK, CHUNK_SECONDS
from benchmarks.publisher import CACHE_BLOCKS, Traffic
from benchmarks.released import RELEASE, extracted
from benchmarks.testbed import TOKENIZER, Chats, Way
from extproc.prompts import apis
from extproc.tokenization.files import load_tokenizer
from tests.support import RECORDINGS, until
from tests.support.command import serve, worker_pids
from tests.support.fleets import hashes_of, payload, stored
from tests.support.redis import start_redis
from tests.support.rig import CHAT, DUPLEX, MODEL, Rig, chat
from tests.support.scripted import ScriptedEngine

ENGINES = 256
WORKERS = 4
CLIENTS = 16
TURNS = 12  # Each client sends this many in one slice of the measurement.
SLICES = 16
RUNNING_EACH = 8  # This many long requests run on each engine meanwhile.
BUSY_ENGINES = 64
STEPS_A_SECOND = 40
STEPS_TO_A_PREFILL = 10
STREAMS = 200
CHUNKS = 100


class Engines:
    """Scripted engines that answer at once, and announce the new blocks of each turn as a real engine would."""

    def __init__(self) -> None:
        self.all: list[ScriptedEngine] = []
        self.running = 0
        self._tokenizer = load_tokenizer(TOKENIZER)
        self._announcements: dict[str, bytes] = {}

    async def start(self, rig: Rig, count: int) -> list[ScriptedEngine]:
        page = (RECORDINGS / "metrics.txt").read_text()
        engines = [ScriptedEngine() for _ in range(count)]
        for engine in engines:
            engine.page = page.replace('blocks="128"', f'blocks="{CACHE_BLOCKS}"').replace('size="32"', 'size="16"')
            engine.routes = [web.post(CHAT, partial(self._answer, engine)), web.get("/v1/models", _list_models)]
            await rig.enter_async_context(engine)
        self.all += engines
        return engines

    def ids(self, body: bytes) -> list[int]:
        query = apis.find_api(CHAT).read(apis.parse(body), self._tokenizer)
        return query.tokenized(self._tokenizer, None).sequences[0].tolist()

    def turn(self, chats: Chats, history: list[str], cached: list[int]) -> bytes:
        """A new last message for a chat of which the engine holds `cached`."""
        body = chats.turn(history)
        ids = self.ids(body)
        common = min(len(ids), len(cached))
        first = int(np.argmax(np.array(ids[:common]) != np.array(cached[:common]))) // 16
        hashes = [random.getrandbits(63) for _ in range(first, len(ids) // 16)]
        parent = hash(tuple(ids[: 16 * first]))
        self._announcements[body[-200:].decode()] = payload(
            stored(ids[16 * first :], hashes, parent), stamp=time.time()
        )
        return body

    async def _answer(self, engine: ScriptedEngine, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        if announcement := self._announcements.pop(body[-200:].decode(), None):
            await engine.send(announcement)
        if "x-chunks" not in request.headers:
            return web.json_response({})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(int(request.headers["x-chunks"])):
            await response.write(CHUNK)
            await asyncio.sleep(CHUNK_SECONDS)
        if "x-keep-running" in request.headers:
            self.running += 1
            await asyncio.Event().wait()
        return response


async def _list_models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": MODEL}]})


class Meter:
    """The CPU time of some processes, less what they spend while no request or event comes."""

    def __init__(self, pids: list[int]) -> None:
        self.pids = pids
        self.idle = [0.0] * len(pids)

    async def measure_idle(self, seconds: float) -> None:
        self.idle = [0.0] * len(self.pids)
        self.idle = [each / seconds for each in await self.spent(partial(asyncio.sleep, seconds))]

    async def spent(self, work: Callable[[], Awaitable[object]]) -> list[float]:
        began = time.monotonic()
        before = [cpu_seconds(pid) for pid in self.pids]
        await work()
        seconds = time.monotonic() - began
        return [
            cpu_seconds(pid) - start - idle * seconds
            for pid, start, idle in zip(self.pids, before, self.idle, strict=True)
        ]


async def start_replica(rig: Rig, engines: list[ScriptedEngine], *flags: str, **options):
    endpoints = [f"--endpoint={engine.spec()}" for engine in engines]
    replica = await serve(rig, *endpoints, f"--tokenizer={TOKENIZER}", *flags, quiet=True, **options)

    async def connected():
        return all(row["events_connected"] for row in (await replica.endpoints()).values())

    await until(connected, 120)
    return replica


async def keep_running(rig: Rig, engines: Engines, way: Way, chats: Chats) -> None:
    """Long requests under one system prompt, as a busy pool always has."""
    system = chats.history(10_000)[0]

    async def run(body: bytes) -> None:
        await way.client.send(CHAT, body, headers={"x-chunks": "1", "x-keep-running": "1"}, timeout=None)

    before = engines.running
    for number in range(ENGINES * RUNNING_EACH):
        body = json.dumps(chat(system, "Yes.", str(number), stream=True)).encode()
        rig.callback(asyncio.create_task(run(body)).cancel)
        if not number % 32:
            await until(lambda number=number: engines.running >= before + number)
    await until(lambda: engines.running == before + ENGINES * RUNNING_EACH)


async def measure_turns(engines: Engines, chats: Chats, routers: list[tuple[Way, Meter, list[ScriptedEngine]]]):
    """For each router, the seconds that each of its metered processes spends on a warm 8k turn."""
    histories = [chats.history(8192) for _ in range(CLIENTS)]
    cached = [engines.ids(chats.turn(history)) for history in histories]
    for number, ids in enumerate(cached):
        for engine in {pool[number * 7 % len(pool)] for _, _, pool in routers}:
            await engine.publish(stored(ids, hashes_of(ids)))

    async def client(way: Way, bodies: list[bytes]) -> None:
        for body in bodies:
            await way.send(body)

    async def turns(way: Way, bodies: list[list[bytes]]) -> None:
        await asyncio.gather(*(client(way, each) for each in bodies))
        await asyncio.sleep(0.3)  # The turns' events may wait this long to be read.

    samples = [[] for _ in routers]
    for _ in range(SLICES + 1):
        for (way, meter, _), into in zip(routers, samples, strict=True):
            bodies = [
                [engines.turn(chats, *each) for _ in range(TURNS)] for each in zip(histories, cached, strict=True)
            ]
            into.append(await meter.spent(partial(turns, way, bodies)))
    return [[statistics.fmean(each) / CLIENTS / TURNS for each in zip(*rows[1:], strict=True)] for rows in samples]


async def measure_blocks(replica, meter: Meter, busy: list[ScriptedEngine], seconds: int = 10) -> list[float]:
    """The seconds that each process spends on a stored or removed block, with these engines at their full rate."""
    traffic = [Traffic(seed) for seed in range(len(busy))]

    async def play(scripts: list[list[bytes]], duration: float) -> None:
        began = time.monotonic()
        for step, payloads in enumerate(zip(*scripts, strict=True), 1):
            for engine, batch in zip(busy, payloads, strict=True):
                await engine.send(batch)
            await asyncio.sleep(began + duration * step / len(scripts[0]) - time.monotonic())

        async def applied():
            rows = await replica.endpoints()
            return all(rows[engine.address]["sequence"] == engine.sequence for engine in busy)

        await asyncio.sleep(0.5)
        while not await applied():  # Each look costs the router CPU, so they are few.
            await asyncio.sleep(0.5)

    await play([each.filled() for each in traffic], 8)
    before = sum(each.blocks for each in traffic)
    steps = range(STEPS_A_SECOND * seconds)
    scripts = [
        [each.decode() if (step + offset) % STEPS_TO_A_PREFILL else each.prefill() for step in steps]
        for offset, each in enumerate(traffic)
    ]
    spent = await meter.spent(partial(play, scripts, seconds))
    assert await replica.metric("kvpick_event_gaps_total") + await replica.metric("kvpick_event_errors_total") == 0
    return [each / (sum(one.blocks for one in traffic) - before) for each in spent]


async def measure_chunks(way: Way, meter: Meter) -> list[float]:
    """A response of one chunk is taken from a long one, which leaves the cost of the chunks alone."""
    body = json.dumps(chat("Hi", stream=True)).encode()

    async def streams(chunks: int) -> None:
        sending = (way.client.send(CHAT, body, headers={"x-chunks": str(chunks)}) for _ in range(STREAMS))
        assert {reply.body for reply in await asyncio.gather(*sending)} == {CHUNK * chunks}

    extra = [0.0] * len(meter.pids)
    for _ in range(3):
        short = await meter.spent(partial(streams, 1))
        long = await meter.spent(partial(streams, 1 + CHUNKS))
        extra = [total + more - less for total, more, less in zip(extra, long, short, strict=True)]
    return [each / 3 / STREAMS / CHUNKS for each in extra]


async def main(against: str) -> None:
    chats = Chats()
    engines = Engines()
    async with Rig("") as rig:
        redis = await start_redis(rig, rig.enter_context(tempfile.TemporaryDirectory()))
        pool = await engines.start(rig, ENGINES)
        ours = await start_replica(rig, pool, f"--workers={WORKERS}", env=redis.env)
        peer = await start_replica(rig, pool, "--workers=1", env=redis.env)
        # The released picker runs twice: in the same pool, and in its cheapest case of two engines and no Redis.
        source = rig.enter_context(extracted(against))
        own_redis = await start_redis(rig, rig.enter_context(tempfile.TemporaryDirectory()))
        released = await start_replica(rig, pool, cwd=source, env=own_redis.env)
        pair = await engines.start(rig, 2)
        cheapest = await start_replica(rig, pair, cwd=source)
        # Envoy has one thread and no limit on streams, so it opens only one connection at a time.
        way = Way(await rig.front(ours, response=DUPLEX), [])
        released_way = Way(await rig.front(released, response=DUPLEX), [])
        cheapest_way = Way(await rig.front(cheapest, response=DUPLEX), [])
        await keep_running(rig, engines, way, chats)
        await keep_running(rig, engines, released_way, chats)

        processes = [ours.process.pid, *worker_pids(ours)]
        meter = Meter([*processes, peer.process.pid])
        released_meter = Meter([released.process.pid])
        cheapest_meter = Meter([cheapest.process.pid])
        routers = [(way, meter, pool), (released_way, released_meter, pool), (cheapest_way, cheapest_meter, pair)]
        await asyncio.sleep(5)
        await asyncio.gather(*(each.measure_idle(10) for _, each, _ in routers))
        turn, (released_turn,), (cheapest_turn,) = await measure_turns(engines, chats, routers)
        os.kill(released.process.pid, signal.SIGSTOP)  # Killing it would fail its running requests.
        rig.callback(released.process.kill)
        assert await ours.metric("kvpick_fallbacks_total") == 0
        assert (await ours.state())["hit_rate"] > 0.8
        assert (await peer.state())["replicas"] == 2
        chunk = await measure_chunks(way, meter)
        peer.process.kill()  # The two cores cannot also have a second replica read this many events.
        meter.pids.pop()
        meter.idle.pop()
        block = await measure_blocks(ours, meter, pool[:BUSY_ENGINES])
        memory = [resident_bytes(pid) / 2**20 for pid in processes]

    costs = sizing.Costs(
        request=sizing.Cost(turn[0], sum(turn[1:-1])),
        peer_request=sizing.Cost(turn[-1], 0),
        block=sizing.Cost(block[0], sum(block[1:])),
        chunk=sizing.Cost(max(chunk[0], 0), sum(chunk[1:-1])),
        engine=sizing.Cost(meter.idle[0] / ENGINES, sum(meter.idle[1:]) / ENGINES),
    )
    sizing.show_costs(f"CPU in µs among {ENGINES} simulated engines, on {machine()}", costs)
    rows = [["The router", turn[0]], *([f"Worker {number}", each] for number, each in enumerate(turn[1:-1]))]
    rows += [["The busiest process", max(turn[:-1])], ["All of them", sum(turn[:-1])]]
    rows += [[against, released_turn], [f"{against} with two engines", cheapest_turn]]
    show(
        "CPU for a warm 8k turn",
        ["Process", "µs", f"Over {against}'s", "Over its turn with two engines"],
        [
            [name, f"{seconds * 1e6:,.0f}", f"{seconds / released_turn:.2f}", f"{seconds / cheapest_turn:.2f}"]
            for name, seconds in rows
        ],
    )
    print(f"\nResident MiB: the router {memory[0]:.0f}, and the largest worker {max(memory[1:]):.0f}")
    sizing.show_sizes(costs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REV", default=RELEASE, help="default: %(default)s")
    uvloop.run(main(parser.parse_args().against))
