"""Blocks that we routed to one endpoint and that its events never spoke of: an LRU that imitates its cache."""

import numpy as np

from extproc.index.holders import HISTORY, Holders
from extproc.index.table import Table
from extproc.types import Floats, Words

_TAIL_FIRST = 1e-8  # Seconds by which each block counts as older than its parent, as engines evict from the tail.


class History:
    def __init__(self, slot: int, holders: Holders) -> None:
        self._slot, self._holders = slot, holders
        self._table = Table(np.float64)
        self.revision = 0
        self._oldest = np.inf  # No entry was last used before this.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def record(self, keys: Words, now: float) -> None:
        self.revision += 1
        self.merge(keys, now - _TAIL_FIRST * np.arange(len(keys), dtype=np.float64))

    def merge(self, keys: Words, used: Floats) -> None:
        places, known = self._table.read(keys)
        used = np.where(places < 0, used, np.maximum(used, known))
        self._table.write(keys, places, used, np.ones(len(keys), bool))
        self._holders.assign(keys[places < 0], self._slot, HISTORY, HISTORY)
        self._oldest = used.min(initial=self._oldest)

    def items(self) -> tuple[Words, Floats]:
        return self._table.items()

    def forget(self, keys: Words) -> None:
        if self._table:
            keys = np.unique(keys)
            places, used = self._table.read(keys)
            self._table.write(keys, places, used, np.zeros(len(keys), bool))
            self._holders.assign(keys[places >= 0], self._slot, HISTORY, 0)

    def trim(self, limit: int) -> None:
        keys, used = self._table.items()
        if (excess := len(keys) - limit) > 0:
            self.forget(keys[np.argpartition(used, excess - 1)[:excess]])

    def expire(self, before: float) -> None:
        if self._oldest < before:
            keys, used = self._table.items()
            self.forget(keys[used < before])
            self._oldest = used[used >= before].min(initial=np.inf)
