"""The pool's table: for each block key, which endpoints hold the block and how we know.

A key maps to a row, which has one byte of flags for each endpoint slot. Equal rows are stored once, and the table holds
only the row's number. Consecutive blocks of a prompt are usually held by the same endpoints, so a prompt has only a few
distinct rows. A lookup works on those, and costs about the same for a thousand endpoints as for eight.

A row is found by its digest, which is the XOR of a 64-bit hash of each endpoint's flags. So changing one endpoint's
flags gives the new row's digest without reading the other endpoints'.
"""

import numpy as np
from numpy.typing import NDArray

from extproc.index import kernels
from extproc.index.table import Table
from extproc.types import Floats, Words

# `BlockTable` writes these four flags. Each is the bit for one column of the copies in `kernels.ENTRY`.
GPU = 1  # Events report the block on the GPU.
CPU = 2  # Events report the block offloaded to CPU memory.
STORAGE = 4  # Events report the block offloaded to any other medium.
STALE = 8  # The block was on the GPU before events were lost, and may have been evicted since.
# `History` writes these two flags.
HISTORY = 16  # A prompt with the block was routed to the endpoint, and no event has reported the block.
OFFLOADED = 64  # The block left the GPU of an engine whose offload tier publishes no events.
# `Anchors` writes this flag.
INFERRED = 32  # The block must be on the GPU, because it is an ancestor of a block that events report there.

RESIDENT = GPU | INFERRED

_INITIAL_ROWS = 16
_SLOT_STEP = 16  # Rows are widened by this many slots at a time.

# The share of a block's prefill that each flag is expected to save. An offloaded block must first be copied back.
_SAVED_SHARE = {RESIDENT: 1.0, STALE: 1.0, HISTORY: 1.0, CPU: 0.8, OFFLOADED: 0.7, STORAGE: 0.3}


def _best_saved_share(flags: int) -> float:
    return max((share for flag, share in _SAVED_SHARE.items() if flags & flag), default=0.0)


# What one block adds to each of the two results of `Holders.depths`, indexed by its byte of flags.
CREDIT = np.array(
    [
        [1.0 if flags & RESIDENT else 0.0 for flags in range(256)],
        [_best_saved_share(flags) for flags in range(256)],
    ]
)


class Holders:
    """Maps each block key to the flags of every endpoint. A key that no endpoint holds has no entry."""

    def __init__(self) -> None:
        self._table = Table(np.uint32)  # Maps a block key to a row number.
        self._rows = np.zeros((1, _SLOT_STEP), np.uint8)  # Row 0 is empty, and is what an absent key reads as.
        self._row_digests = np.zeros(1, np.uint64)
        self._row_uses = np.zeros(1, np.int64)  # How many keys use each row. A row that none uses is free.
        self._by_digest = Table(np.uint32)  # Maps a row's digest to its number.
        self._spare_rows = 0

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._rows.nbytes + self._by_digest.nbytes

    def depths(self, keys: Words, width: int) -> Floats:
        """How many of a prompt's leading blocks each endpoint holds. Returns two rows, with `width` slots in each.

        The first row counts the blocks that are known to be on the GPU. The second is the expected saving: it also
        counts stale blocks and history, and offloaded blocks at a discount.
        """
        depths = np.zeros((3, width))
        kernels.sum_depths(self._table.keys, self._table.words, self._rows, CREDIT, keys, depths)
        return depths[:2]

    def rows_of(self, keys: Words, width: int) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        """All rows, with at least `width` slots, and the number of each key's row."""
        self._widen(width - 1)
        return self._rows, self._table.read(keys)[1]

    def flags(self, keys: Words, slot: int) -> NDArray[np.uint8]:
        """One endpoint's flags for each key."""
        self._widen(slot)
        return np.asarray(self._rows[self._table.read(keys)[1], slot])

    def assign(self, keys: Words, slot: int, mask: int, flags: NDArray[np.uint8] | int) -> NDArray[np.uint8]:
        """Replace the `mask` bits of one endpoint's flags for each key, in order. Returns the old bits."""
        replaced = np.empty(len(keys), np.uint8)
        rest = replaced
        if isinstance(flags, int):
            flags = np.full(len(keys), flags, np.uint8)
        self._widen(slot)
        self._table.reserve(int(np.count_nonzero(flags)))
        while True:
            done, growth, spare_rows = kernels.assign_flags(
                self._table.keys,
                self._table.words,
                self._rows,
                self._row_digests,
                self._row_uses,
                self._by_digest.keys,
                self._by_digest.words,
                self._spare_rows,
                keys,
                slot,
                mask,
                flags,
                rest,
            )
            self._table.size += growth
            self._by_digest.size += self._spare_rows - spare_rows
            self._spare_rows = spare_rows
            if done == len(keys):
                return replaced
            rest = rest[done:]
            keys = keys[done:]
            flags = flags[done:]
            self._add_rows()

    def _widen(self, slot: int) -> None:
        if slot >= self._rows.shape[1]:
            width = (slot // _SLOT_STEP + 1) * _SLOT_STEP
            self._rows = np.pad(self._rows, ((0, 0), (0, width - self._rows.shape[1])))

    def _add_rows(self) -> None:
        count = max(len(self._rows) // 2, _INITIAL_ROWS)
        self._rows = np.pad(self._rows, ((0, count), (0, 0)))
        self._row_digests = np.pad(self._row_digests, (0, count))
        self._row_uses = np.pad(self._row_uses, (0, count))
        self._spare_rows += count * 7 // 8  # Some rows always stay free, so that the search for one is short.
        self._by_digest.reserve(count)


class FlagWriter:
    """Writes one table's flags for one endpoint, and counts the holders of a key that has several.

    Two engine hashes are *twins* if they have one key, because the engine hashed something that our keys leave out.
    Evicting one must not clear the key. Twins are rare, and show when a write replaces flags that were not its own.
    """

    def __init__(self, holders: Holders, slot: int, mask: int) -> None:
        self._holders = holders
        self._slot = slot
        self._mask = mask
        self._counts: dict[int, list[int]] = {}  # For each key with twins, how many entries have each flag.

    def write(self, keys: Words, was: NDArray[np.uint8], flags: NDArray[np.uint8]) -> None:
        """For each key, one entry's flags change from `was` to `flags`."""
        replaced = self._holders.assign(keys, self._slot, self._mask, flags)
        if not self._counts and replaced.tobytes() == was.tobytes():
            return
        listed = keys.tolist()
        twins = (self._counts.keys() & listed) | set(keys[replaced != was].tolist())
        if not twins:
            return
        for key, found, old, new in zip(listed, replaced.tolist(), was.tolist(), flags.tolist(), strict=True):
            if key in twins:
                counts = self._counts.get(key) or _bits(found)
                self._counts[key] = [
                    count + gain - loss for count, gain, loss in zip(counts, _bits(new), _bits(old), strict=True)
                ]
        merged = [sum(1 << bit for bit, count in enumerate(self._counts[key]) if count > 0) for key in twins]
        self._holders.assign(np.array(list(twins), np.uint64), self._slot, self._mask, np.array(merged, np.uint8))
        for key in twins:
            if max(self._counts[key]) <= 1:
                del self._counts[key]


def _bits(flags: int) -> list[int]:
    return [flags >> bit & 1 for bit in range(8)]
