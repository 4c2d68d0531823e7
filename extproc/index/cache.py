"""All that we know of one endpoint's cache: what its events report, and history where they are silent."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from extproc.index.events import AllBlocksCleared, BlockRemoved, BlockStored, Event, EventsLost, Tier
from extproc.index.history import History
from extproc.index.holders import RESIDENT, Holders
from extproc.index.keys import BlockHasher
from extproc.index.residency import ENTRY, Residency
from extproc.index.snapshot import Position, Snapshot
from extproc.types import BlockKeys, Clock, Words, keys_of

HISTORY_SECONDS = 1800.0
_USUAL_BLOCK_SIZE = 16
_USUAL_CACHE_TOKENS = 500_000
_SLACK = 1.02  # Trimming reads a whole table, so it waits for some excess.
_MAX_ADAPTERS = 4096


class EndpointCache:
    def __init__(self, slot: int, keyer: BlockHasher, holders: Holders, clock: Clock) -> None:
        self._slot, self._keyer, self._holders, self._clock = slot, keyer, holders, clock
        self.blocks = Residency(slot, keyer, holders)
        self.history = History(slot, holders)
        self.block_size = _USUAL_BLOCK_SIZE
        self.adapters: set[bytes] = set()  # The chain roots of the adapters that events have named.
        self._tokens: int | None = None
        self._group: int | None = None
        self._doubted_at: float | None = None

    def __len__(self) -> int:
        return len(self.blocks) + len(self.history)

    def describe(self, block_size: int, blocks: int) -> None:
        """Take the cache's shape from the engine's metrics. On the block size, events have the last word."""
        if self._tokens != block_size * blocks:
            self._tokens = block_size * blocks
            self.blocks.plan(blocks)
        if self._group is None:
            self.block_size = block_size

    def apply(self, events: Iterable[Event], in_flight: Sequence[BlockKeys] = ()) -> Words:
        """Returns the keys of the blocks that were stored on the GPU."""
        stored: list[Words] = []
        run: list[BlockStored | BlockRemoved] = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                stored.append(self._apply(run, in_flight))
                self.trim(0)
                self._group = None
            elif isinstance(event, EventsLost):
                stored.append(self._apply(run, in_flight))
                self.blocks.doubt()
                self._doubted_at = self._clock()
            elif event.hashes and self._follows(event):
                run.append(event)
        return np.concatenate([*stored, self._apply(run, in_flight)])

    def remember(self, prompts: Sequence[Words]) -> None:
        """Take the keys of prompts, oldest first."""
        keys = np.concatenate(prompts[::-1])
        keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
        self.history.record(keys[self._unreported(keys)], self._clock())
        self._bound_history()

    def snapshot(self, position: Position, unix_time: float) -> Snapshot:
        (names, entries), (keys, used) = self.blocks.items(), self.history.items()
        arrays = (names.tobytes(), entries.tobytes(), keys.tobytes(), (self._clock() - used).tobytes())
        anchors = [(name, ancestors.tobytes()) for name, ancestors in self.blocks.anchors.ancestors.items()]
        return Snapshot(position, unix_time, self.block_size, self._group, list(self.adapters), *arrays, anchors)

    def restore(self, snapshot: Snapshot) -> None:
        entries = np.frombuffer(snapshot.entries, ENTRY)
        self.blocks.restore(np.frombuffer(snapshot.names, np.uint64), entries)
        for name, ancestors in snapshot.anchors:
            self.blocks.anchors.add(name, np.frombuffer(ancestors, np.uint64))
        self.block_size, self._group, self.adapters = snapshot.block_size, snapshot.group, set(snapshot.adapters)
        self._doubted_at = self._clock()
        self.history.trim(0)

    def merge_history(self, snapshot: Snapshot, unix_time: float, blocks_too: bool) -> None:
        keys = np.frombuffer(snapshot.history_keys, np.uint64)
        used = self._clock() - max(unix_time - snapshot.taken_at, 0) - np.frombuffer(snapshot.history_ages, np.float64)
        if blocks_too:
            blocks = np.setdiff1d(keys_of(np.frombuffer(snapshot.entries, ENTRY)["state"]), keys)
            keys, used = np.append(keys, blocks), np.append(used, np.full(len(blocks), self._clock()))
        wanted = self._unreported(keys)
        self.history.merge(keys[wanted], used[wanted])
        self._bound_history()

    def expire(self) -> None:
        before = self._clock() - HISTORY_SECONDS
        self.history.expire(before)
        if self._doubted_at is not None and self._doubted_at < before:
            self._doubted_at = None
            self.blocks.drop_doubted()

    def trim(self, share: float) -> None:
        """Keep only the newest `share` of the entries."""
        self.blocks.trim(int(len(self.blocks) * share))
        self.history.trim(int(len(self.history) * share))

    def _unreported(self, keys: Words) -> NDArray[np.bool_]:
        return (
            np.asarray(self._holders.flags(keys, self._slot) & RESIDENT == 0)
            if self.blocks
            else np.ones(len(keys), bool)
        )

    def _bound_history(self) -> None:
        limit = (self._tokens or _USUAL_CACHE_TOKENS) // self.block_size
        if len(self.history) > limit * _SLACK:
            self.history.trim(limit)

    def _follows(self, event: BlockStored | BlockRemoved) -> bool:
        """Hybrid models report a block once for each cache group, so we follow one: the first dense one."""
        if isinstance(event, BlockStored) and event.tier == Tier.GPU and len(event.tokens):
            if self._group is None:
                self._group, self.block_size = event.group, event.block_size
            if event.group == self._group:
                # SGLang announces a part of a page under a smaller size. No prompt can hit it.
                self.block_size = max(self.block_size, event.block_size)
            if event.adapter and event.parent is None and len(self.adapters) < _MAX_ADAPTERS:
                self.adapters.add(self._keyer.root(event.adapter, None))
        return self._group in (None, event.group)

    def _apply(self, run: list[BlockStored | BlockRemoved], in_flight: Sequence[BlockKeys]) -> Words:
        if not run:
            return np.empty(0, np.uint64)
        stored = self.blocks.apply(run, in_flight)
        run.clear()
        # Events speak for these blocks from now on, so that their eviction is believed.
        self.history.forget(stored)
        if self._tokens and self.blocks.on_gpu > (limit := self._tokens // self.block_size) * _SLACK:
            self.blocks.trim_gpu(limit)
        return stored
