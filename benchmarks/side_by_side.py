"""Runs a replica of an earlier revision beside one of the working tree on one Redis, as a rolling upgrade does."""

import argparse
import asyncio
import itertools
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from benchmarks.released import RELEASE, extracted
from extproc.sim import Engine, write_demo_model
from tests.support import ROOT, until
from tests.support.command import serve
from tests.support.redis import Server, start_redis
from tests.support.rig import CHAT, Replica, Rig, chat, spec, text

SESSION = "x-session"


class Upgrade:
    """Replicas by the name of their revision. A check that fails is reported, and the others still run."""

    def __init__(self, rig: Rig, redis: Server, folders: dict[str, Path]) -> None:
        self._rig = rig
        self._redis = redis
        self._folders = folders
        self.failures = 0

    async def run(self) -> None:
        engines = await self._rig.engines(2, seconds_per_output_token=0.1)
        replicas = {name: await self._start(name, engines) for name in self._folders}
        for writer, reader in itertools.permutations(replicas):
            await self._live(writer, reader, replicas[writer], replicas[reader])
        for name, replica in replicas.items():
            await self._stop(name, replica)
        for writer, reader in itertools.permutations(replicas):
            await self._warm(writer, reader)

    async def _live(self, writer: str, reader: str, sender: Replica, hearer: Replica) -> None:
        body = chat(text(200), max_tokens=5000, stream=True)
        session = text(8)

        async def counted() -> bool:
            return (await hearer.state())["replicas"] == 2

        async def busy() -> list[str]:
            return [address for address, row in (await hearer.endpoints()).items() if row["in_flight"]]

        async def loaded() -> bool:
            return await busy() == [home]

        async def released() -> bool:
            return not await busy() and await counted()

        await self._check(f"{reader} counts {writer} as a replica", counted)
        front = await self._rig.front(sender)
        async with front.open(CHAT, body, headers={SESSION: session}) as response:
            home = response.headers["x-sim-engine"]
            await self._check(f"{reader} sees a request in flight at {writer}", loaded)
            await self._check(f"{reader} keeps a session of {writer} at home", lambda: _at_home(hearer, session, home))
            response.close()
        await self._check(f"{reader} sees that request end", released)

    async def _warm(self, writer: str, reader: str) -> None:
        # With no replay and no running peer, only the snapshot can tell the new replica of these blocks.
        engines = await self._rig.engines(2, replay_port=None)
        body = chat(text(400), max_tokens=1)
        session = text(8)
        first = await self._start(writer, engines)
        front = await self._rig.front(first)
        home = (await front.send(CHAT, body, headers={SESSION: session})).engine
        cached = (await front.send(CHAT, body, headers={SESSION: session})).cached
        await first.settled(*[engine for engine in engines if engine.address == home])
        await self._stop(writer, first)
        second = await self._start(reader, engines)

        async def warm() -> bool:
            return (await second.holds(CHAT, body))[home] == cached > 0

        await self._check(f"{reader} starts warm from a snapshot of {writer}", warm)
        await self._check(f"{reader} finds a session in that snapshot", lambda: _at_home(second, session, home))
        await self._stop(reader, second)

    async def _start(self, name: str, engines: list[Engine]) -> Replica:
        flags = [f"--endpoint={spec(engine)}" for engine in engines]
        flags += [f"--tokenizer={self._rig.model}", f"--session-header={SESSION}"]
        replica = await serve(self._rig, *flags, env=self._redis.env, quiet=True, cwd=self._folders[name])
        await replica.ready()
        await replica.listening(*engines)
        return replica

    async def _stop(self, name: str, replica: Replica) -> None:
        if errors := await replica.metric("kvpick_sharing_errors_total"):
            self._report(f"{name} can read all that it finds in Redis ({errors:.0f} values refused)", False)
        replica.process.terminate()
        if status := await replica.process.wait():
            self._report(f"{name} shuts down cleanly (status {status})", False)

    async def _check(self, claim: str, condition: Callable[[], Awaitable[bool]]) -> None:
        try:
            await until(condition, 10)
        except AssertionError:
            self._report(claim, False)
        else:
            self._report(claim, True)

    def _report(self, claim: str, holds: bool) -> None:
        self.failures += not holds
        print(f"{'ok' if holds else 'FAIL':4}  {claim}", flush=True)


async def _at_home(replica: Replica, session: str, home: str) -> bool:
    reply = await replica.explain(CHAT, chat("Why?"), headers={SESSION: session})
    return [row["address"] for row in reply["endpoints"] if not row["ruled_out"]] == [home]


async def main(revision: str, folder: Path) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        async with Rig(str(write_demo_model(Path(scratch)))) as rig:
            upgrade = Upgrade(rig, await start_redis(rig, scratch), {revision: folder, "the working tree": ROOT})
            await upgrade.run()
    return not upgrade.failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default=RELEASE, metavar="REV", help=f"default: {RELEASE}")
    revision = parser.parse_args().revision
    with extracted(revision) as folder:
        sys.exit(0 if asyncio.run(main(revision, folder)) else 1)
