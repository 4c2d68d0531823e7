"""KV events in the shapes that vLLM sends them, from engines whose full caches evict a block for each one stored."""

import random
from collections import deque

from tests.support.fleets import payload, removed, stored

CACHE_BLOCKS = 20_000


class Traffic:
    """With several cache groups, all but the last have a window. Each announces every block, which is the most."""

    def __init__(self, seed: int, groups: int = 1) -> None:
        window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 1024}
        self._groups = [window] * (groups - 1) + [{"kv_cache_spec_kind": "full_attention"}]
        self._rng, self._cached = random.Random(seed), deque()
        self._tails: deque[int] = deque(maxlen=32)
        self.blocks = 0  # Stored and removed.

    def prefill(self, blocks: int = 128) -> bytes:
        """A step that computes 2,048 new tokens of a prompt."""
        return self._batch(self._store(blocks, None))

    def decode(self, blocks: int = 2) -> bytes:
        """A step of 32 running requests, of which two complete a block."""
        return self._batch([event for _ in range(blocks) for event in self._store(1, self._tails.popleft())])

    def filled(self) -> list[bytes]:
        return [self.prefill() for _ in range(CACHE_BLOCKS // 128 + 1)]

    def _store(self, count: int, parent: int | None) -> list[dict]:
        hashes = [self._rng.getrandbits(64) for _ in range(count)]
        self._cached += hashes
        self._tails.append(hashes[-1])
        self.blocks += count
        tokens = self._rng.choices(range(128_000), k=16 * count)
        more = {"lora_id": None, "lora_name": None, "extra_keys": [None] * count}
        return [stored(tokens, hashes, parent, **more, **kind, group_idx=at) for at, kind in enumerate(self._groups)]

    def _batch(self, events: list[dict]) -> bytes:
        excess = max(len(self._cached) - CACHE_BLOCKS, 0)
        self.blocks += excess
        oldest = [self._cached.popleft() for _ in range(excess)]
        evicted = [removed([each], group_idx=group) for group in range(len(self._groups)) for each in oldest]
        return payload(*evicted, *events)
