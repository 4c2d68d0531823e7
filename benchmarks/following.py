"""What following a pool costs a replica in CPU, sockets included: scraping idle engines, and taking in KV events."""

import asyncio
import time

import uvloop

from benchmarks.common import cpu_seconds, machine, show
from benchmarks.publisher import Traffic
from tests.support import RECORDINGS
from tests.support.command import serve
from tests.support.rig import Rig
from tests.support.scripted import ScriptedEngine

SECONDS = 10
STEPS_A_SECOND = 40  # Of a busy engine. Two of them begin a prompt.


async def follow(rig: Rig, count: int):
    engines = [await rig.enter_async_context(ScriptedEngine()) for _ in range(count)]
    for engine in engines:
        engine.page = (RECORDINGS / "metrics.txt").read_text().replace('blocks="128"', 'blocks="20000"')
        engine.page = engine.page.replace('block_size="32"', 'block_size="16"')
    picker = await serve(rig, *(f"--endpoint={engine.spec()}" for engine in engines), quiet=True)
    for engine in engines:
        await engine.subscribed()
    return engines, picker


async def cores(picker, engines: list[ScriptedEngine], scripts: list[list[bytes]], seconds: float) -> float:
    """The share of a core that it takes while the engines play their scripts, evenly over so many seconds."""
    cpu, began = cpu_seconds(picker.process.pid), time.monotonic()
    for step, payloads in enumerate(zip(*scripts, strict=True), 1):
        for engine, payload in zip(engines, payloads, strict=True):
            await engine.send(payload)
        await asyncio.sleep(began + seconds * step / len(scripts[0]) - time.monotonic())
    await asyncio.sleep(began + seconds - time.monotonic())
    await picker.settled(*engines)
    assert await picker.metric("kvpick_event_gaps_total") + await picker.metric("kvpick_event_errors_total") == 0
    return (cpu_seconds(picker.process.pid) - cpu) / (time.monotonic() - began)


async def measure(name: str, count: int, steps: int, prefill_every: int) -> list[object]:
    async with Rig("") as rig:
        engines, picker = await follow(rig, count)
        traffic = [Traffic(seed) for seed in range(count)]
        await cores(picker, engines, [each.filled() if steps else [] for each in traffic], 2)
        before = sum(each.blocks for each in traffic)
        scripts = [
            [each.decode() if (step + offset) % prefill_every else each.prefill() for step in range(steps * SECONDS)]
            for offset, each in enumerate(traffic)
        ]
        began, share = time.monotonic(), await cores(picker, engines, scripts, SECONDS)
        rate = (sum(each.blocks for each in traffic) - before) / (time.monotonic() - began)
        return [name, count, f"{rate:,.0f}", f"{share:.3f}", f"{rate / share:,.0f}"]


async def main() -> None:
    rows = [await measure("Idle", 100, 0, 1), await measure("Only prefilling", 8, STEPS_A_SECOND, 1)]
    rows += [await measure("Busy", count, STEPS_A_SECOND, STEPS_A_SECOND // 2) for count in (8, 32, 64, 128)]
    header = ["Engines", "Count", "Blocks stored and removed a second", "Cores", "Blocks a second of CPU"]
    show(f"Following a pool, on {machine()}", header, rows)


if __name__ == "__main__":
    uvloop.run(main())
