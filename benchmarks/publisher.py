"""KV events in the shapes that vLLM sends them, from engines whose full caches evict a block for each one stored."""

import random
from collections import deque

from tests.support.fleets import payload, removed, stored

CACHE_BLOCKS = 20_000


class Traffic:
    def __init__(self, seed: int) -> None:
        self._rng, self._cached = random.Random(seed), deque()
        self._tails: deque[int] = deque(maxlen=32)
        self.blocks = 0  # Stored and removed.

    def prefill(self, blocks: int = 128) -> bytes:
        """A step that computes 2,048 new tokens of a prompt."""
        return self._batch([self._store(blocks, None)])

    def decode(self, blocks: int = 2) -> bytes:
        """A step of 32 running requests, of which two complete a block."""
        return self._batch([self._store(1, self._tails.popleft()) for _ in range(blocks)])

    def filled(self) -> list[bytes]:
        return [self.prefill() for _ in range(CACHE_BLOCKS // 128 + 1)]

    def _store(self, count: int, parent: int | None) -> dict:
        hashes = [self._rng.getrandbits(64) for _ in range(count)]
        self._cached += hashes
        self._tails.append(hashes[-1])
        self.blocks += count
        tokens = self._rng.choices(range(128_000), k=16 * count)
        more = {"lora_id": None, "lora_name": None, "extra_keys": [None] * count, "group_idx": 0}
        return stored(tokens, hashes, parent, **more, kv_cache_spec_kind="full_attention")

    def _batch(self, events: list[dict]) -> bytes:
        excess = max(len(self._cached) - CACHE_BLOCKS, 0)
        self.blocks += excess
        evicted = [removed([self._cached.popleft()], group_idx=0) for _ in range(excess)]
        return payload(*evicted, *events)
