"""Which of two accounts of an endpoint's cache is the better: ours, or the stored one. No I/O."""

from enum import Enum, auto

from extproc.index.snapshot import Position


class Stored(Enum):
    USELESS = auto()  # Absent, unreadable, or of an earlier run of the engine.
    PATCHIER = auto()  # We have followed the engine without a gap for longer.
    BEHIND = auto()
    LEVEL = auto()
    AHEAD = auto()
    FULLER = auto()  # It has batches that we missed.
    LATER_RUN = auto()  # We have yet to notice a restart.


def compare(ours: Position, stored: Position | None) -> Stored:
    if stored is None:
        return Stored.USELESS
    if run := _run_order(ours, stored):
        return Stored.LATER_RUN if run > 0 else Stored.USELESS
    if stored.sequence is not None and stored.since < ours.since:
        return Stored.FULLER
    if stored.reach > ours.reach:
        return Stored.AHEAD
    if stored.since > ours.since:
        return Stored.PATCHIER
    if stored.reach == ours.reach and stored.anchors != ours.anchors:  # One of us missed a booking.
        return Stored.AHEAD if stored.anchors > ours.anchors else Stored.BEHIND
    return Stored.BEHIND if stored.reach < ours.reach else Stored.LEVEL


def _run_order(ours: Position, stored: Position) -> int:
    """Positive if the stored run is later than ours, negative if earlier, and zero if nothing shows them to differ."""
    if ours.started is not None and stored.started is not None:
        return _sign(stored.started - ours.started)
    if ours.stamp is not None and stored.stamp is not None:
        # Within one run, sequence numbers and times rise together.
        later = _sign(stored.stamp - ours.stamp)
        return later if later != _sign(stored.reach - ours.reach) else 0
    return 0


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)
