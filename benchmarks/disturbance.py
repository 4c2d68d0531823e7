"""How much cold 128k prompts and a stream of events delay short requests on the same replica."""

import asyncio
import itertools
import statistics
import time

import uvloop

from benchmarks.common import machine, show
from benchmarks.publisher import Traffic
from benchmarks.testbed import TOKENIZER, Chats, Testbed, Way
from tests.support.scripted import ScriptedEngine

ROUNDS, SECONDS = 6, 4
COLD_A_SECOND, PREFILLS_A_SECOND = 2, 40


async def paced(items: list, action) -> None:
    began = time.monotonic()
    for number, item in enumerate(items, 1):
        await action(item)
        await asyncio.sleep(began + SECONDS * number / len(items) - time.monotonic())


async def short_requests(way: Way, body: bytes, samples: list[float]) -> None:
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        samples.append((await way.timed(body))[0])
        await asyncio.sleep(0.005)


async def main() -> None:
    chats, traffic = Chats(), Traffic(0)
    async with Testbed(TOKENIZER) as bed:
        noisy = await bed.enter_async_context(ScriptedEngine())
        picker = await bed.kvpick(f"--endpoint={noisy.spec()},role=prefill", "--prefill-min-tokens=1000000")
        await noisy.subscribed()
        for payload in traffic.filled():
            await noisy.send(payload)
        ways = {"kvpick": await bed.behind_envoy(picker), "echo": await bed.behind_envoy(await bed.echo())}
        short, samples = chats.turn([]), {key: [] for key in itertools.product(ways, (False, True))}
        for _, ((name, disturbed), into) in itertools.product(range(ROUNDS), samples.items()):
            load = []
            if disturbed:
                load.append(
                    paced([chats.turn(chats.history(2**17)) for _ in range(SECONDS * COLD_A_SECOND)], ways[name].send)
                )
                if name == "kvpick":
                    load.append(paced([traffic.prefill() for _ in range(SECONDS * PREFILLS_A_SECOND)], noisy.send))
            await asyncio.gather(short_requests(ways[name], short, into), *load)
        assert await picker.metric("kvpick_fallbacks_total") == 0
    rows = []
    for name in ways:
        quiet, busy = (statistics.quantiles(samples[name, disturbed], n=100) for disturbed in (False, True))
        rows.append(
            [name, *(f"{each[at]:.1f}" for each in (quiet, busy) for at in (49, 98)), f"{busy[98] / quiet[98]:.1f}x"]
        )
    header = ["Server", "Quiet, median", "p99", "Disturbed, median", "p99", "Ratio of p99"]
    show(f"A short request through Envoy, in ms, on {machine()}", header, rows)


if __name__ == "__main__":
    uvloop.run(main())
