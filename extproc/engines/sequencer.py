"""The order of one engine's event batches: gaps, replays and restarts, as a state machine with no socket in it.

Batches go in as they come, live or replayed, and `release` gives their events out once each and in order. Where the
engine restarted, or batches are lost for good, it puts a `Cleared` or a `Lost` among them.
"""

from extproc.index.events import AllBlocksCleared, Batch, Event, EventsLost
from extproc.index.runs import weight
from extproc.index.snapshot import Position


class Sequencer:
    def __init__(self) -> None:
        self.sequence: int | None = None  # The last batch released.
        self.stamp: float | None = None  # Its time, by the engine's clock.
        self.started: float | None = None  # When this run of the engine began, if it has told us.
        self.restarts = 0
        self._last_live = -1
        self._waiting: dict[int, Batch] = {}
        self._notices: list[Event] = []
        self._next = 0
        self._given = 0  # The events of the next batch that are already released.
        self._since = 0

    @property
    def position(self) -> Position:
        return Position(self.started, self.sequence, self.stamp, self._since)

    @property
    def unsettled(self) -> bool:
        """Whether the index does not match `position`: it has part of a batch, or has yet to hear of a notice."""
        return bool(self._notices or self._given)

    @property
    def begun(self) -> bool:
        return self.sequence is not None or bool(self._waiting)

    @property
    def ready(self) -> bool:
        return bool(self._notices) or self._next in self._waiting

    @property
    def gap(self) -> range | None:
        """The sequence numbers that are missing before the batches that wait."""
        if not self._waiting or self._next in self._waiting:
            return None
        return range(self._next, min(self._waiting))

    def live(self, sequence: int, batch: Batch) -> None:
        # A replay may have run ahead of the live stream, so an old number alone does not show a restart.
        known = self._waiting[sequence].stamp if sequence in self._waiting else self.stamp
        seen = sequence < self._next or sequence in self._waiting
        if sequence < self._last_live or (seen and _later(batch.stamp, known)):
            self.restart()
        self._last_live = sequence
        self._add(sequence, batch)

    def replayed(self, start: int, batches: list[tuple[int, Batch]]) -> bool:
        """Take the whole answer to a replay from `start`. Returns False if it showed a restart: then ask again.

        Replays begin at the last batch that we have, because getting that same batch back proves it is the same run.
        """
        if start == self.sequence and (not batches or (batches[0][0] == start and batches[0][1].stamp != self.stamp)):
            self.restart(keep_waiting=True)
            return False
        for sequence, batch in batches:
            self._add(sequence, batch)
        return True

    def running_since(self, started: float) -> None:
        if self.started not in (None, started):
            self.restart()
        self.started = started

    def restart(self, keep_waiting: bool = False) -> None:
        self.restarts += 1
        self.sequence = self.stamp = self.started = None
        self._notices, self._next, self._given, self._since = [AllBlocksCleared()], 0, 0, 0
        if not keep_waiting:
            self._waiting.clear()
        self._last_live = max(self._waiting, default=-1)

    def skip_gap(self) -> None:
        if gap := self.gap:
            if self.sequence is not None:
                self._notices.append(EventsLost())
            self._next = self._since = gap.stop

    def resume(self, at: Position, replayed: list[tuple[int, Batch]]) -> None:
        """Go on from a snapshot."""
        self.sequence, self.stamp, self._since, self._next = at.sequence, at.stamp, at.since, at.reach + 1
        waiting, self._waiting, self._given = self._waiting, {}, 0
        for sequence, batch in (*replayed, *waiting.items()):
            self._add(sequence, batch)

    def release(self, limit: int) -> tuple[list[Event], int]:
        """The next events, of a weight of about `limit`, and the number of batches that they complete."""
        events, self._notices, first = self._notices, [], self._next
        while limit > 0 and (batch := self._waiting.get(self._next)):
            while limit > 0 and self._given < len(batch.events):
                events.append(event := batch.events[self._given])
                self._given, limit = self._given + 1, limit - weight(event)
            if self._given < len(batch.events):
                break
            del self._waiting[self._next]
            self.sequence, self.stamp, self._given = self._next, batch.stamp, 0
            self._next += 1
            if self._since and any(isinstance(event, AllBlocksCleared) for event in batch.events):
                self._since = 0
        return events, self._next - first

    def _add(self, sequence: int, batch: Batch) -> None:
        if sequence >= self._next:
            self._waiting[sequence] = batch


def _later(stamp: float | None, other: float | None) -> bool:
    return stamp is not None and other is not None and stamp > other
