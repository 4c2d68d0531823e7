"""The picker's CPU for a request and for a streamed chunk, behind Envoy with TLS, beside a server that only echoes."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import uvloop

from benchmarks.common import cpu_seconds, machine, show
from benchmarks.engine import CHUNK, CHUNK_SECONDS
from benchmarks.released import extracted
from benchmarks.testbed import TOKENIZER, Chats, Testbed, Way
from tests.support.rig import COMPLETIONS, DUPLEX, completion

AT_ONCE, TURNS, CHUNKS = 16, 6, 100


async def compare(ways: list[Way], work: Callable[[Way], Awaitable[object]], slices: int) -> list[list[float]]:
    """For each way, the median seconds that a slice of work takes of the server's CPU, and of the clock."""
    samples = {way: [] for way in ways}
    for _ in range(slices + 1):
        for way in random.sample(ways, len(ways)):
            cpu, began = cpu_seconds(way.pids[0]), time.perf_counter()
            await work(way)
            samples[way].append((cpu_seconds(way.pids[0]) - cpu, time.perf_counter() - began))
    return [list(map(statistics.median, zip(*each[1:], strict=True))) for each in samples.values()]


def row(name: str, cpu: list[float]) -> list[object]:
    echo, today, *earlier = cpu
    cells = [name, f"{echo * 1e6:,.0f}", f"{today * 1e6:,.0f}", f"{today / echo:.2f}x"]
    for each in earlier:
        cells += [f"{each * 1e6:,.0f}", f"{today / each:.2f}x"]
    return cells


async def requests(bed: Testbed, servers: list) -> list[list[object]]:
    chats, rows = Chats(), []
    histories = [chats.history(8192) for _ in range(AT_ONCE)]
    for history in histories:
        await bed.prepare(chats.turn(history), store=True)

    async def turns(way: Way) -> None:
        async def user(bodies: list[bytes]) -> None:
            for body in bodies:
                await way.send(body)

        await asyncio.gather(*[user([chats.turn(history) for _ in range(TURNS)]) for history in histories])

    for name, mode in (("full duplex", DUPLEX), ("response bodies off", "NONE")):
        results = await compare([await bed.behind_envoy(server, mode) for server in servers], turns, 15)
        rows.append(row(f"Warm 8k turn, {name}", [cpu / AT_ONCE / TURNS for cpu, _ in results]))
    for picker in servers[1:]:
        assert await picker.metric("kvpick_fallbacks_total") == 0
        assert (await picker.state())["hit_rate"] > 0.8
    return rows


async def chunks(ways: list[Way], streams: int) -> tuple[list[object], list[object]]:
    """A response of one chunk is taken from a long one, which leaves the cost of the chunks alone."""

    async def stream(count: int, way: Way) -> None:
        body = json.dumps(completion([1, 2, 3], max_tokens=count)).encode()
        for reply in await asyncio.gather(*(way.send(body, COMPLETIONS) for _ in range(streams))):
            assert reply.body == CHUNK * count

    short, long = [await compare(ways, partial(stream, count), 15 if streams < 100 else 5) for count in (1, 1 + CHUNKS)]
    each = [(whole[0] - base[0]) / streams / CHUNKS for base, whole in zip(short, long, strict=True)]
    return (
        row(f"Streamed chunk, {streams} streams", each),
        [streams, *(f"{seconds:.1f}" for _, seconds in long)],
    )


async def main(against: str | None) -> None:
    cost_columns = ["Work", "Echo", "kvpick", "Ratio"]
    duration_columns = ["Streams", "Echo", "kvpick"]
    async with Testbed(TOKENIZER) as bed:
        servers = [await bed.echo(), await bed.kvpick()]
        if against:
            servers.append(await bed.kvpick(cwd=bed.enter_context(extracted(against))))
            cost_columns += [against, f"Ratio to {against}"]
            duration_columns.append(against)
        rows = await requests(bed, servers)
        ways = [await bed.behind_envoy(server) for server in servers]
        costs, durations = zip(*[await chunks(ways, streams) for streams in (16, 500)], strict=True)
    show(f"The server's CPU, in µs, on {machine()}", cost_columns, [*rows, *costs])
    show(f"Seconds for streams that engines send in {CHUNKS * CHUNK_SECONDS}", duration_columns, durations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REV", help="also measure this git revision's picker, in the same run")
    uvloop.run(main(parser.parse_args().against))
