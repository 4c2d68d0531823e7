"""The one cost, in tokens, and the choice of the cheapest endpoint.

    cost = (queued + uncached + attention + overflow + stall + decode + drawn + adapter) * crowding

The first four are the wait for the first token: the prompts ahead, this one, what long contexts add to both, and room
in the cache. `stall` charges avoidable recomputation once for each request that it would hold up; it is zero on an
idle endpoint, so a hot prefix spreads. `decode` is the output that the endpoint computes for others meanwhile. It
outlasts any queue, so on a busy pool a new conversation settles where there is lasting room, and not in a passing lull.
`crowding` grows with the requests on the endpoint and the memory they hold. For `drawn`, see `Chooser`.
"""

import random
from dataclasses import dataclass

import numpy as np

from extproc.load.capacity import Load
from extproc.types import Floats, Slots

_PREFIXES_KEPT = 4096
_DRAWN_SHARE = 1 / 32
_DOUBLING_CONTEXT = 32_768  # Where attention costs a token as much as the weights do: 30k to 55k in dense models.
_DECODE_STEPS = 256  # A fixed guess. Each endpoint's own estimate is noisy, and would move prefixes for nothing.
_USABLE_CACHE = 0.9  # Requests that pin more evict the prefixes of those to come.
_OVERFLOW_SHARE = 0.1  # For each request there, since a full engine also stops everything that arrives behind.


@dataclass(slots=True)
class Costs:
    """Each term for each candidate, in the order of `slots`."""

    slots: Slots
    prefix: int | None
    queued: Floats
    uncached: Floats
    attention: Floats
    overflow: Floats
    stall: Floats
    decode: Floats
    drawn: Floats
    adapter: Floats
    crowding: Floats
    total: Floats


class Chooser:
    """Remembers just enough to be fair when requests come one at a time and every endpoint is idle.

    Ties go to the endpoint picked longest ago. And a prefix that keeps drawing new work to the endpoints that hold it
    is charged a small share of that work, until it is worth computing on one more: otherwise every conversation would
    settle on the first endpoint to cache the system prompt, and the other caches would go unused. A conversation's
    own prefix draws only its next turn, so it is never moved by this.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._turns = np.zeros(0)
        self._turn = 0
        self._drawn: dict[int | None, float] = {}

    def add(self, slot: int) -> None:
        self._turns = np.pad(self._turns, (0, max(slot + 1 - len(self._turns), 0)))
        self._turns[slot] = -self._rng.random()  # So that replicas do not all rotate in step.

    def costs(
        self, slots: Slots, length: int, expected: Floats, prefix: int | None, prices: list[int] | None, load: Load
    ) -> Costs:
        """`prefix` names the longest part of the prompt that any endpoint holds, and `prices` are the adapter's."""
        requests, tokens, queued = load.requests[slots], load.tokens[slots], load.queued[slots]
        uncached = np.maximum(length - expected[slots], 1)
        own_attention = uncached * (length - uncached / 2) / _DOUBLING_CONTEXT
        attention = own_attention + load.pairs[slots] / _DOUBLING_CONTEXT
        room = (load.capacity * _USABLE_CACHE - load.memory - load.output)[slots]
        overflow = np.maximum(uncached - room, 0) * (1 + requests * _OVERFLOW_SHARE)
        work = uncached + own_attention
        avoidable = work - work.min()
        stall, decode = avoidable * requests, requests * _DECODE_STEPS
        drawn = ((avoidable == 0) & (requests == 0)) * (self._drawn.get(prefix, 0.0) * _DRAWN_SHARE)
        crowding = np.sqrt((requests + 1) * (tokens + length))
        adapter = np.array(prices, float) if prices else np.zeros(len(slots))
        total = (queued + uncached + attention + overflow + stall + decode + drawn + adapter) * crowding
        return Costs(
            slots, prefix, queued, uncached, attention, overflow, stall, decode, drawn, adapter, crowding, total
        )

    def cheapest(self, costs: Costs) -> int:
        """The winner's position among the candidates."""
        tied = np.flatnonzero(costs.total == costs.total.min())
        return int(tied[self._turns[costs.slots[tied]].argmin()])

    def picked(self, costs: Costs, position: int) -> None:
        self._turn += 1
        self._turns[costs.slots[position]] = self._turn
        drawn, uncached = self._drawn.pop(costs.prefix, 0.0), costs.uncached[position]
        if costs.prefix and uncached == costs.uncached.min() < costs.uncached.max():
            self._drawn[costs.prefix] = drawn + uncached
            if len(self._drawn) > _PREFIXES_KEPT:
                del self._drawn[next(iter(self._drawn))]
