"""The compiled loops for cache layouts. `layout` explains the rules, and `kernels` the conventions."""

from typing import Annotated, Any

import numpy as np

from extproc.index.compiling import array_of, helper, kernel
from extproc.index.events import KIND_BITS, Kind, Tier
from extproc.index.holders import CPU, RESIDENT, STORAGE
from extproc.index.kernels import Array, Credit, Numbers, OutCredit, OutFlags, OutMask, OutNumbers, Rows, Runs, Values

MAX_GROUPS = 28
MAX_CLASSES = 8  # Groups that differ in rule or block size each take one bit of an endpoint's flags.
NO_GROUP = -1

# The record for one block of the `GroupTable`. Snapshots store it as it is, and the two arrays below too.
GROUP_ENTRY = np.dtype(
    [
        ("state", "<u8", 2),  # The chain state after the block. It is zero until we know which block this is.
        ("key", "<u8"),  # The key that a lookup uses, which also covers the block's lookahead. It is zero likewise.
        ("copies", "u1", MAX_GROUPS),
        ("age", "<u4"),
    ]
)
# The columns of the tally, which has a row for each group. LAYER is the field of that name in a RUN.
GROUP_ID, LAYER, SIZE, VOTES, COVERED, SKIPS = range(6)
TALLY_COLUMNS = 6
# The facts about a whole endpoint.
DROP_SCORE, MATCH_UNIT, OVERFLOW = range(3)
FACTS = 3

_FIRST_CLASS = 7
RULE_NUMBERS = _FIRST_CLASS + 3 * MAX_CLASSES

_MAX_VOTES = 32
_MAX_VOTES_OF_A_RUN = 4
_MAX_COVERAGE_OF_A_RUN = 128  # This keeps one long event from outweighing many short ones.
_COVERAGE_MEMORY = 4096
MAX_DROP_SCORE = 6
_MAX_COPIES = 255
_GPU = int(Tier.GPU)
_KIND_MASK = 2**KIND_BITS - 1
_UNNAMED = int(Kind.UNNAMED)
_LAST_DENSE = int(Kind.MLA)
_WINDOW = int(Kind.WINDOW)
_CHUNKED = int(Kind.CHUNKED)
_MAMBA = int(Kind.MAMBA)

Matrix = Annotated[Array, array_of(np.int64, 2)]
OutMatrix = Annotated[Array, array_of(np.int64, 2, written=True)]
GroupEntries = Annotated[Array, array_of(GROUP_ENTRY)]
OutGroupEntries = Annotated[Array, array_of(GROUP_ENTRY, written=True)]


# Section 1: learning the layout.


@helper
def _is_followed(run: Any, main_id: int) -> bool:
    is_whole = run["tokens"] == 0 or run["tokens"] == run["blocks"] * run["block_size"]
    is_dense = (run["layer"] & _KIND_MASK) <= _LAST_DENSE
    return bool(run["blocks"] > 0 and is_whole and is_dense and (main_id == NO_GROUP or run["group"] == main_id))


@kernel
def mark_followed(runs: Runs, main_id: int, followed: OutMask) -> None:
    for index in range(len(runs)):
        followed[index] = _is_followed(runs[index], main_id)


@helper
def _vote(row: Array, run: Any, described_size: int) -> bool:
    """Let a run vote on a group's kind and block size. Returns whether they changed."""
    size = run["block_size"]
    votes = min(max(run["blocks"], 1), _MAX_VOTES_OF_A_RUN)
    # A release that names no kinds shows a sparse group only in the events that skip blocks.
    layer = row[LAYER] if run["layer"] == _UNNAMED else run["layer"]
    if size == row[SIZE] and layer == row[LAYER]:
        row[VOTES] = min(row[VOTES] + votes, _MAX_VOTES)
        return False
    # A partly filled block is announced alone, with a smaller size.
    if run["blocks"] <= 1 and size < row[SIZE] and (row[SIZE] == described_size or row[VOTES] > _MAX_VOTES_OF_A_RUN):
        return False
    row[VOTES] -= votes
    wins_tie = size == described_size or (size > row[SIZE] and row[SIZE] != described_size)
    if row[VOTES] > 0 or (row[VOTES] == 0 and not wins_tie):
        return False
    row[SIZE] = size
    row[LAYER] = layer
    row[VOTES] = votes
    return True


