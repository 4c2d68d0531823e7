"""Works out how much of each mirrored prompt was cached somewhere in the pool, or would have been.

Two things speak for a hit, and the longer counts:

- An earlier mirrored prompt began in the same way, and a cache the size of all the engines' would still have it. The
  engines' real caches have less, because a router that ignores them fills them with copies.
- An engine has the blocks. This covers generated tokens, and prompts that were not mirrored to this replica.

The engine may announce a request's own blocks before its copy comes. So the second leaves out every block that was
stored lately. If an earlier request stored it, the first has it. The exception is an answer that this prompt repeats:
blocks that continue an earlier prompt from its end, are no more than it could generate, and stop short of this one's
end.
"""

import numpy as np
from cachetools import TTLCache

from extproc.index.prefix_index import Index
from extproc.load.capacity import Capacity
from extproc.scheduling.journal import Totals
from extproc.scheduling.pool import Pool
from extproc.telemetry.metrics import Metrics
from extproc.types import BlockKeys, Clock, Endpoint, EndpointSpec, RequestKeys, Words

_LATELY_SECONDS = 10.0  # A block counts as stored lately for one to two of these periods.
_MAX_ANSWER_TOKENS = 1024  # A longer run of new blocks may well be the first chunk of this request's own prefill.
_MAX_PROMPTS = 100_000
_UNKNOWN_CACHE_TOKENS = 500_000


class ShadowEstimate:
    def __init__(
        self, pool: Pool, index: Index, pooled: Index, capacity: Capacity, metrics: Metrics, clock: Clock
    ) -> None:
        """`pooled` is an empty index with the same secret."""
        self._pool = pool
        self._index = index
        self._capacity = capacity
        self._metrics = metrics
        self._clock = clock
        self._pooled = pooled
        self._whole_pool = Endpoint(EndpointSpec("", 0), 0)
        pooled.add(self._whole_pool)
        self._stored_lately: set[int] = set()
        self._stored_before_that: set[int] = set()
        # For the last block of each recent prompt, the most tokens that the prompt and its answer can have.
        self._prompt_ends: TTLCache[int, int] = TTLCache(_MAX_PROMPTS, 2 * _LATELY_SECONDS, clock)
        self._period_ends = clock() + _LATELY_SECONDS
        self._observed_at_start = (0.0, 0.0)
        self.totals = Totals()

    @property
    def observed(self) -> tuple[float, float]:
        """The prompt tokens that the engines have looked up, and found, since the first copy came."""
        queried, found = self._metrics.observed_totals
        queried_before, found_before = self._observed_at_start if self.totals.requests else (queried, found)
        return queried - queried_before, found - found_before

    def blocks_stored(self, keys: Words) -> None:
        self._stored_lately.update(keys.tolist())

    def add(self, keys: RequestKeys, max_tokens: int | None) -> list[BlockKeys]:
        """Count a mirrored request, and return the block keys of its prompts."""
        if not self.totals.requests:
            self._observed_at_start = self._metrics.observed_totals
            self._follow_cache_size()
        answer_tokens = min(max_tokens or _MAX_ANSWER_TOKENS, _MAX_ANSWER_TOKENS)
        prompts = self._pooled.block_keys(keys, self._pooled[self._whole_pool].block_size)
        would_have = self._pooled.overlap(keys).expected[:, 0].tolist()
        has = self._index.overlap(keys).cached.max(axis=1, initial=0).tolist()
        for prompt, pooled_tokens, real_tokens in zip(prompts, would_have, has, strict=True):
            if real_tokens > pooled_tokens and not self._repeats_an_answer(prompt, pooled_tokens, real_tokens):
                real_tokens = min(real_tokens, self._tokens_before_recent_blocks(prompt))
            if len(prompt.keys):
                self._prompt_ends[prompt.keys[-1]] = prompt.tokens + answer_tokens
            self.totals.available_tokens += int(max(pooled_tokens, real_tokens)) * keys.reads_cache
            self.totals.prompt_tokens += prompt.tokens
        self.totals.requests += 1
        self._pooled[self._whole_pool].remember([prompt.array() for prompt in prompts])
        return prompts

    def maintain(self) -> None:
        """Call this about once a second."""
        if self._clock() >= self._period_ends:
            self._period_ends = self._clock() + _LATELY_SECONDS
            self._stored_before_that = self._stored_lately
            self._stored_lately = set()
        self._follow_cache_size()
        self._pooled.maintain()

    def _repeats_an_answer(self, prompt: BlockKeys, pooled_tokens: float, real_tokens: float) -> bool:
        known = int(pooled_tokens) // prompt.block_size
        is_whole = real_tokens >= prompt.reusable * prompt.block_size
        return bool(known) and real_tokens <= self._prompt_ends.get(prompt.keys[known - 1], 0) and not is_whole

    def _tokens_before_recent_blocks(self, prompt: BlockKeys) -> int:
        is_recent = (key in self._stored_lately or key in self._stored_before_that for key in prompt.keys)
        return prompt.block_size * next((at for at, recent in enumerate(is_recent) if recent), len(prompt.keys))

    def _follow_cache_size(self) -> None:
        if len(self._pool):
            block_size = max(self._index[endpoint].block_size for endpoint in self._pool)
            sizes = self._capacity.load().capacity[self._pool.within(None)]
            tokens = int(np.where(np.isfinite(sizes), sizes, _UNKNOWN_CACHE_TOKENS).sum())
            self._pooled[self._whole_pool].describe(block_size, tokens // block_size)
            self._pooled.changed(self._whole_pool)
