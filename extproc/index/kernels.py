"""The index's inner loops, which numba compiles. Each section serves one module, which explains its data.

Most event messages change a few blocks, and a numpy call costs as much as a compiled loop over a hundred. The loops
check every array index and allocate nothing, so their callers pass in the arrays for the results.

They share one file because numba compiles a cached function again only when that function's own file changes.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from extproc.index.compiling import array_of, helper, kernel, prefetch
from extproc.index.events import RUN

# The record for one block. Snapshots store these records as they are, so the layout must not change.
ENTRY = np.dtype(
    [
        ("state", "<u8", 2),  # The chain state after the block.
        ("copies", "u1", 4),  # The number of copies in each `Tier`, and then 1 if the block is stale.
        ("age", "<u4"),  # The number of the `apply` call that last stored the block. The lowest is trimmed first.
    ]
)
STALE_COLUMN = 3
_GPU_COLUMN = 0
_MAX_COPIES = 255
_LOOK_AHEAD = 12

# A name that starts with Out is of an array that the loop writes to.
Array = NDArray[Any]
Keys = Annotated[Array, array_of(np.uint64)]
OutKeys = Annotated[Array, array_of(np.uint64, written=True)]
Values = Annotated[Array, array_of(np.uint32)]
OutValues = Annotated[Array, array_of(np.uint32, written=True)]
Mask = Annotated[Array, array_of(np.bool_)]
OutMask = Annotated[Array, array_of(np.bool_, written=True)]
Numbers = Annotated[Array, array_of(np.int64)]
OutNumbers = Annotated[Array, array_of(np.int64, written=True)]
Flags = Annotated[Array, array_of(np.uint8)]
OutFlags = Annotated[Array, array_of(np.uint8, written=True)]
Rows = Annotated[Array, array_of(np.uint8, 2)]
OutRows = Annotated[Array, array_of(np.uint8, 2, written=True)]
Credit = Annotated[Array, array_of(np.float64, 2)]
OutCredit = Annotated[Array, array_of(np.float64, 2, written=True)]
States = Annotated[Array, array_of(np.uint64, 2)]
OutStates = Annotated[Array, array_of(np.uint64, 2, written=True)]
Runs = Annotated[Array, array_of(RUN)]
Entries = Annotated[Array, array_of(ENTRY)]
OutEntries = Annotated[Array, array_of(ENTRY, written=True)]


# Section 1: `table`. A table is its keys, and its values as `width` 32-bit words for each position.


@helper
def _home(key: Any, capacity: int) -> Any:
    """The position at which the search for a key starts. It scales the key's high half, so any capacity will do."""
    return np.int64((key >> np.uint64(32)) * np.uint64(capacity) >> np.uint64(32))


@helper
def _find(table: Array, key: Any) -> Any:
    """The key's position, or the empty one where it belongs."""
    position = _home(key, len(table))
    while table[position] != key and table[position] != 0:
        position = position + 1 if position + 1 < len(table) else 0
    return position


@helper
def _look_ahead(table: Array, values: Array, width: int, keys: Array, index: int) -> None:
    """Start loading the places of the next keys. Waiting for memory would otherwise be most of a loop's time."""
    for ahead in range(index + _LOOK_AHEAD if index else 0, min(index + _LOOK_AHEAD + 1, len(keys))):
        position = _home(keys[ahead], len(table))
        prefetch(table, position)
        prefetch(table, position + 8)
        for word in range(0, 4 * width, 16):
            prefetch(values, position * width + word)


@helper
def _copy(source: Array, source_position: int, target: Array, target_position: int, width: int) -> None:
    for word in range(width):
        target[target_position * width + word] = source[source_position * width + word]


@helper
def _remove(table: Array, values: Array, width: int, hole: int) -> None:
    """Empty a position, and move back the later keys whose search would otherwise stop there."""
    position = hole
    while True:
        position = position + 1 if position + 1 < len(table) else 0
        if table[position] == 0:
            break
        home = _home(table[position], len(table))
        home_is_past_hole = hole < home <= position if hole < position else home > hole or home <= position
        if not home_is_past_hole:
            table[hole] = table[position]
            _copy(values, position, values, hole, width)
            hole = position
    table[hole] = 0


@kernel
def read(table: Keys, values: Values, width: int, keys: Keys, found: OutMask, found_values: OutValues) -> None:
    for index in range(len(keys)):
        _look_ahead(table, values, width, keys, index)
        position = _find(table, keys[index])
        found[index] = table[position] != 0
        if found[index]:
            _copy(values, position, found_values, index, width)


@kernel
def write(table: OutKeys, values: OutValues, width: int, keys: Keys, new_values: Values, keep: Mask) -> int:
    """Returns the change in the number of entries."""
    growth = 0
    for index in range(len(keys)):
        if keys[index] == 0:
            continue  # This lets the arrays of a whole table be written to a larger one.
        position = _find(table, keys[index])
        if keep[index]:
            growth += table[position] == 0
            table[position] = keys[index]
            _copy(new_values, index, values, position, width)
        elif table[position] != 0:
            growth -= 1
            _remove(table, values, width, position)
    return growth


