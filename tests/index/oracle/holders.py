"""The pool's table: for each block key, which endpoints hold the block and how we know.

A key maps to a row, which has one byte of flags for each endpoint slot. Equal rows are stored once, and the table holds
only the row's number. Consecutive blocks of a prompt are usually held by the same endpoints, so a prompt has only a few
distinct rows. A lookup works on those, and costs about the same for a thousand endpoints as for eight.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from extproc.types import Floats, Words
from tests.index.oracle.table import Table

# `BlockTable` writes these four flags.
GPU = 1  # Events report the block on the GPU.
CPU = 2  # Events report the block offloaded to CPU memory.
STORAGE = 4  # Events report the block offloaded to any other medium.
STALE = 8  # The block was on the GPU before events were lost, and may have been evicted since.
# `History` writes this flag.
HISTORY = 16  # A prompt with the block was routed to the endpoint, and no event has reported the block.
# `Anchors` writes this flag.
INFERRED = 32  # The block must be on the GPU, because it is an ancestor of a block that events report there.

RESIDENT = GPU | INFERRED

# The share of a block's prefill that each flag is expected to save. An offloaded block must first be copied back.
_SAVED_SHARE = {RESIDENT: 1.0, STALE: 1.0, HISTORY: 1.0, CPU: 0.8, STORAGE: 0.3}


def _best_saved_share(flags: int) -> float:
    return max((share for flag, share in _SAVED_SHARE.items() if flags & flag), default=0.0)


# What one block adds to each of the two results of `Holders.depths`, indexed by its byte of flags.
_CREDIT = np.array(
    [
        [1.0 if flags & RESIDENT else 0.0 for flags in range(256)],
        [_best_saved_share(flags) for flags in range(256)],
    ]
)


class Holders:
    """Maps each block key to the flags of every endpoint. A key that no endpoint holds has no entry."""

    def __init__(self) -> None:
        self._table = Table(np.uint32)  # Maps a block key to a row number.
        # Row 0 is empty, and is what an absent key reads as. Rows have no trailing zeros, so that they stay valid when
        # the pool grows.
        self._rows = [b""]
        self._row_numbers = {b"": 0}
        self._key_counts = [0]  # How many keys use each row.
        self._free_numbers: list[int] = []

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + sum(map(len, self._rows))

    def depths(self, keys: Words, width: int) -> Floats:
        """How many of a prompt's leading blocks each endpoint holds. Returns two rows, with `width` slots in each.

        The first row counts the blocks that are known to be on the GPU. The second is the expected saving: it also
        counts stale blocks and history, and offloaded blocks at a discount.
        """
        numbers = self._table.read(keys)[1]
        if not len(numbers) or not numbers[0]:
            return np.zeros((2, width))
        # Split the prompt into spans of consecutive blocks that have the same row.
        span_ends = (numbers[1:] != numbers[:-1]).nonzero()[0].tolist()
        span_ends.append(len(numbers) - 1)
        span_lengths = [end - previous_end for previous_end, end in pairwise([-1, *span_ends])]
        rows = b"".join([self._rows[numbers.item(end)].ljust(width, b"\0") for end in span_ends])
        flags = np.frombuffer(rows, np.uint8).reshape(-1, width)
        credit = _CREDIT.take(flags, axis=1)  # The axes are result row, span and slot.
        # An engine reuses only an unbroken prefix, so nothing counts after the first span that an endpoint lacks.
        credit *= np.logical_and.accumulate(credit > 0, axis=1)
        return np.asarray(span_lengths @ credit)

    def flags(self, keys: Words, slot: int) -> NDArray[np.uint8]:
        """One endpoint's flags for each key."""
        numbers, inverse = np.unique(self._table.read(keys)[1], return_inverse=True)
        flags = b"".join([self._rows[number][slot : slot + 1] or b"\0" for number in numbers.tolist()])
        return np.frombuffer(flags, np.uint8)[inverse]

    def assign(self, keys: Words, slot: int, mask: int, flags: NDArray[np.uint8] | int) -> None:
        """Replace the `mask` bits of one endpoint's flags for each key. If a key is repeated, its last value wins."""
        if not len(keys):
            return
        keys, last_occurrence = np.unique(keys[::-1], return_index=True)
        new_flags = flags if isinstance(flags, int) else flags[::-1][last_occurrence]
        positions, old_numbers = self._table.read(keys)

        # Many keys get the same edit, so each distinct edit is made once. An edit is packed into one integer, with the
        # old row number above the low byte and the new flags in it.
        packed = (old_numbers.astype(np.int64) << 8) | new_flags
        distinct, inverse, counts = np.unique(packed, return_inverse=True, return_counts=True)
        edits = list(zip(distinct.tolist(), counts.tolist(), strict=True))
        edited_numbers = []
        for edit, count in edits:
            row = self._edited_row(edit >> 8, slot, mask, edit & 255)
            edited_numbers.append(self._acquire_row(row, count))
        # Old rows are released last, so that none is freed while another edit still has to read it.
        for edit, count in edits:
            self._release_row(edit >> 8, count)

        new_numbers = np.array(edited_numbers, np.uint32)[inverse]
        self._table.write(keys, positions, new_numbers, keep=new_numbers != 0)

    def _edited_row(self, number: int, slot: int, mask: int, flags: int) -> bytes:
        row = bytearray(self._rows[number].ljust(slot + 1, b"\0"))
        row[slot] = (row[slot] & ~mask) | flags
        return bytes(row.rstrip(b"\0"))

    def _acquire_row(self, row: bytes, key_count: int) -> int:
        """Record that more keys use a row, which is added if it is new. Returns its number."""
        number = self._row_numbers.get(row)
        if number is None:
            if self._free_numbers:
                number = self._free_numbers.pop()
                self._rows[number] = row
            else:
                number = len(self._rows)
                self._rows.append(row)
                self._key_counts.append(0)
            self._row_numbers[row] = number
        self._key_counts[number] += key_count
        return number

    def _release_row(self, number: int, key_count: int) -> None:
        """Record that fewer keys use a row, and free it if none is left. Row 0 is never freed."""
        self._key_counts[number] -= key_count
        if number and not self._key_counts[number]:
            del self._row_numbers[self._rows[number]]
            self._rows[number] = b""
            self._free_numbers.append(number)
