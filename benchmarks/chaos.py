"""One simulated engine of eight falls sick in each way in turn, and heals, under steady traffic through a real Envoy.

That Envoy sends response bodies to the picker and does not retry, so every request that reaches the sick engine shows.
"""

import argparse
import asyncio
import contextlib
import random
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.common import machine, show
from extproc.sim import Engine, write_demo_model
from tests.support import until
from tests.support.command import serve
from tests.support.gateways import by_header
from tests.support.rig import CHAT, Rig, chat, spec, text

ENGINES = 8
RATE = 20
CONVERSATIONS = 32
TURNS = 5
PATIENCE_SECONDS = 5
EJECTED_SECONDS = 30
MAX_SECONDS_TO_EJECT = 20
MAX_SHARE_AFTERWARDS = 0.02
MAX_SECONDS_TO_RETURN = 30
FAULTS = ("hangs", "hangs on every route", "resets", "errs in mid-stream", "is killed")


class Traffic:
    """Streamed chats that arrive at random. Each has several turns, so most requests follow a cached prefix."""

    def __init__(self, front) -> None:
        self._front = front
        self._rng = random.Random(0)
        self._conversations = [[] for _ in range(CONVERSATIONS)]
        self.sent = 0
        self.failed = 0
        self.answered_at: dict[str, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(self._rng.expovariate(RATE))
                turns = self._rng.choice(self._conversations)
                if len(turns) >= 2 * TURNS:
                    turns.clear()
                turns += [text(400), "Yes."]
                group.create_task(self._send(chat(*turns[:-1], stream=True, max_tokens=20)))

    async def _send(self, body: dict) -> None:
        self.sent += 1
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            reply = await self._front.send(CHAT, body, timeout=aiohttp.ClientTimeout(PATIENCE_SECONDS))
            if reply.status == 200 and b'"error"' not in reply.body:
                self.answered_at[reply.engine] = time.monotonic()
                return
        self.failed += 1


async def set_fault(engine: Engine, fault: str, sick: bool) -> None:
    if fault == "is killed":
        await (engine.stop() if sick else engine.start())
    engine.hung_paths = {"hangs": (CHAT,), "hangs on every route": ("/",)}.get(fault, ()) if sick else ()
    engine.stream_fault = {"resets": "reset", "errs in mid-stream": "error"}.get(fault) if sick else None


async def episode(picker, traffic: Traffic, engine: Engine, fault: str) -> list:
    async def is_ejected() -> bool:
        await asyncio.sleep(0.1)
        return (await picker.endpoints())[engine.address]["ejected"]

    failed_before = traffic.failed
    began = time.monotonic()
    await set_fault(engine, fault, sick=True)
    await until(is_ejected, 120)
    to_eject = time.monotonic() - began

    # A killed engine cannot count its requests, but each of them fails.
    def received() -> int:
        return traffic.failed if fault == "is killed" else len(engine.requests)

    engine.requests.clear()
    sent, got = traffic.sent, received()
    await asyncio.sleep(EJECTED_SECONDS)
    share = (received() - got) / (traffic.sent - sent)

    healed = time.monotonic()
    await set_fault(engine, fault, sick=False)
    await until(lambda: traffic.answered_at.get(engine.address, 0) > healed, 120)
    to_return = time.monotonic() - healed
    await asyncio.sleep(PATIENCE_SECONDS)
    assert not await is_ejected()
    return [fault, to_eject, share, to_return, traffic.failed - failed_before]


async def main(workers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with Rig(str(write_demo_model(Path(folder))), workers) as rig:
            engines = await rig.engines(ENGINES, seconds_per_output_token=0.02)
            flags = [f"--endpoint={spec(engine)}" for engine in engines]
            picker = await serve(rig, *flags, f"--tokenizer={rig.model}", quiet=True)
            await picker.listening(*engines)
            traffic = Traffic(await rig.front(picker, edit=by_header))
            rig.callback(asyncio.create_task(traffic.run()).cancel)
            await until(lambda: traffic.sent > 10 * RATE)
            results = [await episode(picker, traffic, *each) for each in zip(engines, FAULTS, strict=False)]
            ejections = await picker.metric("kvpick_ejections_total")
    rows = [[fault, f"{out:.1f}", f"{share:.1%}", f"{back:.1f}", lost] for fault, out, share, back, lost in results]
    columns = ["The engine", "Seconds until ejected", "Its share afterwards", "Seconds until back", "Failed requests"]
    show(f"Simulated engines at {RATE} requests a second, on {machine()}", columns, rows)
    print(f"\nEjections in all: {ejections:.0f}")
    for fault, out, share, back, _ in results:
        assert out < MAX_SECONDS_TO_EJECT, fault
        assert share < MAX_SHARE_AFTERWARDS, fault
        assert back < MAX_SECONDS_TO_RETURN, fault


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    uvloop.run(main(parser.parse_args().workers))
