"""Looks a prompt up on the endpoints where a hit is more than the leading blocks that one table holds.

Those are the ones with several cache groups, speculative decoding, or an offload tier with chunks of its own. A pool
that has none of them never comes here.
"""

from collections.abc import Callable

import numpy as np

from extproc.index import layout_kernels as kernels
from extproc.index.events import LOOKAHEAD_FACTOR
from extproc.index.holders import CREDIT, RESIDENT, Holders
from extproc.index.keys import BlockHasher
from extproc.index.layout import Layout
from extproc.types import BlockKeys, Overlap, RequestKeys, Slots, Tokens, Words


class HybridLookup:
    """Keeps each such endpoint's layout as a row of numbers, so that one compiled loop serves them all."""

    def __init__(self, hasher: BlockHasher, holders: Holders, group_holders: Holders) -> None:
        self._hasher = hasher
        self._holders = holders
        self._group_holders = group_holders
        self._layouts: dict[int, Layout] = {}  # This has every endpoint's, by slot.
        self._rules = np.zeros((0, kernels.RULE_NUMBERS), np.int64)
        self._slots: dict[tuple[int, int], Slots] = {}  # The keys are the unit and the lookahead.
        self._keeps_few: Slots = np.zeros(0, np.intp)
        self.in_use = False

    def set_layout(self, slot: int, layout: Layout | None) -> None:
        """None removes the endpoint."""
        old = self._layouts.pop(slot, None)
        if layout:
            self._layouts[slot] = layout
        if layout is old or layout == old or not (self.in_use or (layout and not layout.is_plain)):
            return
        self._rules = np.pad(self._rules, ((0, max(slot + 1 - len(self._rules), 0)), (0, 0)))
        if layout:
            self._rules[slot] = layout.as_numbers()
        by_shape: dict[tuple[int, int], list[int]] = {}
        for each, known in self._layouts.items():
            if not known.is_plain:
                by_shape.setdefault((known.unit, known.lookahead), []).append(each)
        self._slots = {shape: np.array(slots, np.intp) for shape, slots in by_shape.items()}
        keeps_few = [each for each, known in self._layouts.items() if known.keeps_few]
        if keeps_few:
            # An endpoint that has stored nothing yet probably runs the same model.
            keeps_few += [each for each, known in self._layouts.items() if not known.main and not known.others]
        self._keeps_few = np.array(keeps_few, np.intp)
        self.in_use = bool(by_shape)

    def correct(
        self, overlap: Overlap, keys: RequestKeys, block_keys: Callable[[RequestKeys, int], list[BlockKeys]]
    ) -> None:
        """Replace these endpoints' columns of the overlap."""
        width = overlap.cached.shape[1]
        reach = overlap.expected.copy()
        hits = np.empty((3, width))
        for (unit, lookahead), slots in self._slots.items():
            for row, blocks in enumerate(block_keys(keys, unit)):
                group_keys = self._group_keys(blocks, keys.sequences[row], lookahead)
                main = self._holders.rows_of(blocks.array(), width)
                groups = self._group_holders.rows_of(group_keys, width)
                kernels.find_hits(*main, *groups, CREDIT, self._rules, slots, blocks.reusable, hits)
                overlap.cached[row, slots], overlap.expected[row, slots], reach[row, slots] = hits[:, slots] * unit
        if len(self._keeps_few):
            overlap.computed_once = np.full_like(reach, np.inf)
            overlap.computed_once[:, self._keeps_few] = reach[:, self._keeps_few]

    def computed(self, slot: int, blocks: BlockKeys) -> int:
        """The number of blocks up to the last one that the endpoint holds in its main group, or else in any."""
        if self._layouts[slot].main:
            held = self._holders.flags(blocks.array(), slot) & np.uint8(RESIDENT)
        else:
            held = self._group_holders.flags(blocks.array(), slot)
        return int(np.flatnonzero(held).max(initial=-1)) + 1

    def _group_keys(self, blocks: BlockKeys, tokens: Tokens, lookahead: int) -> Words:
        if not lookahead:
            return blocks.array()
        size = blocks.block_size
        count = max(len(tokens) - lookahead, 0) // size
        numbers = np.ones(count, np.uint64)
        for offset in range(lookahead):
            numbers = numbers * np.uint64(LOOKAHEAD_FACTOR) + tokens[size + offset :: size][:count]
        return self._hasher.with_lookahead(blocks.array()[:count], numbers)
