"""The form in which one endpoint's cache is stored in Redis, for other replicas and for the next start.

A snapshot holds only values keyed with the index secret: no text, token ids, salts or raw engine hashes. Replicas of
different releases read each other's snapshots, so the field names and the layout of the arrays must not change.
"""

import msgspec


class Position(msgspec.Struct, frozen=True):
    """How far a replica has followed one engine process's events, and how completely.

    Replicas compare positions to decide whose view of a cache is better, without loading the snapshot itself.
    """

    # The start time of the engine process, from its metrics, or None if it is unknown. A different time means that the
    # engine has restarted with an empty cache.
    started: float | None
    # The sequence number of the last event batch that was applied, or None before the first one.
    sequence: int | None
    # The time of that batch, by the engine's clock. If a replay returns the same number with the same stamp, the engine
    # has not restarted.
    stamp: float | None
    # The sequence number from which no batch is missing. Lower is better, and zero means that the view is complete.
    since: int
    # The number of anchors in the block table. Anchors come from requests as well as events, so two replicas that
    # applied the same batches can differ in this. More is better.
    anchors: int = 0

    @property
    def reach(self) -> int:
        """`sequence` as a number that can always be compared. It is -1 before the first batch."""
        return -1 if self.sequence is None else self.sequence


class LearnedLayout(msgspec.Struct):
    """The arrays of a `LayoutLearner` as lists. The tally ends at its last group."""

    tally: list[list[int]]
    tiers: list[list[int]]
    facts: list[int]
    lookahead: int


class Snapshot(msgspec.Struct):
    """One `EndpointCache` at one position. The `bytes` fields are the raw contents of numpy arrays."""

    # The point in the engine's events at which the snapshot was taken. A reader continues from the next batch.
    position: Position
    # The Unix time at which the snapshot was taken, so that history continues to age while it is stored.
    taken_at: float
    # The number of tokens in a block of the main group.
    block_size: int
    # The cache group that is in the block table, or None if no event has shown one.
    group: int | None
    # The chain root of each LoRA adapter that events have named.
    adapters: list[bytes]
    # The block table. `names` has the keyed engine hash of each block (uint64), and `entries` has the matching
    # `extproc.index.kernels.ENTRY` records in the same order.
    names: bytes
    entries: bytes
    # The routing history. `history_keys` has block keys (uint64), and `history_ages` has the seconds from each one's
    # last use to `taken_at` (float64). Ages are stored because replicas do not share a monotonic clock.
    history_keys: bytes
    history_ages: bytes
    # The keyed engine hash of each anchor, with the block keys of its ancestors (uint64).
    anchors: list[tuple[int, bytes]] = []
    # The keyed digests of the sessions that are pinned to this endpoint. The caller fills these in, not the index.
    sessions: list[int] = []
    # The first release has none of the fields below, and ignores them.
    layout: LearnedLayout | None = None
    # The group table, in the same form as the block table, with `extproc.index.layout_kernels.GROUP_ENTRY` records.
    group_names: bytes = b""
    group_entries: bytes = b""
    # The blocks that are probably in an offload tier that publishes no events, in the same form as the history.
    offloaded_keys: bytes = b""
    offloaded_ages: bytes = b""

    @property
    def nbytes(self) -> int:
        """About the size that it has in Redis."""
        arrays = [self.names, self.entries, self.history_keys, self.history_ages, *(keys for _, keys in self.anchors)]
        arrays += [self.group_names, self.group_entries, self.offloaded_keys, self.offloaded_ages]
        return sum(map(len, arrays)) + 8 * len(self.sessions)
