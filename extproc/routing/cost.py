"""The one cost, in tokens, and the choice of the cheapest endpoint.

    cost = (queued + uncached + stall + drawn) * crowding

`queued + uncached` is the wait for the first token. `stall` charges avoidable recomputation once for each request
that it would hold up; it is zero on an idle endpoint, so a hot prefix spreads. `crowding` grows with the requests on
the endpoint and the memory they hold. `drawn` matters only between idle endpoints: see `Chooser`.
"""

import random
from dataclasses import dataclass

import numpy as np

from extproc.values import Clock, Floats, Slots

_DRAWN_HALF_LIFE = 60.0
_DRAWN_SHARE = 1 / 32


@dataclass(slots=True)
class Costs:
    """Each term for each candidate, in the order of `slots`."""

    slots: Slots
    queued: Floats
    uncached: Floats
    stall: Floats
    drawn: Floats
    crowding: Floats
    total: Floats


class Chooser:
    """Remembers just enough to be fair when requests come one at a time and every endpoint is idle.

    Ties go to the endpoint picked longest ago. And an endpoint that keeps winning on a shared prefix is charged a
    small share of the new tokens it has so drawn, until it is worth computing that prefix on another: otherwise every
    conversation would settle on the first endpoint to cache the system prompt, and the other caches would go unused.
    """

    def __init__(self, clock: Clock, rng: random.Random) -> None:
        self._clock, self._rng = clock, rng
        self._turns = np.zeros(0)
        self._turn = 0
        self._drawn = np.zeros(0)
        self._faded_at = clock()

    def add(self, slot: int) -> None:
        more = (0, max(slot + 1 - len(self._turns), 0))
        self._turns, self._drawn = np.pad(self._turns, more), np.pad(self._drawn, more)
        self._turns[slot] = -self._rng.random()  # So that replicas do not all rotate in step.
        self._drawn[slot] = 0

    def costs(self, slots: Slots, length: int, expected: Floats, load: Floats) -> Costs:
        requests, tokens, queued = load[:, slots]
        uncached = np.maximum(length - expected[slots], 1)
        stall = (uncached - uncached.min()) * requests
        drawn = np.zeros(len(slots))
        if (idle := requests == 0).any():
            recent = self._drawn[slots[idle]]
            # At most it cancels the endpoint's lead, so it never decides between endpoints that hold the same.
            drawn[idle] = np.minimum((recent - recent.min()) * _DRAWN_SHARE, uncached.max() - uncached[idle])
        crowding = np.sqrt((requests + 1) * (tokens + length))
        return Costs(slots, queued, uncached, stall, drawn, crowding, (queued + uncached + stall + drawn) * crowding)

    def cheapest(self, costs: Costs) -> int:
        """The winner's position among the candidates."""
        tied = np.flatnonzero(costs.total == costs.total.min())
        return int(tied[self._turns[costs.slots[tied]].argmin()])

    def picked(self, costs: Costs, position: int) -> None:
        slot, uncached = costs.slots[position], costs.uncached[position]
        self._turn += 1
        self._turns[slot] = self._turn
        if uncached < costs.uncached.max():
            self._drawn[slot] += uncached

    def fade(self) -> None:
        now = self._clock()
        self._drawn *= 0.5 ** ((now - self._faded_at) / _DRAWN_HALF_LIFE)
        self._faded_at = now
