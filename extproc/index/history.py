"""Routing history: the blocks that were sent to one endpoint, and that its events have not reported.

History is what routing relies on when an engine publishes no events, or when a prompt's token ids are unknown. It
imitates the engine's LRU cache, on the assumption that the engine cached what it was sent.
"""

import numpy as np

from extproc.index.holders import HISTORY, Holders
from extproc.index.table import Table
from extproc.types import Floats, Words

# Each block counts as this many seconds older than its parent, because engines evict a prompt from its end.
_AGE_STEP_SECONDS = 1e-8


class History:
    """Maps block keys to the time of their last use, and keeps their flag in `Holders` up to date."""

    def __init__(self, slot: int, holders: Holders, flag: int = HISTORY) -> None:
        self._flag = flag
        self._slot = slot
        self._holders = holders
        self._table = Table(np.float64)
        self.revision = 0  # Rises with each `record`, which tells replication that there is something new to store.
        self._oldest = np.inf  # No entry is older than this time, so `expire` can usually skip its scan.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def record(self, keys: Words, now: float) -> None:
        """Mark distinct keys as just used. The later a key is in `keys`, the sooner it is evicted."""
        self.revision += 1
        self.merge(keys, now - _AGE_STEP_SECONDS * np.arange(len(keys), dtype=np.float64))

    def merge(self, keys: Words, used_at: Floats) -> None:
        """Add distinct keys with their times of last use. A key that is already known keeps the later time."""
        known, known_used_at = self._table.read(keys)
        used_at = np.where(known, np.maximum(used_at, known_used_at), used_at)
        self._table.write(keys, used_at, keep=np.ones(len(keys), bool))
        self._holders.assign(keys[~known], self._slot, self._flag, self._flag)
        self._oldest = used_at.min(initial=self._oldest)

    def items(self) -> tuple[Words, Floats]:
        """Returns every key, and the time of its last use."""
        return self._table.items()

    def forget(self, keys: Words) -> None:
        if not self._table:
            return
        known, used_at = self._table.read(keys)
        if known.any():
            self._table.write(keys, used_at, keep=np.zeros(len(keys), bool))
            self._holders.assign(keys[known], self._slot, self._flag, 0)

    def trim(self, limit: int) -> None:
        """Keep only the `limit` most recently used keys."""
        keys, used_at = self._table.items()
        excess = len(keys) - limit
        if excess > 0:
            oldest = np.argpartition(used_at, excess - 1)[:excess]
            self.forget(keys[oldest])

    def expire(self, before: float) -> None:
        """Forget the keys that were last used before the given time."""
        if self._oldest < before:
            keys, used_at = self._table.items()
            self.forget(keys[used_at < before])
            self._oldest = used_at[used_at >= before].min(initial=np.inf)