@kernel
def number_distinct(keys: Keys, scratch: OutNumbers, distinct: OutKeys, numbers: OutNumbers) -> int:
    """Returns how many keys are distinct. `scratch` must be zeroed, and longer than `keys`."""
    count = 0
    for index in range(len(keys)):
        position = _home(keys[index], len(scratch))
        while scratch[position] and distinct[scratch[position] - 1] != keys[index]:
            position = position + 1 if position + 1 < len(scratch) else 0
        if not scratch[position]:
            distinct[count] = keys[index]
            count += 1
            scratch[position] = count
        numbers[index] = scratch[position] - 1
    return count


# Section 2: `holders`.


@helper
def _digest(slot: int, flags: Any) -> Any:
    """What one endpoint's flags add to a row's digest, by XOR. This is the mixing step of SplitMix64."""
    if not flags:
        return np.uint64(0)
    mixed = np.uint64(slot * 256 + flags) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


@helper
def _row_number(table: Array, numbers: Array, key: Any) -> Any:
    position = _find(table, key)
    return np.int64(numbers[position]) if table[position] != 0 else 0


@kernel
def assign_flags(
    table: OutKeys,
    numbers: OutValues,
    rows: OutRows,
    row_digests: OutKeys,
    row_uses: OutNumbers,
    digest_table: OutKeys,
    digest_numbers: OutValues,
    spare_rows: int,
    keys: Keys,
    slot: int,
    mask: int,
    flags: Flags,
    replaced: OutFlags,
) -> tuple[int, int, int]:
    """Stops early if it runs out of spare rows. Returns the keys done, the growth of the table, and the spare rows."""
    growth = 0
    for index in range(len(keys)):
        _look_ahead(table, numbers, 1, keys, index)
        position = _find(table, keys[index])
        old = np.int64(numbers[position]) if table[position] != 0 else 0
        old_flags = np.int64(rows[old, slot])
        replaced[index] = old_flags & mask
        new_flags = old_flags & ~mask | np.int64(flags[index])
        if new_flags == old_flags:
            continue

        digest = row_digests[old] ^ _digest(slot, old_flags) ^ _digest(slot, new_flags)
        place = _find(digest_table, digest)
        if digest == 0:
            new = 0
        elif digest_table[place] != 0:
            new = int(digest_numbers[place])
        elif not spare_rows:
            return index, growth, spare_rows
        else:
            new = _home(digest, len(rows))
            while new == 0 or row_uses[new]:
                new = new + 1 if new + 1 < len(rows) else 0
            for column in range(rows.shape[1]):
                rows[new, column] = rows[old, column]
            rows[new, slot] = new_flags
            row_digests[new] = digest
            digest_table[place] = digest
            digest_numbers[place] = new
            spare_rows -= 1

        if new:
            row_uses[new] += 1
            table[position] = keys[index]
            numbers[position] = new
        else:
            growth -= 1
            _remove(table, numbers, 1, position)
        if old:
            row_uses[old] -= 1
            if not row_uses[old]:
                _remove(digest_table, digest_numbers, 1, _find(digest_table, row_digests[old]))
                spare_rows += 1
        else:
            growth += 1
    return len(keys), growth, spare_rows


@kernel
def sum_depths(table: Keys, numbers: Values, rows: Rows, credit: Credit, keys: Keys, depths: OutCredit) -> None:
    """Fills the first two rows of `depths`. The third counts the leading blocks that have any credit."""
    start = 0
    number = _row_number(table, numbers, keys[0]) if len(keys) else 0
    while number:
        # The blocks from `start` to `end` have the same row.
        end = start
        next_number = number
        while next_number == number:
            _look_ahead(table, numbers, 1, keys, end)
            end += 1
            next_number = _row_number(table, numbers, keys[end]) if end < len(keys) else 0
        for slot in range(min(depths.shape[1], rows.shape[1])):
            flags = rows[number, slot]
            # An engine reuses only an unbroken prefix, so nothing counts after the first block that an endpoint lacks.
            if flags and depths[2, slot] == start:
                depths[2, slot] = end
                depths[1, slot] += credit[1, flags] * (end - start)
                if depths[0, slot] == start:
                    depths[0, slot] += credit[0, flags] * (end - start)
        start = end
        number = next_number


# Section 3: `cache` and `blocks`. `rows` has the place in `entries` of each hash of the runs.


@helper
def _flags(entry: Any) -> int:
    """The entry's flags in `Holders`, which are one bit for each column of its copies."""
    flags = 0
    for column in range(STALE_COLUMN + 1):
        if entry["copies"][column]:
            flags |= 1 << column
    return flags


