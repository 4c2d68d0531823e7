"""Learns how an engine arranges its KV cache, which decides what a cache hit needs. All of vLLM's rules are here.

A model with several kinds of layer has several *cache groups*. Each group stores and evicts its own blocks, and a hit
is the longest prefix that every group can serve:

    full or MLA      Every block from the start.
    sliding window   The blocks that cover the window before the end of the hit.
    chunked          The blocks since the last chunk boundary.
    Mamba            The state at the end of the hit.

Speculative decoding changes this in one of two ways. With EAGLE or MTP, vLLM 0.32 needs one more block than it uses.
vLLM 0.35 instead hashes the tokens after a block, its *lookahead*, together with it.

Nothing announces the layout, so it is learned from the events, and follows what the engine goes on sending. Real groups
all cover the same tokens. A group that covers far fewer than the others came from an odd event, and is ignored.
"""

import math
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import NDArray

from extproc.index import layout_kernels as kernels
from extproc.index.events import KIND_BITS, Kind, Tier
from extproc.index.layout_kernels import (
    COVERED,
    DROP_SCORE,
    GROUP_ID,
    LAYER,
    MATCH_UNIT,
    MAX_CLASSES,
    MAX_DROP_SCORE,
    MAX_GROUPS,
    NO_GROUP,
    OVERFLOW,
    SIZE,
    SKIPS,
)
from extproc.index.snapshot import LearnedLayout
from extproc.types import CacheTraits

_DEFAULT_BLOCK_SIZE = 16
_ACTIVE_SHARE = 0.25
_RESTORED_COVERAGE = 128
_DROP_SCORE_WITHOUT_METRICS = 4  # One hit is evidence enough of a dropped block if the metrics show speculation.


class Group(msgspec.Struct, frozen=True):
    """The cache groups that have the same rule and the same block size. A block counts only if all of them hold it."""

    kind: Kind
    block_size: int
    window: int  # The tokens of a sliding window or of a chunk, or 0.
    columns: tuple[int, ...]  # Their places in the tally, and in each entry of the `GroupTable`.


