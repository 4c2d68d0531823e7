"""This replica's part in the shared index: the pieces, started and stopped together."""

import asyncio
import contextlib

from extproc.fleet import Fleet
from extproc.replication.channel import Channel
from extproc.replication.client import RedisClient, RedisError
from extproc.replication.snapshots import Followers, Snapshots
from extproc.replication.store import Store
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running

_PARTING_SECONDS = 5.0


class Sharing:
    def __init__(
        self, settings: Settings, pool: str, fleet: Fleet, followers: Followers, metrics: Metrics, checks: Checks
    ) -> None:
        self._fleet, self._link = fleet, RedisClient(settings, pool)
        self.channel = Channel(self._link, fleet, metrics, checks)
        self.snapshots = Snapshots(Store(self._link, metrics), self.channel, fleet, followers, checks)
        loops = (self.channel.send, self.channel.listen, self.snapshots.run, self.snapshots.answer)
        self._tasks = [keep_running(loop, loop.__qualname__) for loop in loops]

    async def part(self) -> None:
        """Leave the others, and our successors, with all that we know."""
        if self.channel.up:
            self._fleet.ledger.expire(everything=True)
            with contextlib.suppress(TimeoutError, RedisError):
                async with asyncio.timeout(_PARTING_SECONDS):
                    await self.channel.flush()
                    await self.snapshots.store_now(list(self._fleet.pool))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._link.close()
