"""The picker's CPU for a request and for a streamed chunk, behind Envoy with TLS, beside a server that only echoes."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np
import uvloop
from numpy.typing import NDArray

from benchmarks.common import cpu_seconds, machine, show
from benchmarks.engine import CHUNK, CHUNK_SECONDS
from benchmarks.released import extracted
from benchmarks.testbed import TOKENIZER, Chats, Testbed, Way
from extproc.tokenization.files import load_tokenizer
from tests.support.rig import COMPLETIONS, DUPLEX, completion

AT_ONCE, TURNS, CHUNKS = 16, 6, 100
CACHE_BLOCKS = 10_000
GATHER_SECONDS = 0.25  # The picker lets KV events gather for up to this long before it reads them.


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


class Turns:
    """Rounds of chat turns. The engines announce each turn's new blocks and evict as many, as real ones would."""

    def __init__(self, bed: Testbed) -> None:
        self._bed = bed
        self._chats = Chats()
        self._tokenizer = load_tokenizer(TOKENIZER)
        self._histories = [self._chats.history(8192) for _ in range(AT_ONCE)]

    async def store_histories(self) -> None:
        for history in self._histories:
            await self._bed.prepare(self._chats.turn(history), store=True)

    async def round(self, ways: list[Way]) -> NDArray:
        """Send the same turns down each way, and then announce them.

        Returns two rows of each server's CPU for a turn: while it served the turns, and in the whole round.
        """
        users = [[self._chats.turn(history) for _ in range(TURNS)] for history in self._histories]
        computed = set()

        async def user(way: Way, bodies: list[bytes]) -> None:
            for body in bodies:
                reply = await way.send(body)
                if way is not ways[0]:
                    computed.add((int(reply.json["holds"]), body))

        before = [cpu_seconds(way.pids[0]) for way in ways]
        serving = {}
        for way in random.sample(ways, len(ways)):
            began = cpu_seconds(way.pids[0])
            await asyncio.gather(*(user(way, bodies) for bodies in users))
            serving[way] = cpu_seconds(way.pids[0]) - began
        for engine, body in computed:
            ids = self._tokenizer.encoder.encode(self._tokenizer.chat_text(json.loads(body)))
            await self._bed.straight.send(ids.tobytes(), f"/computed?server={engine}&capacity={CACHE_BLOCKS}")
        await asyncio.sleep(GATHER_SECONDS)
        whole = [cpu_seconds(way.pids[0]) - cpu for way, cpu in zip(ways, before, strict=True)]
        return np.array([[serving[way] for way in ways], whole]) / AT_ONCE / TURNS


async def requests(bed: Testbed, servers: list) -> list[list[object]]:
    turns = Turns(bed)
    await turns.store_histories()
    rows = []
    for name, mode in (("full duplex", DUPLEX), ("response bodies off", "NONE")):
        ways = [await bed.behind_envoy(server, mode) for server in servers]
        _, *rounds = [await turns.round(ways) for _ in range(16)]
        serving, whole = np.median(rounds, axis=0)
        rows.append(row(f"Warm 8k turn, {name}", serving))
        rows.append(row(f"Warm 8k turn, {name}, with its KV events and scrapes", whole))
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


async def main(against: str | None, only_turns: bool) -> None:
    cost_columns = ["Work", "Echo", "kvpick", "Ratio"]
    duration_columns = ["Streams", "Echo", "kvpick"]
    async with Testbed(TOKENIZER) as bed:
        servers = [await bed.echo(), await bed.kvpick()]
        if against:
            servers.append(await bed.kvpick(cwd=bed.enter_context(extracted(against))))
            cost_columns += [against, f"Ratio to {against}"]
            duration_columns.append(against)
        rows = await requests(bed, servers)
        durations = []
        if not only_turns:
            ways = [await bed.behind_envoy(server) for server in servers]
            costs, durations = zip(*[await chunks(ways, streams) for streams in (16, 500)], strict=True)
            rows += costs
    show(f"The server's CPU, in µs, on {machine()}", cost_columns, rows)
    if durations:
        show(f"Seconds for streams that engines send in {CHUNKS * CHUNK_SECONDS}", duration_columns, durations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REV", help="also measure this git revision's picker, in the same run")
    parser.add_argument("--only-turns", action="store_true", help="leave out streamed chunks, which take minutes")
    arguments = parser.parse_args()
    uvloop.run(main(arguments.against, arguments.only_turns))
