"""Everything that is known about one endpoint's KV cache."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from extproc.index.events import AllBlocksCleared, BlockEvent, BlockStored, Event, EventsLost, Tier
from extproc.index.snapshot import Position, Snapshot
from extproc.types import BlockKeys, Clock, Words, keys_of
from tests.index.oracle.blocks import ENTRY, BlockTable
from tests.index.oracle.history import History
from tests.index.oracle.holders import RESIDENT, Holders
from tests.index.oracle.keys import BlockHasher

HISTORY_SECONDS = 1800.0  # History and stale blocks expire after this long.
# These two defaults apply until the engine reports its own values.
_DEFAULT_BLOCK_SIZE = 16
_DEFAULT_CAPACITY_TOKENS = 500_000
_TRIM_THRESHOLD = 1.02  # Trimming scans a whole table, so it waits until the table is 2% over its limit.
_MAX_ADAPTERS = 4096


class EndpointCache:
    """Combines what the endpoint's events report (`blocks`) with what was routed to it (`history`).

    Events take precedence. A block leaves history when an event reports it on the GPU, and does not enter history while
    it is there. Otherwise the block would still look cached after the engine had evicted it.

    This class also learns the cache's block size and capacity, and keeps both tables within that capacity.
    """

    def __init__(self, slot: int, hasher: BlockHasher, holders: Holders, clock: Clock) -> None:
        self._slot = slot
        self._hasher = hasher
        self._holders = holders
        self._clock = clock
        self.blocks = BlockTable(slot, hasher, holders)
        self.history = History(slot, holders)
        self.block_size = _DEFAULT_BLOCK_SIZE
        self.adapters: set[bytes] = set()  # The chain roots of the LoRA adapters that events have named.
        self._capacity_tokens: int | None = None
        self._group: int | None = None  # The KV-cache group whose events are followed.
        self._stale_since: float | None = None  # The last time at which blocks may have become stale.

    def __len__(self) -> int:
        return len(self.blocks) + len(self.history)

    def describe(self, block_size: int, blocks: int) -> None:
        """Set the cache's size from the engine's metrics. A block size that was learned from events is kept."""
        if self._capacity_tokens != block_size * blocks:
            self._capacity_tokens = block_size * blocks
            self.blocks.size_for(blocks)
        if self._group is None:
            self.block_size = block_size

    def apply(self, events: Iterable[Event], in_flight: Sequence[BlockKeys] = ()) -> Words:
        """Apply events in order. Returns the keys of the blocks that were stored on the GPU.

        `in_flight` has the prompts that were routed to this endpoint and that events have not yet confirmed.
        """
        stored_keys: list[Words] = []
        # Consecutive block events are collected, because they are quicker to apply together.
        pending: list[BlockEvent] = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                stored_keys.append(self._flush(pending, in_flight))
                self.trim(0)
                self._group = None
            elif isinstance(event, EventsLost):
                stored_keys.append(self._flush(pending, in_flight))
                self.blocks.mark_stale()
                self._stale_since = self._clock()
            elif event.hashes:
                if isinstance(event, BlockStored) and event.tier == Tier.GPU and len(event.tokens):
                    self._learn_from(event)
                if self._group in (None, event.group):
                    pending.append(event)
        stored_keys.append(self._flush(pending, in_flight))
        return np.concatenate(stored_keys)

    def remember(self, prompts: Sequence[Words]) -> None:
        """Add the block keys of routed prompts to history. The oldest prompt must come first."""
        # `record` wants distinct keys, with those to evict soonest at the end. So the newest prompt goes first, and a
        # shared block keeps only its first occurrence.
        keys = np.concatenate(prompts[::-1])
        _, first_occurrences = np.unique(keys, return_index=True)
        keys = keys[np.sort(first_occurrences)]
        self.history.record(keys[self._not_resident(keys)], self._clock())
        self._limit_history()

    def snapshot(self, position: Position, unix_time: float) -> Snapshot:
        keyed_hashes, entries = self.blocks.items()
        history_keys, used_at = self.history.items()
        anchors = self.blocks.anchors.ancestors
        return Snapshot(
            position=position,
            taken_at=unix_time,
            block_size=self.block_size,
            group=self._group,
            adapters=list(self.adapters),
            names=keyed_hashes.tobytes(),
            entries=entries.tobytes(),
            history_keys=history_keys.tobytes(),
            history_ages=(self._clock() - used_at).tobytes(),
            anchors=[(keyed_hash, ancestors.tobytes()) for keyed_hash, ancestors in anchors.items()],
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Replace the block table with a snapshot's, and empty the history. Call `merge_history` to refill that."""
        entries = np.frombuffer(snapshot.entries, ENTRY)
        self.blocks.restore(np.frombuffer(snapshot.names, np.uint64), entries)
        for keyed_hash, ancestors in snapshot.anchors:
            self.blocks.anchors.add(keyed_hash, np.frombuffer(ancestors, np.uint64))
        self.block_size = snapshot.block_size
        self._group = snapshot.group
        self.adapters = set(snapshot.adapters)
        self._stale_since = self._clock()  # The snapshot may hold stale blocks, and does not say how old they are.
        self.history.trim(0)

    def merge_history(self, snapshot: Snapshot, unix_time: float, blocks_too: bool) -> None:
        """Add a snapshot's history to ours.

        With `blocks_too`, the snapshot's blocks are added as history as well. That is for a snapshot that cannot be
        restored because the events since it are unavailable. Its blocks are then still a good guess.
        """
        keys = np.frombuffer(snapshot.history_keys, np.uint64)
        snapshot_age = max(unix_time - snapshot.taken_at, 0)
        used_at = self._clock() - snapshot_age - np.frombuffer(snapshot.history_ages, np.float64)
        if blocks_too:
            entries = np.frombuffer(snapshot.entries, ENTRY)
            block_keys = np.setdiff1d(keys_of(entries["state"]), keys)
            keys = np.append(keys, block_keys)
            used_at = np.append(used_at, np.full(len(block_keys), self._clock()))
        wanted = self._not_resident(keys)
        self.history.merge(keys[wanted], used_at[wanted])
        self._limit_history()

    def expire(self) -> None:
        """Drop the history and the stale blocks that are older than `HISTORY_SECONDS`."""
        cutoff = self._clock() - HISTORY_SECONDS
        self.history.expire(cutoff)
        if self._stale_since is not None and self._stale_since < cutoff:
            self._stale_since = None
            self.blocks.drop_stale()

    def trim(self, share: float) -> None:
        """Keep only the newest `share` of the entries in each table. A share of 0 empties the cache."""
        self.blocks.trim(int(len(self.blocks) * share))
        self.history.trim(int(len(self.history) * share))

    def _learn_from(self, event: BlockStored) -> None:
        """Learn the cache group, the block size and the adapter from an event that stores tokens on the GPU."""
        # A hybrid model reports each block once for every cache group, so only the first group seen is followed. It is
        # a dense group, because `decode` drops what sparse groups store.
        if self._group is None:
            self._group = event.group
            self.block_size = event.block_size
        # SGLang announces a partly filled page with a smaller block size. No prompt can hit it, so the largest counts.
        if event.group == self._group:
            self.block_size = max(self.block_size, event.block_size)
        if event.adapter and event.parent is None and len(self.adapters) < _MAX_ADAPTERS:
            self.adapters.add(self._hasher.root(event.adapter, None))

    def _flush(self, pending: list[BlockEvent], in_flight: Sequence[BlockKeys]) -> Words:
        """Apply the pending events and empty the list. Returns the keys of the blocks that were stored on the GPU."""
        if not pending:
            return np.empty(0, np.uint64)
        stored_keys = self.blocks.apply(pending, in_flight)
        pending.clear()
        self.history.forget(stored_keys)
        if self._capacity_tokens:
            limit = self._capacity_tokens // self.block_size
            if self.blocks.on_gpu > limit * _TRIM_THRESHOLD:
                self.blocks.trim_gpu(limit)
        return stored_keys

    def _not_resident(self, keys: Words) -> NDArray[np.bool_]:
        """A mask of the keys that are not known to be on this endpoint's GPU."""
        if not self.blocks:
            return np.ones(len(keys), bool)
        flags = self._holders.flags(keys, self._slot)
        return np.asarray((flags & RESIDENT) == 0)

    def _limit_history(self) -> None:
        """Keep no more history than the engine's cache could hold."""
        limit = (self._capacity_tokens or _DEFAULT_CAPACITY_TOKENS) // self.block_size
        if len(self.history) > limit * _TRIM_THRESHOLD:
            self.history.trim(limit)