@dataclass(frozen=True, slots=True)
class Layout:
    """What a lookup needs to know of one endpoint."""

    unit: int  # Prompts are cut into blocks of this many tokens. It divides every group's block size.
    alignment: int  # A hit is a multiple of this many tokens.
    main: Group | None = None  # The full-attention group that is in the `BlockTable`.
    others: tuple[Group, ...] = ()  # The groups that are in the `GroupTable`.
    unchecked: tuple[Group, ...] = ()  # The groups whose rule or chunk size we do not know.
    drops_block: bool = False
    lookahead: int = 0
    # Windows and states are kept only where a prompt ended or branched, so a shared prefix is computed twice.
    keeps_few: bool = False
    offload_chunks: dict[Tier, int] = field(default_factory=dict)  # The tokens in a chunk of each offload tier.

    @property
    def is_plain(self) -> bool:
        """Whether a hit is simply the leading blocks that the `BlockTable` has."""
        whole_blocks = not self.main or self.main.block_size == self.unit
        chunks_are_blocks = all(self.unit % size == 0 for size in self.offload_chunks.values())
        return whole_blocks and chunks_are_blocks and not self.others and not self.drops_block

    def as_numbers(self) -> NDArray[np.int64]:
        """The form that `layout_kernels.find_hits` reads. Lengths are in units."""
        unit = self.unit
        several = len(self.unchecked) + sum(len(group.columns) for group in self.others) + bool(self.main) > 1
        chunks = [math.lcm(self.offload_chunks.get(tier, unit), unit) // unit for tier in (Tier.CPU, Tier.STORAGE)]
        main_step = self.main.block_size // unit if self.main else 0
        numbers = [main_step, self.alignment // unit, self.drops_block, several, *chunks, len(self.others)]
        for group in self.others:
            size = group.block_size
            reach = math.ceil((group.window - 1) / size) * size if group.kind is Kind.WINDOW else group.window
            numbers += [group.kind, size // unit, reach // unit]
        return np.pad(np.array(numbers, np.int64), (0, kernels.RULE_NUMBERS - len(numbers)))


class LayoutLearner:
    """Tallies one endpoint's events, and keeps `layout` up to date."""

    def __init__(self) -> None:
        self._tally = np.zeros((MAX_GROUPS, kernels.TALLY_COLUMNS), np.int64)
        self._tiers = np.zeros((len(Tier), kernels.TALLY_COLUMNS), np.int64)
        self._facts = np.zeros(kernels.FACTS, np.int64)
        self._described_size = 0
        self._lookahead = 0
        self._active: list[int] = []
        self.traits = CacheTraits()
        self.main_id = NO_GROUP  # The `group_idx` of the main group.
        self.layout = Layout(_DEFAULT_BLOCK_SIZE, _DEFAULT_BLOCK_SIZE)
        self.reset()

    @property
    def overflowed(self) -> bool:
        return bool(self._facts[OVERFLOW])

    def reset(self) -> None:
        """The engine may have restarted with other flags. Evidence of a dropped block is slow to come, and stays."""
        self._described_size = self._described_size or (self.layout.main.block_size if self.layout.main else 0)
        self._tally[:] = 0
        self._tally[:, GROUP_ID] = NO_GROUP
        self._tiers[:] = 0
        self._facts[[MATCH_UNIT, OVERFLOW]] = 0
        self._lookahead = 0
        self.main_id = NO_GROUP
        self._rebuild()

    def describe(self, block_size: int, traits: CacheTraits) -> None:
        """Take what the metrics and the settings say. A block size of 0 is unknown."""
        if (block_size or self._described_size, traits) != (self._described_size, self.traits):
            self._described_size = block_size or self._described_size
            self.traits = traits
            self._rebuild()

    def learn(
        self, runs: NDArray[np.void], lookahead: int, blocks_with_lookahead: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.int64], int]:
        """Returns which runs are the main group's, each run's column or -1, and how many groups have been seen."""
        followed = np.empty(len(runs), bool)
        columns = np.empty(len(runs), np.int64)
        main_id = self.main_id
        changed, groups, stores = kernels.tally_runs(
            runs, self._tally, self._tiers, self._facts, self._described_size, main_id, followed, columns
        )
        if 2 * blocks_with_lookahead < stores:
            lookahead = 0
        if stores and lookahead != self._lookahead:
            self._lookahead = lookahead
            changed = True
        if changed or (groups > 1 and self._active != self._active_columns()):
            self._rebuild()
            if self.main_id != main_id:
                kernels.mark_followed(runs, self.main_id, followed)
        return followed, columns, groups

    def vote_on_drop(self, vote: int) -> None:
        """Take a store that follows a cached block.

        With +1 it computed the next cached block again, and with -1 it did not. With 0 it did not, but it may only be
        the next step of the request that stored that block.
        """
        layout = self.layout
        if vote > 0 and layout.keeps_few:
            # Such an engine often computes a cached block again, because it kept no window or state there.
            vote = int(bool(self.traits.speculates) and all(group.kind is not Kind.WINDOW for group in layout.others))
        elif vote <= 0 and not self.traits.speculates:
            vote = -2 * MAX_DROP_SCORE  # With no sign of speculation in the metrics, any doubt decides.
        score = min(max(self._facts.item(DROP_SCORE) + vote, -MAX_DROP_SCORE), MAX_DROP_SCORE)
        self._facts[DROP_SCORE] = score
        if layout.drops_block != self._drops_block():
            self._rebuild()

    def free_ignored_columns(self) -> list[int]:
        """Make room for new groups, if the tally is full. Returns the columns that were freed."""
        if not self._facts.item(OVERFLOW):
            return []
        ignored = [column for column in range(MAX_GROUPS) if column not in self._active]
        self._tally[ignored] = 0
        self._tally[ignored, GROUP_ID] = NO_GROUP
        self._facts[OVERFLOW] = not ignored
        return ignored

    def saved(self) -> LearnedLayout:
        used = int(np.flatnonzero(self._tally[:, GROUP_ID] != NO_GROUP).max(initial=0)) + 1
        return LearnedLayout(self._tally[:used].tolist(), self._tiers.tolist(), self._facts.tolist(), self._lookahead)

    def restore(self, saved: LearnedLayout | None, main_id: int | None, block_size: int) -> None:
        """An older release saved only the main group and its block size."""
        self.reset()
        self._described_size = self._described_size or block_size
        self.main_id = NO_GROUP if main_id is None else main_id
        if saved:
            self._tally[: len(saved.tally)] = saved.tally
            self._tiers[:] = saved.tiers
            self._facts[:] = saved.facts
            self._lookahead = saved.lookahead
        elif main_id is not None:
            self._tally[0, [GROUP_ID, SIZE, COVERED]] = (main_id, block_size, _RESTORED_COVERAGE)
        self._rebuild()

    def _drops_block(self) -> bool:
        needed = 1 if self.traits.speculates else _DROP_SCORE_WITHOUT_METRICS
        learned = self._facts.item(DROP_SCORE) >= needed
        return not self._lookahead and (learned if self.traits.drops_block is None else self.traits.drops_block)

    def _active_columns(self) -> list[int]:
        covered = self._tally[:, COVERED].tolist()
        least = max(max(covered) * _ACTIVE_SHARE, 1)
        return [column for column, tokens in enumerate(covered) if tokens >= least]

    def _rebuild(self) -> None:
        self._active = self._active_columns()
        main = self._choose_main()
        others = self._other_groups(main)
        checked = [group for group in others if group.kind is not Kind.UNKNOWN and _has_its_window(group)][:MAX_CLASSES]
        sizes = [group.block_size for group in filter(None, [main, *checked])]
        sizes = sizes or [self._described_size or _DEFAULT_BLOCK_SIZE]
        unit = math.gcd(*sizes)
        alignment = math.lcm(*sizes)
        # With --prefix-match-unit a hit may end inside a block. vLLM allows that only beside Mamba groups.
        match_unit = self.traits.match_unit or self._facts.item(MATCH_UNIT)
        if match_unit and unit % match_unit == 0:
            unit = match_unit
            if all(group.kind is Kind.MAMBA or group.kind.is_dense for group in checked):
                alignment = unit

        self.layout = Layout(
            unit,
            alignment,
            main,
            others=tuple(checked),
            unchecked=tuple(group for group in others if group not in checked),
            drops_block=self._drops_block(),
            lookahead=self._lookahead,
            keeps_few=bool(main) and any(self._tally[group.columns[0], SKIPS] for group in checked),
            offload_chunks={tier: size for tier in Tier if (size := self._tiers.item(tier, SIZE))},
        )

    def _choose_main(self) -> Group | None:
        """The main group stays for as long as it is active, because changing it means moving every block."""
        dense = {
            self._tally.item(column, GROUP_ID): column for column in self._active if self._group(column).kind.is_dense
        }
        if self.main_id not in dense:
            self.main_id = next(iter(dense), NO_GROUP)
        return self._group(dense[self.main_id]) if dense else None

    def _other_groups(self, main: Group | None) -> list[Group]:
        """With lookahead the main group is here too, because only the `GroupTable` tells its twin blocks apart."""
        merged: dict[tuple[Kind, int, int], tuple[int, ...]] = {}
        for column in self._active:
            if not main or self._lookahead or column not in main.columns:
                group = self._group(column)
                rule = (group.kind, group.block_size, group.window)
                merged[rule] = (*merged.get(rule, ()), column)
        return [Group(*rule, columns) for rule, columns in merged.items()]

    def _group(self, column: int) -> Group:
        window, kind = divmod(self._tally.item(column, LAYER), 2**KIND_BITS)
        if kind == Kind.CHUNKED:
            window = self.traits.chunk_tokens or 0
        return Group(Kind(kind), self._tally.item(column, SIZE), window, (column,))


def _has_its_window(group: Group) -> bool:
    return group.window > 0 or group.kind not in (Kind.WINDOW, Kind.CHUNKED)
