"""Starts and stops this replica's part in replication."""

import asyncio
import contextlib

from extproc.load.tracker import LoadTracker
from extproc.replication.channel import Channel
from extproc.replication.client import RedisClient, RedisError
from extproc.replication.snapshots import SnapshotSync
from extproc.scheduling.pool import Pool
from extproc.telemetry.tasks import keep_running

_DRAIN_SECONDS = 5.0


class Replicator:
    """Runs the loops of the channel and of snapshot sync, from its construction until `close`."""

    def __init__(
        self, client: RedisClient, channel: Channel, snapshots: SnapshotSync, pool: Pool, tracker: LoadTracker
    ) -> None:
        self._client = client
        self.channel = channel
        self.snapshots = snapshots
        self._pool = pool
        self._tracker = tracker
        loops = (channel.send, channel.listen, snapshots.run, snapshots.answer)
        self._tasks = [keep_running(loop, loop.__qualname__) for loop in loops]

    async def drain(self) -> None:
        """Before shutting down, store everything that we know, so that the next replica starts warm."""
        if not self.channel.up:
            return
        self._tracker.expire(everything=True)
        with contextlib.suppress(TimeoutError, RedisError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                await self.channel.flush()
                await self.snapshots.store_now(list(self._pool))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._client.close()
