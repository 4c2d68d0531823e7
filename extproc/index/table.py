"""A hash table in numpy arrays, which is read and written many keys at a time.

The index holds millions of entries, and a dict would take three times the memory.

Keys are 64-bit, uniformly random and never zero, so they need no further hashing and zero can mark an empty position.
The table uses linear probing, and a removal moves later keys back, so it needs no tombstone. It grows in small steps,
because memory matters more than the time of growing.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from extproc.index import kernels
from extproc.types import Words

_MIN_CAPACITY = 64
_GROWTH = 1.3
_PLANNED_LOAD = 0.7
_MAX_LOAD = 0.8
_MAX_PEAK_LOAD = 0.95  # One write may fill the table this far, since its removals usually make up for its additions.


class Table:
    """Maps keys to values of one numpy dtype, whose size must be a multiple of four bytes.

    A kernel may change `keys` and `words` directly, if its caller uses `reserve` before and updates `size` after.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._width = self._dtype.itemsize // 4
        self.keys = np.zeros(_MIN_CAPACITY, np.uint64)
        self.words = np.zeros(_MIN_CAPACITY * self._width, np.uint32)  # The values, in the form that kernels take.
        self.size = 0
        self.expected = 0  # If the final number of entries is known, growth stops at just enough room for them.

    def __len__(self) -> int:
        return self.size

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.words.nbytes

    def read(self, keys: Words) -> tuple[NDArray[np.bool_], NDArray[Any]]:
        """Returns whether each key is present, and a copy of its value. An absent key has a zero value."""
        found = np.empty(len(keys), bool)
        words = np.zeros(len(keys) * self._width, np.uint32)
        kernels.read(self.keys, self.words, self._width, keys, found, words)
        return found, np.frombuffer(words, self._dtype)

    def write(self, keys: Words, values: NDArray[Any], keep: NDArray[np.bool_]) -> None:
        """Store each value where `keep` is true, and remove the key where it is false."""
        self.reserve(int(np.count_nonzero(keep)))
        words = np.frombuffer(np.ascontiguousarray(values, self._dtype), np.uint32)
        self.size += kernels.write(self.keys, self.words, self._width, keys, words, keep)

    def items(self) -> tuple[Words, NDArray[Any]]:
        """Returns copies of all keys and their values. This scans the whole table."""
        positions = np.flatnonzero(self.keys != 0)
        return self.keys[positions], self.words.view(self._dtype).take(positions)

    def reserve(self, count: int) -> None:
        """Make room for `count` more keys."""
        capacity = len(self.keys)
        if self.size <= _MAX_LOAD * capacity and self.size + count <= _MAX_PEAK_LOAD * capacity:
            return
        needed = (self.size + count) / _MAX_LOAD
        wanted = max(needed, capacity * _GROWTH)
        planned = self.expected / _PLANNED_LOAD
        if needed <= planned <= wanted * _GROWTH:
            wanted = planned
        keys = np.zeros(int(wanted) + 1, np.uint64)
        words = np.zeros(len(keys) * self._width, np.uint32)
        kernels.write(keys, words, self._width, self.keys, self.words, np.broadcast_to(True, capacity))
        self.keys = keys
        self.words = words


def distinct(keys: Words) -> tuple[Words, NDArray[np.int64]]:
    """Returns each key once, and for each of `keys` its place among those. It is a quicker `np.unique`."""
    found = np.empty(len(keys), np.uint64)
    numbers = np.empty(len(keys), np.int64)
    count = kernels.number_distinct(keys, np.zeros(2 * len(keys), np.int64), found, numbers)
    return found[:count], numbers
