"""The picker past its limits, behind Envoy: twice its capacity, bursts of large bodies, and a gateway that vanishes."""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.common import cpu_seconds, machine, show
from benchmarks.released import extracted
from benchmarks.testbed import TOKENIZER, Chats
from tests.support import until
from tests.support.command import serve
from tests.support.flood import Flood, Sink, default_circuit_breakers, embeddings, image_chat, peak_growth, processes
from tests.support.rig import CHAT, DUPLEX, Rig

CHAT_BYTES = 56_000
MIB = 2**20
CAPACITY_SECONDS = 10  # A shorter sample of the capacity varies by a fifth.
BURSTS = [
    (120, 5 * MIB, DUPLEX, ["--max-buffered-bytes=64MiB"]),
    (60, 20_000_000, DUPLEX, []),
    (120, 7_000_000, "BUFFERED", []),
    (120, 7_000_000, "BUFFERED", ["--max-buffered-bytes=64MiB"]),
]


@contextlib.asynccontextmanager
async def running(flags: list[str], cwd: Path | None, *more_flags: str, request: str = DUPLEX):
    """Gives a picker, a load generator in front of its Envoy, that Envoy and the stand-in engine."""
    async with Rig(TOKENIZER) as rig:
        sink = await rig.enter_async_context(Sink())
        flags = [f"--endpoint={sink.address},events=1", f"--tokenizer={TOKENIZER}", *flags, *more_flags]
        picker = await serve(rig, *flags, quiet=True, cwd=cwd)
        await picker.ready()
        front = await rig.front(picker, request=request, edit=default_circuit_breakers)
        yield picker, rig.enter_context(Flood(front)), front, sink


def cold_chats():
    """Returns a function that makes chats of real text. Each has its own salt, so no cache of ours has any of it."""
    text = json.dumps("".join(Chats().history(20_000))).encode()
    text = text[: text.rindex(b" ", 0, CHAT_BYTES)] + b'"'
    numbers = itertools.count()

    def make() -> bytes:
        salt = b'"cache_salt":"%d"' % next(numbers)
        return b'{"model":"demo",%b,"messages":[{"role":"user","content":%b}]}' % (salt, text)

    return make


async def fallbacks(picker) -> str:
    lines = (await picker.send("/metrics")).body.decode().splitlines()
    counts = [(line.split('"')[1], float(line.split()[-1])) for line in lines if line.startswith("kvpick_fallbacks_t")]
    return ", ".join(f"{count:.0f} {reason}" for reason, count in counts if count) or "none"


def failures(results: list[tuple[int, float]]) -> str:
    counts = Counter(status for status, _ in results if status != 200)
    return ", ".join(f"{count} got {status}" for status, count in counts.items()) or "none"


async def twice_the_capacity(start, seconds: float) -> list[object]:
    make = cold_chats()
    async with start() as (picker, flood, _, _):
        await flood.closed_loop(CHAT, make, 8, 1)
        cpu = sum(map(cpu_seconds, processes(picker.process.pid)))
        served = len(await flood.closed_loop(CHAT, make, 8, CAPACITY_SECONDS))
        cpu = sum(map(cpu_seconds, processes(picker.process.pid))) - cpu
        assert await fallbacks(picker) == "none"
        idle = np.median([wait for _, wait in await flood.closed_loop(CHAT, make, 1, 0.5)])
        results = await flood.open_loop(CHAT, make, 2 * served / CAPACITY_SECONDS, seconds)
        median, p99 = np.percentile([wait - idle for _, wait in results], [50, 99])
        figures = [f"{served / CAPACITY_SECONDS:.0f}", f"{cpu / served * 1000:.1f}", len(results), failures(results)]
        return [*figures, f"{median:.2f}", f"{p99:.2f}", await fallbacks(picker), ", ".join(await picker.failing())]


async def batches(start) -> list[object]:
    async with start() as (picker, flood, _, _):
        results = await flood.burst("/v1/embeddings", embeddings(1000), 200)
        return [failures(results), f"{max(wait for _, wait in results):.2f}", await fallbacks(picker)]


async def burst(start, count: int, size: int, mode: str, flags: list[str]) -> list[object]:
    async with start(*flags, request=mode) as (picker, flood, _, _):
        await flood.burst(CHAT, image_chat(1000), 8)
        with peak_growth(picker.process.pid) as growth:
            results = await flood.burst(CHAT, image_chat(size), count)
        name = f"{count} of {size / MIB:.1f} MiB, {mode} {' '.join(flags)}"
        longest = max(wait for _, wait in results)
        return [name, f"{growth() / MIB:.0f}", failures(results), f"{longest:.1f}", await fallbacks(picker)]


async def vanishing(start) -> list[object]:
    async with start() as (picker, flood, front, sink):
        sink.answering.clear()
        sending = asyncio.create_task(flood.burst(CHAT, image_chat(1000), 20))
        await until(lambda: sink.requests == 20)
        await asyncio.sleep(2)  # With workers, the gateway has by now been told to leave these connections.
        os.kill(front.pid, signal.SIGSTOP)
        began = time.monotonic()
        while (left := await picker.metric("kvpick_requests_in_flight")) and time.monotonic() - began < 70:
            await asyncio.sleep(0.5)
        os.kill(front.pid, signal.SIGCONT)
        sending.cancel()
        return [f"{left:.0f}", f"{time.monotonic() - began:.0f}"]


async def main(options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        pickers = {"kvpick": partial(running, [f"--workers={options.workers}"] if options.workers else [], None)}
        if options.against:
            pickers[options.against] = partial(running, [], stack.enter_context(extracted(options.against)))

        async def table(title: str, columns: list[str], *measures) -> None:
            rows = [[name, *await measure(start)] for measure in measures for name, start in pickers.items()]
            show(f"{title}, on {machine()}", ["Picker", *columns], rows)

        if options.only in (None, "rate"):
            columns = ["Capacity a second", "ms of CPU each", "Sent", "Failed", "Median added wait", "p99"]
            measure = partial(twice_the_capacity, seconds=options.seconds)
            await table("Cold chats at twice the capacity", [*columns, "Fallbacks", "Failing checks"], measure)
        if options.only in (None, "batches"):
            await table("200 batches of 1,000 texts at once", ["Failed", "Longest wait", "Fallbacks"], batches)
        if options.only in (None, "bodies"):
            measures = [lambda start, each=each: burst(start, *each) for each in BURSTS]
            columns = ["Bodies", "Growth, MiB", "Failed", "Longest wait", "Fallbacks"]
            await table("Large bodies at once", columns, *measures)
        if options.only in (None, "vanish"):
            await table("Envoy is stopped with 20 requests in flight", ["Still in flight", "Seconds"], vanishing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REV", help="also measure this git revision's picker, in the same run")
    parser.add_argument("--workers", type=int, default=0, metavar="N", help="run today's picker with this many workers")
    parser.add_argument("--only", choices=["rate", "batches", "bodies", "vanish"], help="take only this measurement")
    parser.add_argument("--seconds", type=float, default=30, help="how long twice the capacity is sent")
    uvloop.run(main(parser.parse_args()))
