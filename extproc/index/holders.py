"""For each block key, which endpoints hold it and how we know.

A key maps to a row with one byte of flags for each endpoint. Rows are interned, and a prompt's blocks share a few of
them in long runs, so a lookup costs about the same for a thousand endpoints as for eight.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from extproc.index.table import Table
from extproc.types import Floats, Words

GPU, CPU, STORAGE, DOUBTED, HISTORY, INFERRED = 1, 2, 4, 8, 16, 32
RESIDENT = GPU | INFERRED

# The share of a block's computation that each kind of holding saves. An offloaded block must first be copied back.
_SAVES = {RESIDENT: 1.0, DOUBTED: 1.0, HISTORY: 1.0, CPU: 0.8, STORAGE: 0.3}
_WORTH = np.array(
    [
        [float(bool(flags & RESIDENT)) for flags in range(256)],
        [max((saves for flag, saves in _SAVES.items() if flags & flag), default=0.0) for flags in range(256)],
    ]
)


class Holders:
    def __init__(self) -> None:
        self._table = Table(np.uint32)
        self._rows = [b""]  # Row 0 is "nobody". Rows carry no trailing zeros, so the pool can grow.
        self._numbers = {b"": 0}
        self._uses = [0]
        self._unused: list[int] = []

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + sum(map(len, self._rows))

    def depths(self, keys: Words, width: int) -> Floats:
        """Leading blocks held by each of `width` slots: those on the GPU by events, and all kinds at their worth."""
        numbers = self._table.read(keys)[1]
        if not len(numbers) or not numbers[0]:
            return np.zeros((2, width))
        lasts = [*(numbers[1:] != numbers[:-1]).nonzero()[0].tolist(), len(numbers) - 1]  # Of each run.
        lengths = [last - previous for previous, last in pairwise([-1, *lasts])]
        rows = b"".join([self._rows[numbers.item(last)].ljust(width, b"\0") for last in lasts])
        worth = _WORTH.take(np.frombuffer(rows, np.uint8).reshape(-1, width), axis=1)
        worth *= np.logical_and.accumulate(worth > 0, axis=1)
        return np.asarray(lengths @ worth)

    def flags(self, keys: Words, slot: int) -> NDArray[np.uint8]:
        numbers, positions = np.unique(self._table.read(keys)[1], return_inverse=True)
        held = b"".join([self._rows[number][slot : slot + 1] or b"\0" for number in numbers.tolist()])
        return np.frombuffer(held, np.uint8)[positions]

    def assign(self, keys: Words, slot: int, mask: int, flags: NDArray[np.uint8] | int) -> None:
        """Set the `mask` bits of one endpoint's flags. Where a key is repeated, its last value counts."""
        if not len(keys):
            return
        keys, last = np.unique(keys[::-1], return_index=True)
        places, numbers = self._table.read(keys)
        wanted = flags if isinstance(flags, int) else flags[::-1][last]
        changes, positions, counts = np.unique(
            numbers.astype(np.int64) << 8 | wanted, return_inverse=True, return_counts=True
        )
        moves = list(zip(changes.tolist(), counts.tolist(), strict=True))
        targets = [self._use(self._edited(change >> 8, slot, mask, change & 255), count) for change, count in moves]
        for change, count in moves:
            self._release(change >> 8, count)
        numbers = np.array(targets, np.uint32)[positions]
        self._table.write(keys, places, numbers, numbers != 0)

    def _edited(self, number: int, slot: int, mask: int, flags: int) -> bytes:
        row = bytearray(self._rows[number].ljust(slot + 1, b"\0"))
        row[slot] = row[slot] & ~mask | flags
        return bytes(row.rstrip(b"\0"))

    def _use(self, row: bytes, count: int) -> int:
        if (number := self._numbers.get(row)) is None:
            if not self._unused:
                self._unused.append(len(self._rows))
                self._rows.append(b"")
                self._uses.append(0)
            number = self._numbers[row] = self._unused.pop()
            self._rows[number] = row
        self._uses[number] += count
        return number

    def _release(self, number: int, count: int) -> None:
        self._uses[number] -= count
        if number and not self._uses[number]:
            del self._numbers[self._rows[number]]
            self._rows[number] = b""
            self._unused.append(number)
