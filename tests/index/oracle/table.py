"""A hash table in numpy arrays, which is read and written many keys at a time.

The index holds millions of entries. A dict would take twice the memory, and would stall the event loop while it
resizes.

Keys are 64-bit, uniformly random and never zero, so they need no further hashing and zero can mark an empty position.
The table is an array of buckets with 16 positions each. The two 32-bit halves of a key select two candidate buckets,
and a new key goes into the emptier one. A lookup therefore compares exactly 32 positions, which numpy can do for many
keys at once, and a removal needs no tombstone.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from extproc.types import Words

Indices = NDArray[np.intp]

_BUCKET_SIZE = 16
_PLANNED_LOAD = 0.72
_MAX_LOAD = 0.8  # A little above this load, some keys find both of their buckets full.
_CHUNK_KEYS = 8192  # Keys are processed this many at a time, so that their buckets stay in the CPU's cache.


class Table:
    """Maps keys to values of one numpy dtype. To change it, `read` the keys and pass their positions to `write`."""

    def __init__(self, dtype: DTypeLike, expected: int = 0) -> None:
        """Start small, at a size from which repeated doubling gives just enough room for `expected` entries."""
        bucket_count = max(4, int(expected / _BUCKET_SIZE / _PLANNED_LOAD) + 1)
        while bucket_count > 64:
            bucket_count = (bucket_count + 1) // 2
        self._allocate(bucket_count, dtype)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + self._values.nbytes

    def read(self, keys: Words) -> tuple[Indices, NDArray[Any]]:
        """Returns the position of each key and a copy of its value. An absent key has position -1 and a zero value."""
        positions = np.full(len(keys), -1)
        if self._size:
            for start in range(0, len(keys), _CHUNK_KEYS):
                chunk = keys[start : start + _CHUNK_KEYS]
                candidates = self._candidate_buckets(chunk)
                matches = self._buckets.take(candidates, axis=0) == chunk[:, None, None]
                # Each hit is a flat index into `matches`, whose axes are key, candidate bucket and column.
                hits = matches.ravel().nonzero()[0]
                buckets = candidates.take(hits // _BUCKET_SIZE)
                columns = hits & (_BUCKET_SIZE - 1)
                positions[start + hits // (2 * _BUCKET_SIZE)] = buckets * _BUCKET_SIZE + columns
        return positions, self._values.take(positions)

    def write(self, keys: Words, positions: Indices, values: NDArray[Any], keep: NDArray[np.bool_]) -> None:
        """Store each value where `keep` is true, and remove the key where it is false.

        The keys must be distinct. `positions` must come from a `read` of these keys, with no write since then.
        """
        found = positions >= 0
        updated = found & keep
        self._values.put(positions[updated], values[updated])

        removed_positions = positions[found & ~keep]
        self._keys[removed_positions] = 0
        self._size -= len(removed_positions)

        added = keep & ~found
        new_keys = keys[added]
        new_values = values[added]
        while self._size + len(new_keys) > _MAX_LOAD * len(self._keys):
            self._double()
        for start in range(0, len(new_keys), _CHUNK_KEYS):
            self._insert(new_keys[start : start + _CHUNK_KEYS], new_values[start : start + _CHUNK_KEYS])

    def items(self) -> tuple[Words, NDArray[Any]]:
        """Returns copies of all keys and their values. This scans the whole table."""
        positions = np.flatnonzero(self._keys)
        return self._keys[positions], self._values.take(positions)

    def _allocate(self, bucket_count: int, dtype: DTypeLike) -> None:
        self._buckets = np.zeros((bucket_count, _BUCKET_SIZE), np.uint64)
        self._keys = self._buckets.ravel()  # This is a view of the same memory, indexed by position.
        # One extra value at the end always stays zero, so that position -1 reads as zero.
        self._values = np.zeros(bucket_count * _BUCKET_SIZE + 1, dtype)

    def _candidate_buckets(self, keys: Words) -> Indices:
        """Returns two bucket numbers for each key, by scaling each half of the key to the number of buckets."""
        halves = np.ascontiguousarray(keys).view(np.uint32).reshape(-1, 2)
        return (halves.astype(np.intp) * len(self._buckets)) >> 32

    def _insert(self, keys: Words, values: NDArray[Any]) -> None:
        """Put each new key in the first free position of the emptier of its two buckets."""
        while len(keys):
            candidates = self._candidate_buckets(keys)
            free = self._buckets.take(candidates, axis=0) == 0
            # A bucket's 16 booleans fill two words. Counting their bits is quicker than summing the booleans.
            free_in_word = np.bitwise_count(free.view(np.uint64))
            free_count = free_in_word[:, :, 0] + free_in_word[:, :, 1]
            each_key = np.arange(len(keys))
            emptier = (free_count[:, 1] > free_count[:, 0]).astype(np.intp)
            if not free_count[each_key, emptier].all():
                self._double()
                continue
            positions = candidates[each_key, emptier] * _BUCKET_SIZE + free[each_key, emptier].argmax(axis=1)
            # Keys that chose the same position overwrite each other. The overwritten ones try again in the next pass.
            self._keys[positions] = keys
            inserted = self._keys[positions] == keys
            self._values.put(positions[inserted], values[inserted])
            self._size += int(np.count_nonzero(inserted))
            keys = keys[~inserted]
            values = values[~inserted]

    def _double(self) -> None:
        """Double the table. Bucket b splits into 2b and 2b + 1, so each entry keeps its column and none can collide."""
        old_positions = np.flatnonzero(self._keys)
        keys = self._keys[old_positions]
        values = self._values.take(old_positions)
        self._allocate(2 * len(self._buckets), self._values.dtype)
        first, second = self._candidate_buckets(keys).T
        was_in_first = (first >> 1) == old_positions // _BUCKET_SIZE
        positions = np.where(was_in_first, first, second) * _BUCKET_SIZE + old_positions % _BUCKET_SIZE
        self._keys[positions] = keys
        self._values.put(positions, values)