@helper
def _window_vote(run: Any) -> int:
    """With a dropped block, an engine keeps one block more than its window needs."""
    needed = ((run["layer"] >> KIND_BITS) - 2) // run["block_size"] + 1
    return int(run["blocks"] == needed + 1) - int(run["blocks"] == needed)


@helper
def _tally_store(run: Any, tally: Array, column: int, facts: Array, described_size: int) -> bool:
    row = tally[column]
    size = run["block_size"]
    kind = run["layer"] & _KIND_MASK
    changed = False
    if kind == _MAMBA and run["blocks"] == 1 and size < row[SIZE] and row[SIZE] % size == 0:
        changed = facts[MATCH_UNIT] != size
        facts[MATCH_UNIT] = size
    elif size != facts[MATCH_UNIT]:
        changed = _vote(row, run, described_size)
    if run["tokens"] > run["blocks"] * size:
        changed |= row[SKIPS] == 0
        row[SKIPS] = 1
        is_first_of_its_kind = True
        for earlier in range(column):
            is_first_of_its_kind &= tally[earlier, LAYER] != row[LAYER]
        if kind == _WINDOW and is_first_of_its_kind:
            score = min(max(facts[DROP_SCORE] + _window_vote(run), -MAX_DROP_SCORE), MAX_DROP_SCORE)
            changed |= score != facts[DROP_SCORE]
            facts[DROP_SCORE] = score
    row[COVERED] += min(run["tokens"], _MAX_COVERAGE_OF_A_RUN)
    if row[COVERED] > _COVERAGE_MEMORY:
        for each in range(len(tally)):
            tally[each, COVERED] //= 2
    return changed


@kernel
def tally_runs(
    runs: Runs,
    tally: OutMatrix,
    tiers: OutMatrix,
    facts: OutNumbers,
    described_size: int,
    main_id: int,
    followed: OutMask,
    columns: OutNumbers,
) -> tuple[int, int, int]:
    """Returns whether the layout may have changed, the number of groups, and about how many blocks one stored."""
    changed = False
    stores = 0
    for index in range(len(runs)):
        run = runs[index]
        followed[index] = _is_followed(run, main_id)
        columns[index] = -1
        if run["tier"] != _GPU:
            if run["stores"] and run["block_size"]:
                changed |= _vote(tiers[run["tier"]], run, 0)
            continue
        free = -1
        for column in range(len(tally)):
            if tally[column, GROUP_ID] == run["group"]:
                columns[index] = column
                break
            if free < 0 and tally[column, GROUP_ID] == NO_GROUP:
                free = column
        if not run["tokens"]:
            continue
        if columns[index] < 0 and free < 0:
            facts[OVERFLOW] = 1
            continue
        if columns[index] < 0:
            columns[index] = free
            tally[free, GROUP_ID] = run["group"]
            changed = True
        if followed[index] or main_id == NO_GROUP:
            stores = stores + run["blocks"] if followed[index] else max(stores, run["blocks"])
        changed |= _tally_store(run, tally, columns[index], facts, described_size)
    groups = 0
    for column in range(len(tally)):
        groups += tally[column, GROUP_ID] != NO_GROUP
    return int(changed), groups, stores


# Section 2: the `GroupTable`.


@kernel
def count_copies(
    runs: Runs, columns: Numbers, left_out: int, rows: Numbers, age: int, entries: OutGroupEntries, stored: OutMask
) -> None:
    """Apply the runs of every column but `left_out`, and mark the rows that they store."""
    cursor = 0
    for index in range(len(runs)):
        run = runs[index]
        cursor += run["has_parent"]
        column = columns[index]
        if column >= 0 and column != left_out:
            for row in rows[cursor : cursor + run["blocks"]]:
                copies = entries[row]["copies"]
                if run["stores"]:
                    copies[column] = min(copies[column] + 1, _MAX_COPIES)
                    entries[row]["age"] = age
                    stored[row] = True
                elif copies[column]:
                    copies[column] -= 1
        cursor += run["blocks"]


@kernel
def class_flags(entries: GroupEntries, masks: Numbers, keep: OutMask, flags: OutFlags) -> None:
    """An entry has a class's bit if it has a key, and every column of that class's mask holds it."""
    for index in range(len(entries)):
        held = 0
        for column in range(MAX_GROUPS):
            if entries[index]["copies"][column]:
                held |= 1 << column
        keep[index] = held != 0
        flags[index] = 0
        for bit in range(len(masks)):
            if entries[index]["key"] and held & masks[bit] == masks[bit]:
                flags[index] |= 1 << bit


