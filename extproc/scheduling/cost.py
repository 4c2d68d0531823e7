"""Scores each candidate endpoint with one cost, in tokens, and chooses the cheapest.

    (queued + uncached + attention + overflow + recompute_penalty + spread_penalty + adapter + second_prefill)
        * load_factor

The first four terms estimate the wait for the first token. The others estimate what the request does to other
requests. `Scorer._costs` explains each term where it is computed, and docs/architecture.md has the same in a table.
A new term also needs a field in `Costs` and a name in `diagnostics/explain.py`.
"""

import random
from collections import OrderedDict, deque

import numpy as np

from extproc.index.prefix_index import Index
from extproc.load.capacity import Capacity
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice, Costs, TokenizedRequest
from extproc.types import Endpoint, Floats, Overlap, RequestKeys, Slots

_DOUBLING_CONTEXT = 32_768  # At this position attention doubles a token's cost. Dense models range from 30k to 55k.
_USABLE_CACHE = 0.95  # Running requests that hold more than this share evict the prefixes of later ones.
_OVERFLOW_PER_REQUEST = 0.1
_LEAST_QUEUE_SHARE = 0.05  # A queue never counts as empty until the engine has shown that it is.
_RECOMPUTE_WHEN_FULL = 20  # In a full cache, an avoidable token counts this many times more.
_LONG_PREFILL = 16_384  # With this many avoidable tokens, each counts once more.
_RECENT_PICKS = 32
_POPULAR_PICKS = 4  # A prefix with fewer of the recent picks than this is not popular.
_UNUSED_ROUNDS = 8  # An endpoint is unused if the others have had this many picks each since its last one.
_SPREAD_SHARE = 1 / 16
_BRANCHING_SHARE = 0.5
_MAX_PREFIXES = 4096
_ADAPTER_LOAD_TOKENS = 1024  # Loading an adapter takes about as long as prefilling this much.
_ADAPTER_WAIT_TOKENS = 16_384  # With every LoRA slot in use, a request waits until another adapter's requests all end.


class LoadedAdapters:
    """Guesses which LoRA adapters each engine has loaded.

    An engine keeps idle adapters loaded, but its gauge shows only those in use. So this imitates its LRU.
    """

    def __init__(self) -> None:
        self._recent: dict[Endpoint, tuple[str, ...]] = {}

    def used(self, endpoint: Endpoint, *adapters: str) -> None:
        if limit := endpoint.metrics.max_adapters:
            others = [name for name in self._recent.get(endpoint, ()) if name not in adapters]
            self._recent[endpoint] = (*others, *adapters)[-limit:]

    def remove(self, endpoint: Endpoint) -> None:
        self._recent.pop(endpoint, None)

    def cost(self, endpoint: Endpoint, adapter: str) -> int:
        metrics = endpoint.metrics
        if metrics.max_adapters is None or adapter in metrics.active_adapters:
            return 0
        if len(metrics.active_adapters) >= metrics.max_adapters:
            return _ADAPTER_WAIT_TOKENS
        return 0 if adapter in self._recent.get(endpoint, ()) else _ADAPTER_LOAD_TOKENS


