"""The shared index on a real Redis: warm start, the delay until another replica sees a pick, and bytes per block."""

import asyncio
import gc
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.common import machine, show
from extproc.index.events import BlockStored
from extproc.sim import write_demo_model
from extproc.telemetry import logs
from tests.support import until
from tests.support.command import serve
from tests.support.redis import start_redis
from tests.support.rig import COMPLETIONS, Rig, completion, spec
from tests.support.scripted import ScriptedEngine

BLOCKS, ENDPOINTS, PROMPT_BLOCKS = 1_000_000, 32, 250


async def warm_start(rig: Rig, redis) -> list[list[object]]:
    engines = [await rig.enter_async_context(ScriptedEngine()) for _ in range(ENDPOINTS)]
    settings = {"endpoint": tuple(engine.spec() for engine in engines), "tokenizer": None, **redis.settings}
    first, rng = await rig.picker([], **settings), np.random.default_rng(0)
    for engine in engines:
        await engine.subscribed()
        await engine.publish()
    await first.settled(*engines)
    for endpoint in first.served.parts.pool:
        for _ in range(BLOCKS // ENDPOINTS // PROMPT_BLOCKS):
            hashes, tokens = rng.integers(2**63, size=PROMPT_BLOCKS), rng.integers(10**5, size=16 * PROMPT_BLOCKS)
            event = BlockStored(hashes.tolist(), None, tokens.astype(np.uint32), 16)
            first.served.parts.caches.apply(endpoint, [event])
            await asyncio.sleep(0)
    for engine in engines:
        await engine.publish()
    await first.settled(*engines)
    await first.app.drain()
    await first.app.__aexit__()
    stored = sum([await redis.client.memory_usage(key) for key in await redis.client.keys()])

    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        replica = await rig.picker([], **settings)
        seconds.append(time.perf_counter() - began)
        assert sum(each["blocks"] for each in (await replica.endpoints()).values()) == BLOCKS
        await replica.app.__aexit__()
    return [
        [f"Start until ready with {BLOCKS:,} blocks on {ENDPOINTS} endpoints", f"{statistics.median(seconds):.2f} s"],
        ["Redis memory for each block", f"{stored / BLOCKS:.1f} bytes"],
    ]


async def lag(rig: Rig, redis) -> list[list[object]]:
    """From the moment that one process reserves a request until another counts it as load, on their common clock."""
    (engine,) = await rig.engines(1)
    here = await rig.picker([engine], **redis.settings)
    there = await serve(rig, f"--endpoint={spec(engine)}", env=redis.env, quiet=True)
    gc.freeze()  # `kvpick serve` does this too. Without it, collections in this process would count as delay.
    await until(lambda: here.served.replicator.channel.listeners)
    channel, delays, front = here.served.replicator.channel, [], await rig.front(there)
    previous = channel.on_message
    channel.on_message = lambda news: (previous(news), delays.extend(time.time() - news.sent_at for _ in news.began))
    for number in range(300):
        await front.send(COMPLETIONS, completion([number % 200 + 10] * 8192, max_tokens=1))
    quantiles = statistics.quantiles(delays, n=100)
    result = f"{quantiles[49] * 1000:.1f} and {quantiles[98] * 1000:.1f} ms"
    return [["Delay until another replica has an 8k-token pick, median and p99", result]]


async def main() -> None:
    logs.configure("console", "error")
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(str(write_demo_model(Path(folder)))) as rig:
            redis = await start_redis(rig, folder)
            rows = await warm_start(rig, redis) + await lag(rig, redis)
    show(f"The shared index, on {machine()}", ["Measure", "Result"], rows)


if __name__ == "__main__":
    uvloop.run(main())
