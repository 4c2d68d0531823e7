"""One endpoint's table for the cache groups beside its main one: sliding windows, chunks and Mamba states.

All groups give a prefix the same engine hash. So one entry counts a block's copies in every group, and the main group's
events usually say which prefix the hash stands for.

A model with no full-attention group is harder. Its events have all of the new tokens, but list only the hashes of the
blocks that it keeps, which are those just before the prompt's last token. They are placed by the prompts in flight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extproc.index import layout_kernels as kernels
from extproc.index.anchors import Anchors
from extproc.index.blocks import Step
from extproc.index.holders import FlagWriter, Holders
from extproc.index.keys import BlockHasher
from extproc.index.layout import Layout
from extproc.index.layout_kernels import GROUP_ENTRY
from extproc.index.loose import LooseBlocks
from extproc.index.table import Table
from extproc.types import BlockKeys, Tokens, Words, keys_of

Entries = NDArray[Any]  # An array of GROUP_ENTRY records.

_ALL_FLAGS = 255
_MAX_PLACEMENTS = 256  # This limits one `apply` call, since each placement reads every prompt in flight.


@dataclass(frozen=True, slots=True)
class _Store:
    """A run that stores blocks of which some are still unidentified."""

    rows: NDArray[np.int64]
    parent: int | None  # The parent's row.
    root: tuple[str | None, str | None]
    tokens: Tokens
    block_size: int


class GroupTable:
    """Maps keyed engine hashes to GROUP_ENTRY records, and writes to the pool's second `Holders` table."""

    def __init__(self, slot: int, hasher: BlockHasher, holders: Holders, anchors: Anchors, loose: LooseBlocks) -> None:
        self._loose = loose
        self._slot = slot
        self._hasher = hasher
        self._holders = holders
        self._anchors = anchors
        self._writer = FlagWriter(holders, slot, _ALL_FLAGS)
        self._table = Table(GROUP_ENTRY)
        self._masks = np.zeros(0, np.int64)  # For each of `Layout.others`, its columns as bits.
        self._apply_count = 0
        self._unlisted_end: bytes | None = None  # The state after the last event, if it did not list its last block.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def follow(self, layout: Layout) -> None:
        """Give each entry the flags that it has under this layout."""
        masks = np.array([sum(1 << column for column in group.columns) for group in layout.others], np.int64)
        if not np.array_equal(masks, self._masks):
            keyed_hashes, entries = self._table.items()
            self.trim(0)
            self._masks = masks
            self.restore(keyed_hashes, entries)

    def apply(self, step: Step, columns: NDArray[np.int64], main_states: Words, layout: Layout) -> Words:
        """`main_states` has the state that the `BlockTable` knows for each row, or zeros. Returns the keys stored."""
        _, before = self._table.read(step.keyed_hashes)
        entries = np.frombuffer(bytearray(np.frombuffer(before, np.uint8)), GROUP_ENTRY)
        stored = np.zeros(len(entries), bool)
        self._apply_count += 1
        left_out = layout.main.columns[0] if layout.main and not layout.lookahead else -1
        kernels.count_copies(step.runs, columns, left_out, step.rows, self._apply_count, entries, stored)

        states = entries["state"]
        np.copyto(states, main_states, where=main_states[:, :1] != 0)
        if not layout.main or np.count_nonzero(stored & (states[:, 0] == 0)):
            self._place_all(step, (columns >= 0) & (columns != left_out), states, layout)
        self._set_keys(step, entries, layout.lookahead)
        self._commit(step.keyed_hashes, before, entries)
        return keys_of(states[stored])

    def items(self) -> tuple[Words, Entries]:
        return self._table.items()

    def restore(self, keyed_hashes: Words, entries: Entries) -> None:
        self.trim(0)
        self._commit(keyed_hashes, np.zeros(len(entries), GROUP_ENTRY), entries)
        self._apply_count = int(entries["age"].max(initial=0))

    def set_states(self, keyed_hashes: Words, states: Words) -> None:
        """Say which blocks these are, if the table has them."""
        _, before = self._table.read(keyed_hashes)
        after = before.copy()
        after["state"] = states
        after["key"] = keys_of(states)
        self._commit(keyed_hashes, before, after)

    def trim(self, limit: int) -> None:
        """Keep only the newest `limit` entries."""
        if len(self) > limit:
            keyed_hashes, entries = self._table.items()
            oldest = np.argsort(entries["age"])[: len(self) - limit]
            self._commit(keyed_hashes[oldest], entries[oldest], np.zeros(len(oldest), GROUP_ENTRY))

    def take_column(self, column: int) -> tuple[Words, Words, NDArray[np.uint8]]:
        """Remove one group's copies. Returns the keyed hash, the state and the copies of each identified block."""
        keyed_hashes, before = self._table.items()
        after = before.copy()
        after["copies"][:, column] = 0
        self._commit(keyed_hashes, before, after)
        held = (before["copies"][:, column] > 0) & (before["state"][:, 0] != 0)
        return keyed_hashes[held], before["state"][held], before["copies"][held, column]

    def _set_keys(self, step: Step, entries: Entries, lookahead: int) -> None:
        states = entries["state"]
        identified = states[:, 0] != 0
        if not lookahead:
            entries["key"] = keys_of(states) * identified
        elif step.events.lookaheads:
            lookaheads = np.zeros(len(entries), np.uint64)
            raw_hashes = np.frombuffer(step.events.hashes, np.uint64).tolist()
            lookaheads[step.rows] = [step.events.lookaheads.get(each, 0) for each in raw_hashes]
            known = identified & (lookaheads != 0)
            entries["key"][known] = self._hasher.with_lookahead(keys_of(states[known]), lookaheads[known])

    def _commit(self, keyed_hashes: Words, before: Entries, after: Entries) -> None:
        keep = np.empty(len(after), bool)
        old_flags = np.empty(len(after), np.uint8)
        new_flags = np.empty(len(after), np.uint8)
        kernels.class_flags(before, self._masks, keep, old_flags)
        kernels.class_flags(after, self._masks, keep, new_flags)
        moved = (before["key"] != after["key"]) & (old_flags != 0)
        if np.count_nonzero(moved):
            self._writer.write(before["key"][moved], old_flags[moved], np.zeros(np.count_nonzero(moved), np.uint8))
            old_flags[moved] = 0
        changed = old_flags != new_flags
        self._writer.write(after["key"][changed], old_flags[changed], new_flags[changed])
        self._table.write(keyed_hashes, after, keep)

    def _place_all(self, step: Step, ours: NDArray[np.bool_], states: Words, layout: Layout) -> None:
        row = 0
        token = 0
        placements = 0
        for index, (run, is_ours) in enumerate(zip(step.runs.tolist(), ours.tolist(), strict=True)):
            _, _, _, blocks, has_parent, size, opaque_from, tokens, _ = run
            parent = step.rows.item(row) if has_parent else None
            rows = step.rows[row + has_parent : row + has_parent + blocks]
            run_tokens = step.tokens[token : token + tokens]
            row += has_parent + blocks
            token += tokens
            # An event that lists no block still leads to the parent of the next one, unless it only follows decoding.
            leads_on = not blocks and not layout.main and tokens > size
            if is_ours and tokens and opaque_from < 0 and (leads_on or not states[rows, 0].all()):
                placements += 1
                in_flight = step.in_flight if placements <= _MAX_PLACEMENTS else ()
                store = _Store(rows, parent, step.events.roots.get(index, (None, None)), run_tokens, size)
                is_certain = self._place(store, states, in_flight, layout)
                if blocks and not is_certain:
                    self._loose.add(step.keyed_hashes[rows], run_tokens, size)

    def _place(self, store: _Store, states: Words, in_flight: Sequence[BlockKeys], layout: Layout) -> bool:
        """Work out the state of every block that the store's tokens cover, and then which of those it lists.

        Returns False if that was a guess.
        """
        size = store.block_size
        covered = self._covered_states(store, states, in_flight)
        if covered is None:
            return False
        end = len(covered)
        if known := [place for place, row in enumerate(store.rows.tolist()) if states[row, 0]]:
            matches = np.flatnonzero(covered[:, 0] == states[store.rows[known[-1]], 0])
            end = int(matches[0]) + len(store.rows) - known[-1] if len(matches) else end
        elif end > len(store.rows) and not layout.drops_block:
            # A prompt's last token is always computed, so a block that ends the prompt is not worth keeping.
            whole = (prompt for prompt in in_flight if prompt.tokens % size == 0 and len(prompt.keys))
            end -= any(prompt.states[-1, 0] == covered[-1, 0] for prompt in whole)
        self._unlisted_end = covered[-1].tobytes() if end < len(covered) or not len(store.rows) else None
        if len(store.rows) <= end <= len(covered):
            unknown = states[store.rows, 0] == 0
            states[store.rows[unknown]] = covered[end - len(store.rows) : end][unknown]
        is_whole = len(store.rows) == len(covered) and (store.parent is None or bool(states[store.parent, 0]))
        return is_whole or any(covered[-1, 0] in prompt.states[:, 0] for prompt in in_flight)

    def _covered_states(self, store: _Store, states: Words, in_flight: Sequence[BlockKeys]) -> Words | None:
        if store.parent is None:
            covered = self._hasher.extend(self._hasher.root(*store.root), store.tokens, store.block_size)
            return covered if len(store.rows) == len(covered) else self._as_in_flight(store, covered, in_flight)
        parent: bytes | None = states[store.parent].tobytes()
        if not states[store.parent, 0]:
            parent = self._anchors.parent_state(store.tokens, store.block_size, in_flight) or self._unlisted_end
        return self._hasher.extend(parent, store.tokens, store.block_size) if parent else None

    def _as_in_flight(self, store: _Store, covered: Words, in_flight: Sequence[BlockKeys]) -> Words:
        """An event that skips its first block does not show the salt, or the images there. A prompt in flight does."""
        size = store.block_size
        count = len(covered)
        tail = min(max(len(store.rows), 1), count - 1)
        matching = []
        for prompt in in_flight:
            if tail and prompt.block_size == size and len(prompt.states) >= count:
                reached = self._hasher.extend(
                    prompt.states[count - tail - 1].tobytes(), store.tokens[-tail * size :], size
                )
                if reached[-1, 0] == prompt.states[count - 1, 0]:
                    matching.append(prompt.states[:count])
        # Prompts that differ only in their salts are placed in the order in which they were routed.
        unplaced = [each for each in matching if not self._holders.flags(keys_of(each[-2:]), self._slot).any()]
        exact = [each for each in unplaced if each[-1, 0] == covered[-1, 0]]
        return next(iter(exact + unplaced), covered)
