"""A hash table in numpy arrays, read and written a batch of keys at a time.

Keys are uniformly random and never zero. Each has two candidate buckets, named by its two halves, so a lookup is
one gather and a removal needs no tombstone. A dict would take twice the memory and stall for long while it resizes.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from extproc.types import Slots, Words

_WIDTH = 16
_PLANNED_LOAD = 0.72
_MAX_LOAD = 0.8  # Two buckets of 16 begin to overflow a little above this.
_STRIDE = 8192  # Keys a step, so that the gathered buckets stay in the CPU's cache.


class Table:
    def __init__(self, dtype: DTypeLike, expected: int = 0) -> None:
        """Start small, at a size that doubling will take to just enough for `expected` entries."""
        buckets = max(4, int(expected / _WIDTH / _PLANNED_LOAD) + 1)
        while buckets > 64:
            buckets = (buckets + 1) // 2
        self._allocate(buckets, dtype)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + self._values.nbytes

    def read(self, keys: Words) -> tuple[Slots, NDArray[Any]]:
        """The place and a copy of the value of each key; -1 and zeros for one that is absent."""
        places = np.full(len(keys), -1)
        for start in range(0, len(keys) if self._size else 0, _STRIDE):
            some = keys[start : start + _STRIDE]
            buckets = self._buckets(some)
            hits = (self._rows.take(buckets, axis=0) == some[:, None, None]).ravel().nonzero()[0]
            places[start + hits // (2 * _WIDTH)] = buckets.take(hits // _WIDTH) * _WIDTH + (hits & _WIDTH - 1)
        return places, self._values.take(places)

    def write(self, keys: Words, places: Slots, values: NDArray[Any], keep: NDArray[np.bool_]) -> None:
        """Store the values of distinct keys, and remove those not to keep. `places` is from the latest `read`."""
        found = places >= 0
        update, gone, new = found & keep, places[found & ~keep], keep & ~found
        self._values.put(places[update], values[update])
        self._keys[gone] = 0
        self._size -= len(gone)
        keys, values = keys[new], values[new]
        while self._size + len(keys) > _MAX_LOAD * len(self._keys):
            self._double()
        for start in range(0, len(keys), _STRIDE):
            self._insert(keys[start : start + _STRIDE], values[start : start + _STRIDE])

    def items(self) -> tuple[Words, NDArray[Any]]:
        places = np.flatnonzero(self._keys)
        return self._keys[places], self._values.take(places)

    def _allocate(self, buckets: int, dtype: DTypeLike) -> None:
        self._rows = np.zeros((buckets, _WIDTH), np.uint64)
        self._keys = self._rows.ravel()
        self._values = np.zeros(buckets * _WIDTH + 1, dtype)  # The extra one stays zero: place -1 reads it.

    def _buckets(self, keys: Words) -> Slots:
        halves = np.ascontiguousarray(keys).view(np.uint32).reshape(-1, 2)
        return (halves.astype(np.intp) * len(self._rows)) >> 32

    def _insert(self, keys: Words, values: NDArray[Any]) -> None:
        while len(keys):
            buckets = self._buckets(keys)
            free = self._rows.take(buckets, axis=0) == 0
            room = np.bitwise_count(free.view(np.uint64))
            room = room[:, :, 0] + room[:, :, 1]
            each, side = np.arange(len(keys)), (room[:, 1] > room[:, 0]).astype(np.intp)
            if not room[each, side].all():
                self._double()
                continue
            places = buckets[each, side] * _WIDTH + free[each, side].argmax(axis=1)
            # Keys that chose the same place overwrite each other; the losers go round again.
            self._keys[places] = keys
            won = self._keys[places] == keys
            self._values.put(places[won], values[won])
            self._size += int(np.count_nonzero(won))
            keys, values = keys[~won], values[~won]

    def _double(self) -> None:
        """Bucket b splits into 2b and 2b + 1, so every entry keeps its column and none can collide."""
        old = np.flatnonzero(self._keys)
        keys, values = self._keys[old], self._values.take(old)
        self._allocate(2 * len(self._rows), self._values.dtype)
        first, second = self._buckets(keys).T
        places = np.where(first >> 1 == old // _WIDTH, first, second) * _WIDTH + old % _WIDTH
        self._keys[places] = keys
        self._values.put(places, values)
