"""Everything that is known about one endpoint's KV cache."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from extproc.index.blocks import BlockTable, Step
from extproc.index.events import AllBlocksCleared, Event, EventsLost, PackedEvents, Tier, pack
from extproc.index.groups import GroupTable
from extproc.index.history import History
from extproc.index.holders import OFFLOADED, RESIDENT, Holders
from extproc.index.kernels import ENTRY
from extproc.index.keys import BlockHasher
from extproc.index.layout import LayoutLearner
from extproc.index.layout_kernels import GROUP_ENTRY, NO_GROUP
from extproc.index.loose import LooseBlocks
from extproc.index.snapshot import Position, Snapshot
from extproc.types import BlockKeys, CacheTraits, Clock, Words, keys_of

HISTORY_SECONDS = 1800.0  # History and stale blocks expire after this long.
_DEFAULT_CAPACITY_TOKENS = 500_000  # This applies until the engine reports its own.
_TRIM_THRESHOLD = 1.02  # Trimming scans a whole table, so it waits until the table is 2% over its limit.
_MAX_ADAPTERS = 4096


class EndpointCache:
    """Combines what the endpoint's events report (`blocks` and `groups`) with what was routed to it (`history`).

    Events take precedence. A block leaves history when an event reports it on the GPU, and does not enter history while
    it is there. Otherwise the block would still look cached after the engine had evicted it.

    This class also keeps the tables in step with the layout as that is learned, and within the cache's capacity.
    """

    def __init__(self, slot: int, hasher: BlockHasher, holders: Holders, group_holders: Holders, clock: Clock) -> None:
        self._slot = slot
        self._hasher = hasher
        self._holders = holders
        self._clock = clock
        self.learner = LayoutLearner()
        self.layout = self.learner.layout
        self._loose = LooseBlocks(hasher, clock)
        self.blocks = BlockTable(slot, hasher, holders, self._loose, self.learner.vote_on_drop)
        self.groups = GroupTable(slot, hasher, group_holders, self.blocks.anchors, self._loose)
        self.history = History(slot, holders)
        self.offloaded = History(slot, holders, OFFLOADED)
        self.adapters: set[bytes] = set()  # The chain roots of the LoRA adapters that events have named.
        self._capacity_tokens: int | None = None
        self._main_id = NO_GROUP  # The cache group that `blocks` holds.
        self._stale_since: float | None = None  # The last time at which blocks may have become stale.

    def __len__(self) -> int:
        return len(self.blocks) + len(self.groups) + len(self.history) + len(self.offloaded)

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.groups.nbytes + self.history.nbytes + self.offloaded.nbytes

    @property
    def block_size(self) -> int:
        """The size of the blocks that a prompt is cut into for this endpoint."""
        return self.layout.unit

    @property
    def known_blocks(self) -> int:
        """How many blocks its events report. A block that several groups hold counts once."""
        return len(self.blocks) or len(self.groups)

    def describe(self, block_size: int, blocks: int) -> None:
        """Set the cache's size from the engine's metrics. A block size that was learned from events is kept."""
        if self._capacity_tokens != block_size * blocks:
            self._capacity_tokens = block_size * blocks
            self.blocks.size_for(blocks)
        self.learner.describe(block_size, self.learner.traits)
        self._follow_layout()

    def set_traits(self, traits: CacheTraits) -> None:
        self.learner.describe(0, traits)
        self._follow_layout()

    def apply(self, events: Iterable[Event], in_flight: Sequence[BlockKeys] = ()) -> Words:
        """Apply events in order. Returns the keys of the blocks that were stored on the GPU.

        `in_flight` has the prompts that were routed to this endpoint and that events have not yet confirmed.
        """
        stored_keys = [np.empty(0, np.uint64)]
        for event in pack(events):
            if isinstance(event, AllBlocksCleared):
                self.trim(0)
                self.learner.reset()
            elif isinstance(event, EventsLost):
                self.blocks.mark_stale()
                self.groups.trim(0)
                self._stale_since = self._clock()
            elif event.runs:
                stored_keys.append(self._apply_packed(event, in_flight))
            self._follow_layout()
        return np.concatenate(stored_keys)

    def place_late(self, prompt: BlockKeys) -> None:
        """Take a prompt that another replica routed here, whose events may have come already."""
        if not self.layout.lookahead and (placed := self._loose.place(prompt, self.layout.drops_block)):
            self.blocks.set_states(*placed)
            self.groups.set_states(*placed)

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
        group_hashes, group_entries = self.groups.items()
        offloaded_keys, offloaded_at = self.offloaded.items()
        anchors = self.blocks.anchors.ancestors
        return Snapshot(
            position=position,
            taken_at=unix_time,
            block_size=self._main_block_size,
            group=None if self._main_id == NO_GROUP else self._main_id,
            adapters=list(self.adapters),
            names=keyed_hashes.tobytes(),
            entries=entries.tobytes(),
            history_keys=history_keys.tobytes(),
            history_ages=(self._clock() - used_at).tobytes(),
            anchors=[(keyed_hash, ancestors.tobytes()) for keyed_hash, ancestors in anchors.items()],
            layout=self.learner.saved(),
            group_names=group_hashes.tobytes(),
            group_entries=group_entries.tobytes(),
            offloaded_keys=offloaded_keys.tobytes(),
            offloaded_ages=(self._clock() - offloaded_at).tobytes(),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Replace the tables with a snapshot's, and empty the history. Call `merge_history` to refill that."""
        entries = np.frombuffer(snapshot.entries, ENTRY)
        self.blocks.restore(np.frombuffer(snapshot.names, np.uint64), entries)
        for keyed_hash, ancestors in snapshot.anchors:
            self.blocks.anchors.add(keyed_hash, np.frombuffer(ancestors, np.uint64))
        self.learner.restore(snapshot.layout, snapshot.group, snapshot.block_size)
        self._main_id = self.learner.main_id
        self._follow_layout()
        self.groups.restore(
            np.frombuffer(snapshot.group_names, np.uint64), np.frombuffer(snapshot.group_entries, GROUP_ENTRY)
        )
        self.offloaded.trim(0)
        offloaded_at = self._clock() - np.frombuffer(snapshot.offloaded_ages, np.float64)
        self.offloaded.merge(np.frombuffer(snapshot.offloaded_keys, np.uint64), offloaded_at)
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
        self.offloaded.expire(cutoff)
        self._loose.expire()
        if self._stale_since is not None and self._stale_since < cutoff:
            self._stale_since = None
            self.blocks.drop_stale()

    def trim(self, share: float) -> None:
        """Keep only the newest `share` of the entries in each table. A share of 0 empties the cache."""
        for table in (self.blocks, self.groups, self.history, self.offloaded):
            table.trim(int(len(table) * share))

    @property
    def _main_block_size(self) -> int:
        return self.layout.main.block_size if self.layout.main else self.layout.unit

    def _apply_packed(self, events: PackedEvents, in_flight: Sequence[BlockKeys]) -> Words:
        step = Step.of(events, self._hasher, in_flight)
        for column in self.learner.free_ignored_columns():
            self.groups.take_column(column)
        followed, columns, group_count = self.learner.learn(step.runs, events.lookahead, len(events.lookaheads))
        self._follow_layout()
        layout = self.layout
        for adapter, _ in events.roots.values():
            if adapter and len(self.adapters) < _MAX_ADAPTERS:
                self.adapters.add(self._hasher.root(adapter, None))

        stored_keys, states = self.blocks.apply(step, followed, self._main_block_size, layout.unit)
        # A group that is ignored for now is tracked too, so that nothing is lost if it turns out to be real.
        if group_count > 1 or layout.others:
            group_keys = self.groups.apply(step, columns, states, layout)
            stored_keys = stored_keys if layout.main else group_keys
        self.history.forget(stored_keys)
        if self._capacity_tokens:
            limit = self._capacity_tokens // layout.unit
            if self.blocks.on_gpu > limit * _TRIM_THRESHOLD:
                self.blocks.trim_gpu(limit)
            if len(self.groups) > limit * _TRIM_THRESHOLD:
                self.groups.trim(limit)
        return stored_keys

    def _follow_layout(self) -> None:
        learner = self.learner
        if self.layout is learner.layout:
            return
        self.layout = learner.layout
        if self._main_id != learner.main_id:
            self._change_main_group()
        self.groups.follow(self.layout)
        is_silent_tier = learner.traits.offload_tokens and not self.layout.offload_chunks
        self.blocks.on_evicted = self._assume_offloaded if is_silent_tier else None

    def _change_main_group(self) -> None:
        """The group that we took for the main one was an odd event's. The real one's blocks are in the group table."""
        if self._main_id != NO_GROUP:
            self.blocks.trim(0)
        self._main_id = self.learner.main_id
        if self.layout.main and len(self.groups):
            keyed_hashes, states, copies = self.groups.take_column(self.layout.main.columns[0])
            entries = np.zeros(len(states), ENTRY)
            entries["state"] = states
            entries["copies"][:, Tier.GPU] = copies
            self.blocks.restore(keyed_hashes, entries)

    def _assume_offloaded(self, keys: Words) -> None:
        """The engine evicts a prompt from its end, and `record` wants the keys that go first at the end."""
        if len(keys):
            self.offloaded.record(keys[::-1].copy(), self._clock())
            limit = self.learner.traits.offload_tokens // self.block_size
            if len(self.offloaded) > limit * _TRIM_THRESHOLD:
                self.offloaded.trim(limit)

    def _not_resident(self, keys: Words) -> NDArray[np.bool_]:
        """A mask of the keys that are not known to be on this endpoint's GPU."""
        if not self.blocks:
            return np.ones(len(keys), bool)
        flags = self._holders.flags(keys, self._slot)
        return np.asarray((flags & RESIDENT) == 0)

    def _limit_history(self) -> None:
        """Keep no more history than the engine's cache could hold."""
        limit = (
            (self._capacity_tokens or _DEFAULT_CAPACITY_TOKENS) + self.learner.traits.offload_tokens
        ) // self.block_size
        if len(self.history) > limit * _TRIM_THRESHOLD:
            self.history.trim(limit)
