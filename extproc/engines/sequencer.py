"""Puts one engine's event batches in order, and notices gaps and restarts. It is a state machine with no socket.

An engine numbers its batches from zero each time it starts. One such life of the engine is an *epoch*. Batches reach us
live and by replay, so they may come twice or out of order. `release` gives their events out once each, in order. It
inserts `AllBlocksCleared` where a new epoch begins, and `EventsLost` where a gap could not be filled.
"""

from extproc.index.events import AllBlocksCleared, Batch, Event, EventsLost, weight
from extproc.index.snapshot import Position


class Sequencer:
    """Holds the batches that cannot be applied yet, and knows how far the index has got in the current epoch."""

    def __init__(self) -> None:
        self.sequence: int | None = None  # The number of the last batch that was released whole.
        self.stamp: float | None = None  # That batch's timestamp, by the engine's clock.
        self.started: float | None = None  # The engine's process start time, if its metrics have given it.
        self.restarts = 0
        self._next = 0  # The number of the next batch to release.
        self._released_events = 0  # How many events of that batch have been released already.
        self._gapless_since = 0  # No batch is missing from this number on.
        self._last_live = -1
        self._waiting: dict[int, Batch] = {}
        self._inserted: list[Event] = []  # The events of our own that go before the next batch.

    @property
    def position(self) -> Position:
        return Position(self.started, self.sequence, self.stamp, self._gapless_since)

    @property
    def between_positions(self) -> bool:
        """Whether the index differs from `position`: it has part of a batch, or an inserted event is still to come."""
        return bool(self._inserted or self._released_events)

    @property
    def has_batches(self) -> bool:
        return self.sequence is not None or bool(self._waiting)

    @property
    def ready(self) -> bool:
        """Whether `release` has anything to give."""
        return bool(self._inserted) or self._next in self._waiting

    @property
    def gap(self) -> range | None:
        """The numbers of the batches that are missing before those that wait, or up to the last that was dropped."""
        if self._next in self._waiting:
            return None
        return range(self._next, min(self._waiting, default=self._last_live + 1)) or None

    @property
    def gap_may_come_live(self) -> bool:
        """Whether a replay has run ahead of the live stream, which has not yet passed the gap."""
        return bool(self.gap) and self._last_live < self._next

    def add_live(self, sequence: int, batch: Batch) -> None:
        # A replay may have run ahead of the live stream, so a number that we have seen is not proof of a restart. It
        # is if the live stream itself went backwards, or if the batch is newer than the one that had its number.
        seen = sequence < self._next or sequence in self._waiting
        known_stamp = self._waiting[sequence].stamp if sequence in self._waiting else self.stamp
        if sequence < self._last_live or (seen and _later(batch.stamp, known_stamp)):
            self.restart()
        self._last_live = sequence
        self._add(sequence, batch)

    def expects(self, sequence: int) -> bool:
        """Whether this live batch is simply the next, with nothing waiting, repeated or missing."""
        return self._last_live < sequence == self._next and not self._waiting

    def add_joined(self, last: int, batch: Batch) -> None:
        """Take the live batches from the expected one up to `last`, decoded as one. They must be released at once."""
        self._next = last
        self._last_live = last
        self._waiting[last] = batch

    def add_dropped(self, sequence: int) -> None:
        """Take the number of a live batch for which there was no room. It makes a gap even if no other follows it."""
        if sequence < self._last_live:
            self.restart()
        self._last_live = sequence

    def add_replayed(self, start: int, batches: list[tuple[int, Batch]]) -> bool:
        """Take the answer to a replay from `start`. Returns False if it showed a restart, which needs a new replay.

        A replay starts at the last batch that we have, because getting that same batch back proves the epoch is ours.
        """
        if start == self.sequence and (not batches or (batches[0][0] == start and batches[0][1].stamp != self.stamp)):
            self.restart(keep_waiting=True)
            return False
        for sequence, batch in batches:
            self._add(sequence, batch)
        return True

    def set_start_time(self, started: float) -> None:
        if self.started not in (None, started):
            self.restart()
        self.started = started

    def restart(self, keep_waiting: bool = False) -> None:
        """Begin a new epoch. `keep_waiting` is for when the waiting batches are already those of the new one."""
        self.restarts += 1
        self.sequence = None
        self.stamp = None
        self.started = None
        self._inserted = [AllBlocksCleared()]
        self._next = 0
        self._released_events = 0
        self._gapless_since = 0
        if not keep_waiting:
            self._waiting.clear()
        self._last_live = max(self._waiting, default=-1)

    def skip_gap(self) -> None:
        """Give up on the missing batches."""
        if gap := self.gap:
            if self.sequence is not None:
                self._inserted.append(EventsLost())
            self._next = gap.stop
            self._gapless_since = gap.stop

    def resume(self, position: Position, replayed: list[tuple[int, Batch]]) -> None:
        """Go on from a snapshot that the index has just taken over."""
        self.sequence = position.sequence
        self.stamp = position.stamp
        self._gapless_since = position.since
        self._next = position.reach + 1
        self._released_events = 0
        waiting = self._waiting
        self._waiting = {}
        for sequence, batch in (*replayed, *waiting.items()):
            self._add(sequence, batch)

    def release(self, limit: int) -> tuple[list[Event], int]:
        """The next events, up to a total `weight` of about `limit`, and the number of batches that they complete."""
        events = self._inserted
        self._inserted = []
        first = self._next
        while limit > 0 and (batch := self._waiting.get(self._next)):
            while limit > 0 and self._released_events < len(batch.events):
                event = batch.events[self._released_events]
                events.append(event)
                self._released_events += 1
                limit -= weight(event)
            if self._released_events < len(batch.events):
                break
            del self._waiting[self._next]
            self.sequence = self._next
            self.stamp = batch.stamp
            self._released_events = 0
            self._next += 1
            # Once the engine has emptied its cache, batches that we missed before that no longer matter.
            if self._gapless_since and any(isinstance(event, AllBlocksCleared) for event in batch.events):
                self._gapless_since = 0
        return events, self._next - first

    def _add(self, sequence: int, batch: Batch) -> None:
        if sequence >= self._next:
            self._waiting[sequence] = batch


def _later(stamp: float | None, other: float | None) -> bool:
    return stamp is not None and other is not None and stamp > other
