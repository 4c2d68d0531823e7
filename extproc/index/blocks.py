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

Speed. Events are applied in three steps: read every entry that they touch at once, go through them in order on that
copy, and write the result back at once. A compiled loop does the second step, but it cannot call the cipher. Most
stores add one generated block to a parent that was there already, so the states of all those are computed together
beforehand. The loop hands any other store back to Python.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from extproc.index import kernels
from extproc.index.anchors import Anchors
from extproc.index.events import RUN, PackedEvents, Tier
from extproc.index.holders import CPU, GPU, STALE, STORAGE, FlagWriter, Holders
from extproc.index.kernels import ENTRY, STALE_COLUMN
from extproc.index.keys import BlockHasher
from extproc.index.loose import LooseBlocks
from extproc.index.table import Table, distinct
from extproc.types import BlockKeys, Tokens, Words, keys_of

Entries = NDArray[Any]  # An array of ENTRY records.
Rows = NDArray[np.int64]

_OWN_FLAGS = GPU | CPU | STORAGE | STALE
_MAX_ANCHOR_SEARCHES = 16  # This limits one `apply` call, since each search reads every prompt in flight.
_STEPS_OF_ONE_REQUEST = 2  # A parent that was stored this few `apply` calls ago may be of the same request.
_MAX_EXTRA_ROUNDS = 2  # One `apply` call computes the states of single blocks again at most this often.
_MAX_STEPPED_BLOCK_SIZE = 64  # `BlockHasher.step` calls the cipher for every four tokens, so it suits short blocks.


@dataclass(slots=True)
class Step:
    """Packed events as arrays, ready for the block table and the group table."""

    events: PackedEvents
    runs: NDArray[Any]
    tokens: Tokens
    keyed_hashes: Words  # Each distinct hash of the events.
    rows: Rows  # For each hash of the events, its place in `keyed_hashes`.
    in_flight: Sequence[BlockKeys]  # The prompts on this endpoint that events have not yet confirmed.

    @classmethod
    def of(cls, events: PackedEvents, hasher: BlockHasher, in_flight: Sequence[BlockKeys]) -> Self:
        keyed_hashes, rows = distinct(hasher.keyed_hashes(np.frombuffer(events.hashes, np.uint64)))
        runs = np.frombuffer(events.runs, RUN)
        return cls(events, runs, np.frombuffer(events.tokens, np.uint32), keyed_hashes, rows, in_flight)


@dataclass(slots=True)
class _WorkingCopy:
    """The entries that one `apply` call touches, with one row for each distinct hash."""

    keyed_hashes: Words
    entries: Entries
    stored_on_gpu: NDArray[np.bool_]  # Marks the rows that have gained a copy on the GPU.
    inferred_keys: list[Words]  # The keys of the ancestors of each new anchor.
    in_flight: Sequence[BlockKeys]
    searches_left: int
    block_size: int
    unit: int  # The block size of the prompts in flight. If it is smaller, the engine stores partly filled blocks.


