"""What following a pool costs a replica in CPU, sockets included: scraping idle engines, and taking in KV events."""

import argparse
import asyncio
import contextlib
import time
from pathlib import Path

import uvloop

from benchmarks.common import apart, cpu_seconds, machine, show
from benchmarks.publisher import Traffic
from benchmarks.released import extracted
from extproc.engines.open_files import raise_open_files_limit
from tests.support import RECORDINGS
from tests.support.command import serve, worker_pids
from tests.support.rig import Rig
from tests.support.scripted import ScriptedEngine

STEPS_A_SECOND = 40  # Of a busy engine. Two of them begin a prompt.
FILLING_STEPS = 20  # Caches are filled this many steps at a time, since a flood would be dropped.
PAGE = (RECORDINGS / "metrics.txt").read_text().replace('blocks="128"', 'blocks="20000"')
PAGE = PAGE.replace('block_size="32"', 'block_size="16"')


async def play(picker, engines: list[ScriptedEngine], scripts: list[list[bytes]], seconds: float) -> list[float]:
    """The CPU time of the router and of each worker, while the engines play their scripts evenly over the seconds."""
    pids = [picker.process.pid, *worker_pids(picker)]
    before, began = list(map(cpu_seconds, pids)), time.monotonic()
    for step, payloads in enumerate(zip(*scripts, strict=True), 1):
        for engine, payload in zip(engines, payloads, strict=True):
            await engine.send(payload)
        await asyncio.sleep(began + seconds * step / len(scripts[0]) - time.monotonic())
    await asyncio.sleep(began + seconds - time.monotonic())
    if any(scripts):
        await asyncio.sleep(1)  # Asking for /state costs CPU, so the last events get time to be applied first.
        await picker.settled(*engines)
    spent = [cpu_seconds(pid) - start for pid, start in zip(pids, before, strict=True)]
    assert await picker.metric("kvpick_event_gaps_total") + await picker.metric("kvpick_event_errors_total") == 0
    return spent


async def measure(filling: list[list[bytes]], scripts: list[list[bytes]], seconds: int, workers: int, cwd: Path | None):
    async with Rig("", workers) as rig:
        engines = [await rig.enter_async_context(ScriptedEngine()) for _ in scripts]
        for engine in engines:
            engine.page = PAGE
        picker = await serve(rig, *(f"--endpoint={engine.spec()}" for engine in engines), quiet=True, cwd=cwd)
        for engine in engines:
            await engine.subscribed()
        for start in range(0, len(filling[0]), FILLING_STEPS):
            await play(picker, engines, [script[start : start + FILLING_STEPS] for script in filling], 0)
        with apart([picker.process.pid, *worker_pids(picker)]):
            return await play(picker, engines, scripts, seconds)


async def rows(name: str, count: int, steps: int, prefill_every: int, groups: int, options, released: Path | None):
    traffic = [Traffic(seed, groups) for seed in range(count)]
    filling = [each.filled() if steps else [] for each in traffic]
    before = sum(each.blocks for each in traffic)
    numbers = range(steps * options.seconds)
    scripts = [
        [each.decode() if (step + offset) % prefill_every else each.prefill() for step in numbers]
        for offset, each in enumerate(traffic)
    ]
    blocks = sum(each.blocks for each in traffic) - before
    old = released and sum(await measure(filling, scripts, options.seconds, 0, released))
    for workers in options.workers:
        spent = await measure(filling, scripts, options.seconds, workers, None)
        row = [name, count, groups, workers, f"{blocks / options.seconds:,.0f}", f"{sum(spent) / options.seconds:.3f}"]
        row += [f"{spent[0] / options.seconds:.3f}", f"{blocks / sum(spent):,.0f}"]
        yield row + ([f"{old / options.seconds:.3f}", f"{old / sum(spent):.2f}x"] if old else [])


async def main(options) -> None:
    cases = [("Busy", count, STEPS_A_SECOND, STEPS_A_SECOND // 2) for count in options.engines or (8, 32, 64, 128)]
    if not options.engines:
        cases = [("Idle", 100, 0, 1), ("Only prefilling", 8, STEPS_A_SECOND, 1), *cases]
    header = ["Engines", "Count", "Cache groups", "Workers", "Blocks stored and removed a second", "Cores"]
    header += ["The router's cores", "Blocks a second of CPU"]
    if options.against:
        header += [f"Cores of {options.against}", "Gain"]
    with extracted(options.against) if options.against else contextlib.nullcontext() as released:
        cases = [(*case, groups) for case in cases for groups in options.groups]
        table = [row for case in cases async for row in rows(*case, options, released)]
    show(f"Following a pool, on {machine()}", header, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REV", help="also measure this git revision's picker, in the same run")
    parser.add_argument("--workers", metavar="N", type=int, nargs="+", default=[0], help="give a row for each number")
    parser.add_argument("--engines", metavar="N", type=int, nargs="+", help="measure only busy pools of these sizes")
    parser.add_argument("--groups", metavar="N", type=int, nargs="+", default=[1], help="the cache groups of the model")
    parser.add_argument("--seconds", type=int, default=10, help="how long each measurement takes")
    raise_open_files_limit()
    uvloop.run(main(parser.parse_args()))
