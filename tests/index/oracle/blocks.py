"""One endpoint's block table: its cache as its KV events report it.

Events identify blocks by the engine's hashes, which are opaque to the index. A BlockStored event has tokens for its own
blocks but only a hash for their parent, and a BlockRemoved event has nothing but hashes. So the table maps each engine
hash to the block's chain state (see `keys`), from which both its own key and the keys of its children follow. Engine
hashes are keyed with the index secret before they enter the table, because the table is stored in Redis.

Copies. An engine can hold a block in several tiers, and more than once in one tier. The table counts the copies in each
tier, and drops an entry when none is left.

Stale blocks. When events are lost, any block may have been evicted unnoticed. Clearing the table would discard blocks
that are mostly still cached, and would orphan all their future children. Instead, the blocks on the GPU are marked
stale and the offloaded copies are forgotten. A stale block still counts as an expected hit, but not as a known one. It
stays so until an event stores or removes it, it becomes an anchor, or it expires.

Orphans. A block whose parent is not in the table has no computable key. Unless `anchors` identifies the parent, the
block is counted and ignored.

Speed. Each numpy call has a high fixed cost, so a list of events is applied in three steps: read every entry that it
touches at once, go through the events in order on that copy, and write the result back at once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extproc.index.events import BlockEvent, BlockRemoved, BlockStored, Tier
from extproc.types import BlockKeys, Words, keys_of
from tests.index.oracle.anchors import Anchors
from tests.index.oracle.holders import CPU, GPU, STALE, STORAGE, Holders
from tests.index.oracle.keys import BlockHasher
from tests.index.oracle.table import Indices, Table

# The record for one block. Snapshots store these records as they are, so the layout must not change.
ENTRY = np.dtype(
    [
        ("state", "<u8", 2),  # The chain state after the block.
        ("copies", "u1", 4),  # The number of copies in each `Tier`, and then 1 if the block is stale.
        ("age", "<u4"),  # The number of the `apply` call that last stored the block. The lowest is trimmed first.
    ]
)
Entries = NDArray[Any]  # An array of ENTRY records.

_STALE_COLUMN = 3
_COLUMN_FLAGS = np.array([GPU, CPU, STORAGE, STALE], np.uint8)  # The flag in `Holders` for each column of `copies`.
_OWN_FLAGS = GPU | CPU | STORAGE | STALE
_MAX_COPIES = 255
_MAX_ANCHOR_SEARCHES = 16  # This limits one `apply` call, since each search reads every prompt in flight.


class BlockTable:
    """Maps one endpoint's keyed engine hashes to ENTRY records, and writes every change through to `Holders`."""

    def __init__(self, slot: int, hasher: BlockHasher, holders: Holders) -> None:
        self._slot = slot
        self._hasher = hasher
        self._holders = holders
        self._table = Table(ENTRY)
        self._apply_count = 0
        self.anchors = Anchors(slot, hasher, holders)
        self.on_gpu = 0  # The number of entries that are on the GPU or stale.
        self.orphans = 0  # The number of announced blocks whose keys could not be computed.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def size_for(self, block_count: int) -> None:
        """If the table is still empty, size it so that it wastes little memory once it has `block_count` entries."""
        if not self._table:
            self._table = Table(ENTRY, block_count)

    def apply(self, events: Sequence[BlockEvent], in_flight: Sequence[BlockKeys] = ()) -> Words:
        """Apply events in order. The prompts `in_flight` on this endpoint are searched for unknown parents.

        Returns the keys of the blocks that were stored or inferred on the GPU, even if a later event removed them.
        """
        # List every hash that the events mention. A parent comes after the hashes of its event's own blocks.
        hashes: list[int] = []
        for event in events:
            hashes += event.hashes
            if isinstance(event, BlockStored) and event.parent is not None:
                hashes.append(event.parent)
        keyed_hashes, inverse = np.unique(self._hasher.keyed_hashes(hashes), return_inverse=True)
        positions, before = self._table.read(keyed_hashes)
        working = _WorkingCopy(keyed_hashes, before.copy())
        self._apply_count += 1

        row_of_hash = inverse.tolist()  # The row in the working copy for each item of `hashes`.
        cursor = 0
        searches_left = _MAX_ANCHOR_SEARCHES if in_flight else 0
        inferred_keys: list[Words] = []
        for event in events:
            rows = row_of_hash[cursor : cursor + len(event.hashes)]
            cursor += len(rows)
            if isinstance(event, BlockRemoved):
                working.remove(rows, event.tier)
                continue
            parent_row = None
            if event.parent is not None:
                parent_row = row_of_hash[cursor]
                cursor += 1
                if searches_left and _needs_anchor(event, working.copies[parent_row]):
                    searches_left -= 1
                    states = self.anchors.find(event, in_flight)
                    if states is not None:
                        inferred_keys.append(self._add_anchor(working, parent_row, states))
            if not self._compute_states(working, event, rows, parent_row):
                # The event can still add a copy of the blocks that are already known. The others are orphans.
                rows = [row for row in rows if any(working.copies[row])]
                self.orphans += len(event.hashes) - len(rows)
            working.store(rows, event.tier, self._apply_count)

        self._commit(keyed_hashes, positions, before, working.entries())
        stored_keys = keys_of(working.states[working.stored_on_gpu])
        return np.concatenate([stored_keys, *inferred_keys])

    def items(self) -> tuple[Words, Entries]:
        """Returns every keyed engine hash, and its entry."""
        return self._table.items()

    def restore(self, keyed_hashes: Words, entries: Entries) -> None:
        """Replace the whole table with the result of an earlier `items`."""
        self.trim(0)
        self._overwrite(keyed_hashes, entries)
        self._apply_count = int(entries["age"].max(initial=0))

    def mark_stale(self) -> None:
        """Mark every block on the GPU as stale, and forget the offloaded copies."""
        keyed_hashes, entries = self._table.items()
        copies = entries["copies"]
        copies[:, _STALE_COLUMN] |= copies[:, Tier.GPU] > 0
        copies[:, :_STALE_COLUMN] = 0
        self._overwrite(keyed_hashes, entries)

    def drop_stale(self) -> None:
        """Treat every stale block as evicted from the GPU."""
        keyed_hashes, entries = self._table.items()
        entries["copies"][:, _STALE_COLUMN] = 0
        self._overwrite(keyed_hashes, entries)

    def trim_gpu(self, limit: int) -> None:
        """Bring `on_gpu` down to `limit`, by evicting stale blocks first and then the oldest.

        This is needed because an engine does not follow every announcement with a removal.
        """
        keyed_hashes, entries = self._table.items()
        on_gpu = np.flatnonzero(_flags(entries) & (GPU | STALE))
        not_stale = entries["copies"][on_gpu, _STALE_COLUMN] == 0
        eviction_order = np.lexsort((entries["age"][on_gpu], not_stale))  # `lexsort` sorts by its last key first.
        evicted = on_gpu[eviction_order[: len(on_gpu) - limit]]
        entries = entries[evicted]
        entries["copies"][:, [Tier.GPU, _STALE_COLUMN]] = 0
        self._overwrite(keyed_hashes[evicted], entries)

    def trim(self, limit: int) -> None:
        """Keep only the newest `limit` entries, whatever their tiers."""
        keyed_hashes, entries = self._table.items()
        excess = max(len(keyed_hashes) - limit, 0)
        oldest = np.argsort(entries["age"])[:excess]
        self._overwrite(keyed_hashes[oldest], np.zeros(len(oldest), ENTRY))

    def _add_anchor(self, working: "_WorkingCopy", row: int, states: Words) -> Words:
        """Store the block that ends the chain `states` as an anchor. Returns the keys of its ancestors."""
        working.states[row] = states[-1]
        working.store([row], Tier.GPU, self._apply_count)
        ancestors = keys_of(states[:-1])
        self.anchors.add(int(working.keyed_hashes[row]), ancestors)
        return ancestors

    def _compute_states(
        self, working: "_WorkingCopy", event: BlockStored, rows: list[int], parent_row: int | None
    ) -> bool:
        """Set the chain states of the event's blocks. Returns False if it has no tokens, or its parent is unknown."""
        if not len(event.tokens):
            return False
        if parent_row is None:
            parent_state = self._hasher.root(event.adapter, event.salt)
        elif any(working.copies[parent_row]):
            parent_state = working.states[parent_row].tobytes()
        else:
            return False
        states = self._hasher.extend(parent_state, event.tokens, event.block_size)
        if event.opaque_from is not None:
            # Blocks that depend on more than tokens must not match a prompt that merely has the same tokens. They get
            # their keyed hashes as states. No prompt leads to those, but children and removals still find the entries.
            opaque_rows = rows[event.opaque_from :]
            states[event.opaque_from :] = working.keyed_hashes[opaque_rows, None]
        working.states[rows] = states
        return True

    def _overwrite(self, keyed_hashes: Words, entries: Entries) -> None:
        positions, before = self._table.read(keyed_hashes)
        self._commit(keyed_hashes, positions, before, entries)

    def _commit(self, keyed_hashes: Words, positions: Indices, before: Entries, after: Entries) -> None:
        """Write changed entries back, and update `Holders`, the anchors and `on_gpu`. Every change ends here."""
        old_flags = _flags(before)
        new_flags = _flags(after)
        old_keys = keys_of(before["state"])
        new_keys = keys_of(after["state"])

        # For each changed entry, clear the flags of its old key and then set those of its new key. The two keys are
        # usually the same, and then `assign` takes the later value.
        changed = (old_flags != new_flags) | (old_keys != new_keys)
        to_clear = changed & (old_flags != 0)
        to_set = changed & (new_flags != 0)
        keys = np.concatenate([old_keys[to_clear], new_keys[to_set]])
        flags = np.concatenate([np.zeros(np.count_nonzero(to_clear), np.uint8), new_flags[to_set]])
        self._holders.assign(keys, self._slot, _OWN_FLAGS, flags)

        self._table.write(keyed_hashes, positions, after, keep=new_flags != 0)
        if self.anchors.ancestors:
            off_gpu = (new_flags & GPU) == 0
            self.anchors.drop(keyed_hashes[off_gpu].tolist())
        self.on_gpu += int(np.count_nonzero(new_flags & (GPU | STALE)))
        self.on_gpu -= int(np.count_nonzero(old_flags & (GPU | STALE)))


