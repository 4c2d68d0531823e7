"""A copy of what we know of one endpoint, in the form in which it is stored. It holds only keyed values."""

import msgspec


class Position(msgspec.Struct, frozen=True):
    """A place in one run of an engine."""

    started: float | None  # When the run began, by the engine's metrics.
    sequence: int | None  # The last event batch applied.
    stamp: float | None  # That batch's time, by the engine's clock.
    since: int  # No batch is missing from this one on. Zero means that nothing is missing at all.
    anchors: int = 0

    @property
    def reach(self) -> int:
        return -1 if self.sequence is None else self.sequence


class Snapshot(msgspec.Struct):
    position: Position
    taken_at: float  # Unix time, so that history goes on ageing while it is stored.
    block_size: int
    group: int | None
    adapters: list[bytes]
    names: bytes
    entries: bytes
    history_keys: bytes
    history_ages: bytes
    anchors: list[tuple[int, bytes]] = []
    sessions: list[int] = []