class Scorer:
    """Computes the costs. It also remembers enough of earlier picks to use every endpoint of an idle pool."""

    def __init__(
        self, pool: Pool, index: Index, capacity: Capacity, adapters: LoadedAdapters, rng: random.Random
    ) -> None:
        self._pool = pool
        self._index = index
        self._capacity = capacity
        self._adapters = adapters
        self._rng = rng
        self._picks = 0
        self._last_picked = np.zeros(0)  # For each slot, the value of `_picks` when it was last picked.
        self._recent_prefixes: deque[int | None] = deque(maxlen=_RECENT_PICKS - 1)
        # For each prefix, the uncached tokens of the requests that followed it since it last spread.
        self._attracted: OrderedDict[int | None, float] = OrderedDict()

    def add(self, endpoint: Endpoint) -> None:
        self._last_picked = np.pad(self._last_picked, (0, max(endpoint.slot + 1 - len(self._last_picked), 0)))
        # The first order is random, so that replicas do not all break ties towards the same endpoint.
        self._last_picked[endpoint.slot] = -self._rng.random()

    def cheapest(self, request: TokenizedRequest, overlap: Overlap, slots: Slots) -> Choice:
        """A tie goes to the endpoint that was picked longest ago."""
        costs = self._costs(request, overlap, slots)
        tied = (costs.total == _least(costs.total)).nonzero()[0]
        position = int(tied[self._last_picked[slots[tied]].argmin()])
        return Choice(request, overlap, costs, position, self._pool[slots[position]])

    def picked(self, choice: Choice) -> None:
        """Record a choice that was reserved, for ties and for the spread penalty."""
        costs = choice.costs
        self._picks += 1
        self._last_picked[choice.endpoint.slot] = self._picks
        self._recent_prefixes.append(costs.prefix)
        attracted = self._attracted.pop(costs.prefix, 0.0)
        uncached = choice.uncached
        # The count goes on only while the request follows the prefix and some candidate still lacks that prefix.
        if costs.prefix and uncached == _least(costs.uncached) < _most(costs.uncached):
            self._attracted[costs.prefix] = attracted + uncached
            if len(self._attracted) > _MAX_PREFIXES:
                self._attracted.popitem(last=False)

    def _costs(self, request: TokenizedRequest, overlap: Overlap, slots: Slots) -> Costs:
        load = self._capacity.load()
        length = float(request.keys.length or 1)
        requests = load.requests[slots]

        # The request waits for the prompts ahead of it, and then for the part of its own that is not cached.
        seen = load.queued[slots]
        queued = np.maximum(seen - self._capacity.unseen_progress()[slots], seen * _LEAST_QUEUE_SHARE)
        expected = overlap.expected[0] if len(overlap.expected) == 1 else overlap.expected.sum(axis=0)
        uncached = np.maximum(length - expected[slots], 1)

        # A token deep in a long prompt takes longer, because it attends to every token before it.
        own_attention = uncached * (length - uncached / 2) / _DOUBLING_CONTEXT
        attention = own_attention + load.attention_pairs[slots] * queued / (seen * _DOUBLING_CONTEXT + 1)

        # A request that does not fit in the cache waits for others to end, and it blocks those that arrive behind it.
        capacity = load.capacity[slots]
        memory = (load.memory + load.output)[slots]
        room = capacity * _USABLE_CACHE - memory
        overflow = np.maximum(uncached - room, 0) * (1 + requests * _OVERFLOW_PER_REQUEST)

        # Prefill that the best-cached endpoint would avoid delays the requests that come meanwhile, and more of them
        # come the longer it takes. Its blocks also evict other prefixes, which matters more the fuller the cache
        # is. With no size to judge that by, the number of requests stands for it.
        # A popular prefix is worth a copy, or one endpoint would take all of its requests.
        work = uncached + own_attention
        avoidable = work - _least(work)
        prefix = self._longest_prefix(request.keys, overlap, slots)
        fullness = _RECOMPUTE_WHEN_FULL * np.square(memory / capacity)
        if _most(capacity) == np.inf:
            fullness = np.where(capacity < np.inf, fullness, requests)
        recompute_penalty = avoidable * (
            0 if self._should_spread(prefix, avoidable) else 1 + avoidable / _LONG_PREFILL + fullness
        )
        # Prefill delays nobody on an idle endpoint that gets no requests, and the penalty would keep a new pod unused.
        unused_since = self._picks - _UNUSED_ROUNDS * len(slots)
        if _least(last_picked := self._last_picked[slots]) < unused_since:
            recompute_penalty[(last_picked < unused_since) & (requests == 0)] = 0

        # In an idle pool, every conversation would go to the first endpoint that cached the system prompt. So each
        # request that reuses a prefix adds a share of its uncached tokens to a penalty on the endpoints that hold it.
        # Once that exceeds the cost of recomputing the prefix, another endpoint takes a request and the penalty resets.
        # A conversation's own prefix is reused only by its next turn, so this never moves a conversation.
        spread_penalty = np.zeros(len(slots))
        if attracted := self._attracted.get(prefix):
            is_idle_holder = avoidable + requests == 0
            spread_penalty[is_idle_holder] = attracted * _SPREAD_SHARE

        adapter = np.zeros(len(slots))
        if request.adapter:
            adapter[:] = [self._adapters.cost(self._pool[slot], request.adapter) for slot in slots.tolist()]

        # An engine with windows or Mamba layers computes a shared prefix twice before it hits. So where it has not done
        # so once, a later request pays again, unless that one continues this prompt. The share stands for that chance.
        second_prefill = np.zeros(len(slots))
        if overlap.computed_once is not None and len(overlap.computed_once):
            once = overlap.computed_once.sum(axis=0)[slots]
            second_prefill = _BRANCHING_SHARE * np.maximum(once[once < np.inf].max(initial=0) - once, 0)

        # Every step of an engine slows down with the number of its requests and with the tokens that they hold.
        load_factor = np.sqrt((requests + 1) * (load.tokens[slots] + length))

        tokens = (
            queued + uncached + attention + overflow + recompute_penalty + spread_penalty + adapter + second_prefill
        )
        return Costs(
            slots=slots,
            prefix=prefix,
            queued=queued,
            uncached=uncached,
            attention=attention,
            overflow=overflow,
            recompute_penalty=recompute_penalty,
            spread_penalty=spread_penalty,
            adapter=adapter,
            second_prefill=second_prefill,
            load_factor=load_factor,
            total=tokens * load_factor,
        )

    def _should_spread(self, prefix: int | None, avoidable: Floats) -> bool:
        """Whether the prefix has a larger share of the recent requests than of the candidates."""
        picks = self._recent_prefixes.count(prefix) + 1 if prefix else 0
        if picks < _POPULAR_PICKS:
            return False
        return picks * len(avoidable) > _RECENT_PICKS * int(np.count_nonzero(avoidable == 0))

    def _longest_prefix(self, keys: RequestKeys, overlap: Overlap, slots: Slots) -> int | None:
        """The key of the last block of the first prompt that any candidate holds. It identifies that whole prefix."""
        if not keys.sequences:
            return None
        best = self._pool[slots[overlap.expected[0][slots].argmax()]]
        blocks = self._index.block_keys(keys, self._index[best].block_size)[0]
        held = min(int(overlap.expected[0, best.slot]) // blocks.block_size, len(blocks.keys))
        return blocks.keys[held - 1] if held else None


def _least(values: Floats) -> float:
    """On arrays as short as a pool, `min` and `max` take several times as long as `argmin` and `argmax`."""
    return values.item(values.argmin())


def _most(values: Floats) -> float:
    return values.item(values.argmax())