class _WorkingCopy:
    """The entries that one `apply` call touches, with one row for each distinct hash.

    The counters are held in lists, because changing single items is far quicker in a list than in a numpy array.
    """

    def __init__(self, keyed_hashes: Words, entries: Entries) -> None:
        self.keyed_hashes = keyed_hashes
        self._entries = entries
        self.states: Words = entries["state"]  # This is a view, so writing to it changes the entries.
        self.copies: list[list[int]] = entries["copies"].tolist()
        self._ages: list[int] = entries["age"].tolist()
        self.stored_on_gpu: list[int] = []  # The rows that have gained a copy on the GPU.

    def store(self, rows: list[int], tier: int, age: int) -> None:
        for row in rows:
            copies = self.copies[row]
            if copies[tier] < _MAX_COPIES:
                copies[tier] += 1
            self._ages[row] = age
        if tier == Tier.GPU:
            self.stored_on_gpu += rows
            for row in rows:
                self.copies[row][_STALE_COLUMN] = 0

    def remove(self, rows: list[int], tier: int) -> None:
        for row in rows:
            copies = self.copies[row]
            if copies[tier]:
                copies[tier] -= 1
                # If a copy is left, the engine may just have announced one block twice. So it is trimmed first.
                self._ages[row] = 0
            elif tier == Tier.GPU:
                copies[_STALE_COLUMN] = 0

    def entries(self) -> Entries:
        """Returns the entries with all changes applied."""
        self._entries["copies"] = self.copies
        self._entries["age"] = self._ages
        return self._entries


def _needs_anchor(event: BlockStored, parent_copies: list[int]) -> bool:
    """Whether the event stores tokens on the GPU under a parent that is not known to be there."""
    return event.tier == Tier.GPU and len(event.tokens) > 0 and not parent_copies[Tier.GPU]


def _flags(entries: Entries) -> NDArray[np.uint8]:
    """The byte of `Holders` flags for each entry. It is zero for an entry that has no copy and is not stale."""
    return np.asarray((entries["copies"] > 0).view(np.uint8) @ _COLUMN_FLAGS)