class BlockTable:
    """Maps one endpoint's keyed engine hashes to ENTRY records, and writes every change through to `Holders`."""

    def __init__(
        self, slot: int, hasher: BlockHasher, holders: Holders, loose: LooseBlocks, vote_on_drop: Callable[[int], None]
    ) -> None:
        self._hasher = hasher
        self._writer = FlagWriter(holders, slot, _OWN_FLAGS)
        self._loose = loose
        self._vote_on_drop = vote_on_drop
        self._plain_root = hasher.root(None, None)
        self._table = Table(ENTRY)
        self._apply_count = 0
        self.anchors = Anchors(slot, hasher, holders)
        self.on_gpu = 0  # The number of entries that are on the GPU or stale.
        self.orphans = 0  # The number of announced blocks whose keys could not be computed.
        self.on_evicted: Callable[[Words], None] | None = None  # It gets the keys that events remove from the GPU.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def size_for(self, block_count: int) -> None:
        """Make the table grow so that it wastes little memory once it has `block_count` entries."""
        self._table.expected = block_count

    def apply(self, step: Step, followed: NDArray[np.bool_], block_size: int, unit: int) -> tuple[Words, Words]:
        """Apply the `followed` runs in order.

        Returns the keys of the blocks that were stored or inferred on the GPU, even if a later event removed them, and
        the state of each of the step's hashes, which is zero if it is unknown.
        """
        runs = step.runs
        tokens = step.tokens
        keyed_hashes = step.keyed_hashes
        rows = step.rows
        _, before = self._table.read(keyed_hashes)
        entries = np.frombuffer(bytearray(np.frombuffer(before, np.uint8)), ENTRY)  # `copy` is slow for records.
        stored = np.zeros(len(entries), bool)
        searches = _MAX_ANCHOR_SEARCHES if step.in_flight else 0
        working = _WorkingCopy(keyed_hashes, entries, stored, [], step.in_flight, searches, block_size, unit)
        self._apply_count += 1

        singles, parents, states = self._step_single_blocks(runs, rows, tokens, entries, block_size)
        rounds_left = _MAX_EXTRA_ROUNDS
        index = 0
        row = 0
        token = 0
        while index < len(runs):
            index, row, token = kernels.apply_runs(
                runs, followed, rows, singles, parents, states, self._apply_count, entries, stored, index, row, token
            )
            if index == len(runs):
                break
            _, tier, _, blocks, has_parent, _, opaque_from, token_count, _ = runs.item(index)
            if rounds_left and has_parent and blocks == 1 and token_count == block_size:
                # Its parent has probably just been stored, and so have those of many later runs.
                rounds_left -= 1
                singles, parents, states = self._step_single_blocks(runs, rows, tokens, entries, block_size)
                continue
            parent = rows.item(row) if has_parent else step.events.roots.get(index, (None, None))
            row += has_parent
            run_tokens = tokens[token : token + token_count]
            self._store(working, rows[row : row + blocks], parent, run_tokens, tier, opaque_from)
            index += 1
            row += blocks
            token += token_count

        self._commit(keyed_hashes, before, entries, self.on_evicted)
        states = entries["state"]
        stored_keys = keys_of(states)[stored]
        return np.concatenate([stored_keys, *working.inferred_keys]) if working.inferred_keys else stored_keys, states

    def items(self) -> tuple[Words, Entries]:
        """Returns every keyed engine hash, and its entry."""
        return self._table.items()

    def restore(self, keyed_hashes: Words, entries: Entries) -> None:
        """Replace the whole table with the result of an earlier `items`."""
        self.trim(0)
        self._overwrite(keyed_hashes, entries)
        self._apply_count = int(entries["age"].max(initial=0))

    def set_states(self, keyed_hashes: Words, states: Words) -> None:
        """Say which blocks these are, if the table has them."""
        _, entries = self._table.read(keyed_hashes)
        entries["state"] = states
        self._overwrite(keyed_hashes, entries)

    def mark_stale(self) -> None:
        """Mark every block on the GPU as stale, and forget the offloaded copies."""
        keyed_hashes, entries = self._table.items()
        copies = entries["copies"]
        copies[:, STALE_COLUMN] |= copies[:, Tier.GPU] > 0
        copies[:, :STALE_COLUMN] = 0
        self._overwrite(keyed_hashes, entries)

    def drop_stale(self) -> None:
        """Treat every stale block as evicted from the GPU."""
        keyed_hashes, entries = self._table.items()
        entries["copies"][:, STALE_COLUMN] = 0
        self._overwrite(keyed_hashes, entries)

    def trim_gpu(self, limit: int) -> None:
        """Bring `on_gpu` down to `limit`, by evicting stale blocks first and then the oldest.

        This is needed because an engine does not follow every announcement with a removal.
        """
        keyed_hashes, entries = self._table.items()
        on_gpu = np.flatnonzero(entries["copies"][:, Tier.GPU] | entries["copies"][:, STALE_COLUMN])
        not_stale = entries["copies"][on_gpu, STALE_COLUMN] == 0
        eviction_order = np.lexsort((entries["age"][on_gpu], not_stale))  # `lexsort` sorts by its last key first.
        evicted = on_gpu[eviction_order[: len(on_gpu) - limit]]
        entries = entries[evicted]
        entries["copies"][:, [Tier.GPU, STALE_COLUMN]] = 0
        self._overwrite(keyed_hashes[evicted], entries)

    def trim(self, limit: int) -> None:
        """Keep only the newest `limit` entries, whatever their tiers."""
        keyed_hashes, entries = self._table.items()
        excess = max(len(keyed_hashes) - limit, 0)
        oldest = np.argsort(entries["age"])[:excess]
        self._overwrite(keyed_hashes[oldest], np.zeros(len(oldest), ENTRY))

    def _step_single_blocks(
        self, runs: NDArray[Any], rows: Rows, tokens: Tokens, entries: Entries, block_size: int
    ) -> tuple[Rows, Words, Words]:
        """Returns each run's place among the single blocks or -1, and the state before and after each such block."""
        parents = np.empty((len(runs), 2), np.uint64)
        if block_size > _MAX_STEPPED_BLOCK_SIZE:
            return np.full(len(runs), -1), parents, parents
        singles = np.empty(len(runs), np.int64)
        blocks = np.empty(len(runs) * block_size, np.uint32)
        count = kernels.gather_single_blocks(runs, rows, tokens, entries, block_size, singles, parents, blocks)
        if not count:
            return singles, parents, parents
        return singles, parents, self._hasher.step(parents[:count], blocks.reshape(-1, block_size)[:count])

    def _store(
        self,
        working: _WorkingCopy,
        rows: Rows,
        parent: int | tuple[str | None, str | None],
        tokens: Tokens,
        tier: int,
        opaque_from: int,
    ) -> None:
        """Apply one store. `parent` is the parent's row, or the adapter and the salt at the start of a prompt."""
        block_size = len(tokens) // len(rows)
        copies = working.entries["copies"]
        is_known = False
        if tier == Tier.GPU and len(rows) > 1 and not isinstance(parent, tuple) and copies.item(parent, Tier.GPU):
            self._look_for_dropped_block(working.entries, parent, rows)
        if not block_size:
            parent_state = None
        elif isinstance(parent, tuple):
            parent_state = self._plain_root if parent == (None, None) else self._hasher.root(*parent)
        elif block_size == working.unit < working.block_size and not any(copies[parent].tolist()):
            # The parent of a partly filled block is usually inside a block too, and so was never announced.
            # When the whole block is filled, the engine removes the part and stores it again.
            is_known = bool(working.entries["state"][rows, 0].all())
            parent_state = None if is_known else self.anchors.parent_state(tokens, block_size, working.in_flight)
            if not is_known and not parent_state:
                # It gets a state that no prompt leads to, so that its copies are counted until its prompt is known.
                working.entries["state"][rows] = working.keyed_hashes[rows, None]
                self._loose.add(working.keyed_hashes[rows], tokens, block_size)
                is_known = True
        else:
            if working.searches_left and tier == Tier.GPU and not copies.item(parent, Tier.GPU):
                # Only the blocks that depend on tokens alone can be compared with a prompt.
                comparable = tokens if opaque_from < 0 else tokens[: opaque_from * block_size]
                self._search_anchor(working, parent, comparable, min(block_size, working.unit))
            known = any(copies[parent].tolist())
            parent_state = working.entries["state"][parent].tobytes() if known else None

        if parent_state:
            states = self._hasher.extend(parent_state, tokens, block_size)
            if opaque_from >= 0:
                # Blocks that depend on more than tokens must not match a prompt that merely has the same tokens. They
                # get their keyed hashes as states. No prompt leads to those, but children and removals still find them.
                states[opaque_from:] = working.keyed_hashes[rows[opaque_from:], None]
            working.entries["state"][rows] = states
        # Without states, the run can still add a copy of the blocks that are already known. The others are orphans.
        only_known = int(not parent_state and not is_known)
        self.orphans += kernels.store_rows(
            rows, tier, self._apply_count, only_known, working.entries, working.stored_on_gpu
        )

    def _look_for_dropped_block(self, entries: Entries, parent: int, rows: Rows) -> None:
        """With EAGLE or MTP, a prompt that hits the cache computes its last cached block again, and stores a copy."""
        copies = entries["copies"]
        if copies.item(rows.item(0), Tier.GPU):
            if not copies.item(rows.item(1), Tier.GPU):
                self._vote_on_drop(1)
        else:
            self._vote_on_drop(-1 if self._apply_count - entries["age"].item(parent) > _STEPS_OF_ONE_REQUEST else 0)

    def _search_anchor(self, working: _WorkingCopy, row: int, tokens: Tokens, block_size: int) -> None:
        """If a prompt in flight shows which block these tokens follow, store that block in `row` as an anchor."""
        working.searches_left -= 1
        states = self.anchors.find(tokens, block_size, working.in_flight)
        if states is None:
            return
        working.entries["state"][row] = states[-1]
        kernels.store_rows(np.array([row]), int(Tier.GPU), self._apply_count, 0, working.entries, working.stored_on_gpu)
        ancestors = keys_of(states[:-1])
        self.anchors.add(int(working.keyed_hashes[row]), ancestors)
        working.inferred_keys.append(ancestors)

    def _overwrite(self, keyed_hashes: Words, entries: Entries) -> None:
        self._commit(keyed_hashes, self._table.read(keyed_hashes)[1], entries)

    def _commit(
        self, keyed_hashes: Words, before: Entries, after: Entries, on_evicted: Callable[[Words], None] | None = None
    ) -> None:
        """Write changed entries back, and update `Holders`, the anchors and `on_gpu`. Every change ends here."""
        keep = np.empty(len(after), bool)
        keys = np.empty(2 * len(after), np.uint64)
        flags = np.empty(2 * len(after), np.uint8)
        was = np.empty(2 * len(after), np.uint8)
        count, growth = kernels.list_changes(before, after, keep, keys, was, flags)
        self._writer.write(keys[:count], was[:count], flags[:count])
        if on_evicted:
            on_evicted(keys[:count][was[:count] & ~flags[:count] & GPU != 0])
        self._table.write(keyed_hashes, after, keep)
        self.on_gpu += growth
        if self.anchors.ancestors:
            off_gpu = after["copies"][:, Tier.GPU] == 0
            self.anchors.drop(keyed_hashes[off_gpu].tolist())