@kernel
def gather_single_blocks(
    runs: Runs,
    rows: Numbers,
    tokens: Values,
    entries: Entries,
    block_size: int,
    singles: OutNumbers,
    parents: OutStates,
    single_tokens: OutValues,
) -> int:
    """List the runs that add one block to a parent on the GPU, with that parent's state and the block's tokens.

    `singles` gets each run's place in that list, or -1. Returns the length of the list.
    """
    count = 0
    row_cursor = 0
    token_cursor = 0
    for index in range(len(runs)):
        run = runs[index]
        singles[index] = -1
        if run["has_parent"] and run["blocks"] == 1 and run["tokens"] == block_size and run["opaque_from"] < 0:
            parent = entries[rows[row_cursor]]
            if parent["copies"][_GPU_COLUMN]:
                singles[index] = count
                parents[count, 0] = parent["state"][0]
                parents[count, 1] = parent["state"][1]
                for offset in range(block_size):
                    single_tokens[count * block_size + offset] = tokens[token_cursor + offset]
                count += 1
        row_cursor += run["has_parent"] + run["blocks"]
        token_cursor += run["tokens"]
    return count


@helper
def _store(entry: Any, tier: int, age: int) -> None:
    copies = entry["copies"]
    if copies[tier] < _MAX_COPIES:
        copies[tier] += 1
    if tier == _GPU_COLUMN:
        copies[STALE_COLUMN] = 0
    entry["age"] = age


@helper
def _evict(entry: Any, tier: int) -> None:
    copies = entry["copies"]
    if copies[tier]:
        copies[tier] -= 1
        # If a copy is left, the engine may just have announced one block twice. So it is trimmed first.
        entry["age"] = 0
    elif tier == _GPU_COLUMN:
        copies[STALE_COLUMN] = 0


@kernel
def store_rows(rows: Numbers, tier: int, age: int, only_known: int, entries: OutEntries, stored: OutMask) -> int:
    """Add a copy of each block, and mark those on the GPU in `stored`. Returns how many were unknown and left out."""
    unknown = 0
    for row in rows:
        if only_known and not _flags(entries[row]):
            unknown += 1
        else:
            _store(entries[row], tier, age)
            stored[row] |= tier == _GPU_COLUMN
    return unknown


@kernel
def apply_runs(
    runs: Runs,
    followed: Mask,
    rows: Numbers,
    singles: Numbers,
    parents: States,
    states: States,
    age: int,
    entries: OutEntries,
    stored: OutMask,
    first: int,
    row_cursor: int,
    token_cursor: int,
) -> tuple[int, int, int]:
    """Apply removals, and the stores that `gather_single_blocks` listed, whose new `states` have been computed since.

    It stops at any other store, and returns that run with its first row and its first token.
    """
    for index in range(first, len(runs)):
        run = runs[index]
        if followed[index] and not run["stores"]:
            for offset in range(run["blocks"]):
                _evict(entries[rows[row_cursor + offset]], run["tier"])
        elif followed[index]:
            single = singles[index]
            if single < 0:
                return index, row_cursor, token_cursor
            # An earlier run may have evicted or replaced the parent since its state was gathered.
            parent = entries[rows[row_cursor]]
            same_state = parent["state"][0] == parents[single, 0] and parent["state"][1] == parents[single, 1]
            if not same_state or not parent["copies"][_GPU_COLUMN]:
                return index, row_cursor, token_cursor
            row = rows[row_cursor + 1]
            entries[row]["state"][0] = states[single, 0]
            entries[row]["state"][1] = states[single, 1]
            _store(entries[row], run["tier"], age)
            stored[row] |= run["tier"] == _GPU_COLUMN
        row_cursor += run["has_parent"] + run["blocks"]
        token_cursor += run["tokens"]
    return len(runs), row_cursor, token_cursor


@kernel
def list_changes(
    before: Entries, after: Entries, keep: OutMask, keys: OutKeys, was: OutFlags, flags: OutFlags
) -> tuple[int, int]:
    """List each block key whose flags change, with its old and new flags, and mark the entries to `keep`.

    Returns the length of the list, and the change in the number of entries that are on the GPU or stale.
    """
    gpu_or_stale = 1 << _GPU_COLUMN | 1 << STALE_COLUMN
    count = 0
    growth = 0
    # Keys are cleared before any is set, because a block may have been stored again under another engine hash.
    for index in range(len(before)):
        old = before[index]
        if _flags(old) and (not _flags(after[index]) or old["state"][0] != after[index]["state"][0]):
            keys[count] = old["state"][0] | np.uint64(1)
            was[count] = _flags(old)
            flags[count] = 0
            count += 1
    for index in range(len(before)):
        old_flags = _flags(before[index])
        new_flags = _flags(after[index])
        keep[index] = new_flags != 0
        growth += (new_flags & gpu_or_stale != 0) - (old_flags & gpu_or_stale != 0)
        if new_flags and (new_flags != old_flags or before[index]["state"][0] != after[index]["state"][0]):
            keys[count] = after[index]["state"][0] | np.uint64(1)
            was[count] = old_flags if before[index]["state"][0] == after[index]["state"][0] else 0
            flags[count] = new_flags
            count += 1
    return count, growth