# Section 3: the lookup. A position is a number of units from the start of the prompt, and `numbers[position - 1]` is
# the row of flags for the block that ends there.


@helper
def _dense_reach(rows: Array, numbers: Array, slot: int, mask: int, step: int, alignment: int, limit: int) -> int:
    """How far a full-attention group holds the prompt: its whole blocks, and then the longest partly filled one."""
    reach = 0
    while reach + step <= limit and rows[numbers[reach + step - 1], slot] & mask:
        reach += step
    if alignment < step:
        for position in range(min(reach + step - 1, limit), reach, -1):
            if rows[numbers[position - 1], slot] & mask:
                return position
    return reach


@helper
def _serves(rows: Array, numbers: Array, slot: int, rule: Array, position: int, limit: int) -> bool:
    """Whether every window, chunked and Mamba group can serve a hit that ends at this position."""
    for bit in range(rule[_FIRST_CLASS - 1]):
        kind, step, reach = rule[_FIRST_CLASS + 3 * bit : _FIRST_CLASS + 3 * bit + 3]
        end = position
        if kind == _MAMBA:
            start = position - 1
        elif kind == _CHUNKED:
            start = position - position % max(reach, 1)
        elif kind == _WINDOW:
            start = max(position - reach, 0)
            end += rule[2] * step
        else:
            continue
        for block_end in range(end, start, -step):
            if block_end > limit or not rows[numbers[block_end - 1], slot] >> bit & 1:
                return False
    return True


@helper
def _likely_reach(rows: Array, numbers: Array, credit: Array, slot: int, rule: Array, most: int) -> tuple[int, float]:
    """How far anything at all speaks for the prompt, and the units that this saves. A tier needs a whole chunk."""
    step = max(rule[0], 1)
    reach = 0
    saved = 0.0
    while reach + step <= most:
        flags = rows[numbers[reach + step - 1], slot] & ~(CPU | STORAGE)
        for flag, chunk in ((CPU, rule[4]), (STORAGE, rule[5])):
            chunk_end = (reach + step + chunk - 1) // chunk * chunk
            if chunk_end <= len(numbers):
                flags |= rows[numbers[chunk_end - 1], slot] & flag
        if not flags:
            break
        reach += step
        saved += credit[1, flags] * step
    return reach, saved


@kernel
def find_hits(
    main_rows: Rows,
    main_numbers: Values,
    group_rows: Rows,
    group_numbers: Values,
    credit: Credit,
    rules: Matrix,
    slots: Numbers,
    most: int,
    hits: OutCredit,
) -> None:
    """For each slot, fill in the hit, the expected saving, and how far the full-attention group holds the prompt."""
    for slot in slots:
        rule = rules[slot]
        main_step, alignment, drops, has_several_groups = rule[:4]
        # Only a model with several groups can take its dropped block from the one that has the prompt's last token.
        limit = len(group_numbers) if drops and has_several_groups else min(most, len(group_numbers))
        known = 0
        top = min(most, limit) if main_step or rule[_FIRST_CLASS - 1] else 0
        if main_step:
            known = _dense_reach(main_rows, main_numbers, slot, RESIDENT, main_step, alignment, limit)
            top = min(top, known - drops * min(main_step, alignment))
        for bit in range(rule[_FIRST_CLASS - 1]):
            kind, step, _ = rule[_FIRST_CLASS + 3 * bit : _FIRST_CLASS + 3 * bit + 3]
            if kind <= _LAST_DENSE:
                reach = _dense_reach(group_rows, group_numbers, slot, 1 << bit, step, alignment, limit)
                top = min(top, reach - drops * min(step, alignment))
        hit = max(top - top % alignment, 0)
        while hit and not _serves(group_rows, group_numbers, slot, rule, hit, limit):
            hit -= alignment

        reach, saved = _likely_reach(main_rows, main_numbers, credit, slot, rule, most)
        hits[0, slot] = hit
        hits[1, slot] = max(hit, saved - drops * main_step) if reach > known else hit
        hits[2, slot] = max(hit, reach)
