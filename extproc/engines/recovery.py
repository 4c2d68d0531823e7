"""Recovers the KV events that we missed: at start-up, after a reconnect, and when the live stream has a gap.

For a gap there are three sources, tried in this order. At start-up the snapshot comes first, and a replay follows it.

1. The engine's replay buffer, which holds its most recent batches.
2. A snapshot in Redis, which is the index that another replica, or our predecessor, had built.
3. None. The gap is skipped, and the blocks from before it become stale: they still attract requests, but they no
   longer count as known to be cached.

A snapshot is dangerous if it is from an earlier epoch of the engine, because a restart empties the cache and numbers
the batches from zero again. So a snapshot is used only with evidence that it is of this epoch. Any of these will do:

- The engine's start time is known both to us and to the snapshot, and is the same.
- The replay buffer still holds the snapshot's last batch, with the same timestamp. The replay then also gives every
  batch since, so nothing is missing.
- A running replica has just confirmed that the snapshot matches its own index.

Evidence against the snapshot always wins: a different start time, a different batch under its last number, or an
engine that has not reached that number.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sized
from typing import Literal, Protocol

from extproc.engines.sequencer import Sequencer
from extproc.index.events import Batch
from extproc.index.snapshot import Snapshot
from extproc.load.pace import event_seconds
from extproc.types import Endpoint

# A peer may itself be a few batches behind when we first ask for its snapshot, so we ask more than once.
_SNAPSHOT_ATTEMPTS = 3
_SNAPSHOT_BACKOFF_SECONDS = 0.1
_HANDOVER_SECONDS = 0.05  # Live messages that have gathered get this long to reach us.

# This asks the engine for its batches from a number on. It gives them, and whether the engine finished its answer.
Replay = Callable[[int], Awaitable[tuple[list[tuple[int, Batch]], bool]]]


class SnapshotSource(Protocol):
    """What recovery needs from `replication`."""

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        """The stored snapshot, however old it is."""

    async def load_fresh(self, endpoint: Endpoint) -> Snapshot | None:
        """The stored snapshot, if a running replica confirms that it is up to date."""

    def restore(self, endpoint: Endpoint, snapshot: Snapshot) -> None:
        """Replace the endpoint's index with the snapshot."""

    def merge_history(self, endpoint: Endpoint, snapshot: Snapshot, blocks_too: bool) -> None:
        """Add the snapshot's routing history to ours. With `blocks_too`, its blocks become history as well."""


class Recovery:
    """Feeds one endpoint's sequencer from replays and snapshots.

    `apply` applies what the sequencer can release. `read_live` feeds it from the live stream, and says if any had come.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        sequencer: Sequencer,
        replay: Replay,
        apply: Callable[[], Awaitable[None]],
        read_live: Callable[[], Awaitable[bool]],
        snapshots: SnapshotSource,
        pool: Sized,
    ) -> None:
        self._endpoint = endpoint
        self._sequencer = sequencer
        self._replay = replay
        self._apply = apply
        self._read_live = read_live
        self._snapshots = snapshots
        self._pool = pool

    async def fill_gap(self) -> Literal["replayed", "snapshot", "lost"]:
        await self.catch_up()
        if self._sequencer.gap_may_come_live:
            await asyncio.sleep(event_seconds(len(self._pool)) + _HANDOVER_SECONDS)
            while self._sequencer.gap_may_come_live and await self._read_live():
                await self._apply()
        if not self._sequencer.gap:
            return "replayed"
        for attempt in range(_SNAPSHOT_ATTEMPTS):
            await asyncio.sleep(attempt * max(_SNAPSHOT_BACKOFF_SECONDS, event_seconds(len(self._pool)) / 2))
            snapshot = await self._snapshots.load_fresh(self._endpoint)
            await self._adopt(snapshot, confirmed=True)
            if not self._sequencer.gap:
                return "snapshot"
            if snapshot is None:
                break
        self._sequencer.skip_gap()
        await self._apply()
        return "lost"

    async def catch_up(self) -> None:
        """Replay from our last batch on. It takes several rounds if the engine restarted or its answer was cut off."""
        sequencer = self._sequencer
        while True:
            start = sequencer.sequence or 0
            restarts = sequencer.restarts
            batches, finished = await self._replay(start)
            if not batches and not finished:
                return
            same_epoch = restarts == sequencer.restarts and sequencer.add_replayed(start, batches)
            await self._apply()
            made_progress = (sequencer.sequence or 0) > start
            if same_epoch and (finished or not made_progress):
                return

    async def load_snapshot(self) -> None:
        """Take over the stored snapshot. If that may leave us behind, ask a running replica to update it first."""
        if not await self._adopt(await self._snapshots.load(self._endpoint), confirmed=False):
            await self._adopt(await self._snapshots.load_fresh(self._endpoint), confirmed=True)

    async def _adopt(self, snapshot: Snapshot | None, confirmed: bool) -> bool:
        """Take over the snapshot if it is of this epoch and no worse than ours. Returns whether we are up to date."""
        if snapshot is None:
            return False
        sequencer = self._sequencer
        theirs = snapshot.position
        restarts = sequencer.restarts
        batches, finished = await self._replay(theirs.sequence) if theirs.sequence is not None else ([], False)
        await self._apply()
        ours = sequencer.position

        # In a position, `reach` is the last batch applied, and `since` is the first batch after the latest gap.
        in_replay_buffer = bool(batches) and batches[0][0] == theirs.sequence
        replay_continues_it = in_replay_buffer and batches[0][1].stamp == theirs.stamp
        start_times_known = ours.started is not None and theirs.started is not None
        other_epoch = (
            (start_times_known and ours.started != theirs.started)
            or (in_replay_buffer and not replay_continues_it)
            or (finished and not batches)
            or restarts != sequencer.restarts
        )
        if other_epoch:
            return False

        same_epoch = start_times_known or replay_continues_it or confirmed
        # A snapshot that is behind us would lose the batches in between, unless the replay brings them back.
        loses_nothing = replay_continues_it or theirs.reach >= ours.reach
        if not same_epoch or not loses_nothing or theirs.sequence is None:
            if ours.sequence is None or (start_times_known and theirs.since < ours.since):
                # The snapshot knows of a time that we missed. As history, that is a better guess than nothing.
                self._snapshots.merge_history(self._endpoint, snapshot, blocks_too=start_times_known)
            return confirmed and theirs.sequence is None

        has_later_gap = theirs.since > ours.since
        if has_later_gap and not sequencer.gap and theirs.reach <= ours.reach:
            return False
        self._snapshots.restore(self._endpoint, snapshot)
        sequencer.resume(theirs, batches)
        await self._apply()
        return replay_continues_it or confirmed
