"""Other routers' policies. Where a source leaves a choice, the baseline gets the better-informed one."""

import random
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from extproc.replay.engine import Flight, Run, leading
from extproc.replay.router import Fleet, Router
from extproc.replay.timeline import Timeline


class _Baseline(Router):
    def __init__(self, fleet: Fleet, timeline: Timeline, rng: random.Random) -> None:
        super().__init__(fleet, timeline, rng)
        self.all = range(fleet.engines)
        self.requests = [0] * fleet.engines
        self.prepare()

    def prepare(self) -> None:
        pass

    def choose(self, flight: Flight) -> int:
        raise NotImplementedError

    def route(self, flight: Flight) -> None:
        engine = self.choose(flight)
        self.requests[engine] += 1
        self.engines[engine].submit(flight)

    def ended(self, flight: Flight) -> None:
        super().ended(flight)
        self.requests[flight.engine] -= 1

    def least(self, costs: Sequence[float], among: Iterable[int] = ()) -> int:
        among = list(among) or self.all
        lowest = min(costs[engine] for engine in among)
        return self.rng.choice([engine for engine in among if costs[engine] == lowest])


class RoundRobin(_Baseline):
    turn = 0

    def choose(self, flight: Flight) -> int:
        self.turn += 1
        return self.turn % len(self.engines)


class LeastRequests(_Baseline):
    def choose(self, flight: Flight) -> int:
        return self.least(self.requests)


class SglangCacheAware(_Baseline):
    """The longest match in routing history, unless it is short or the load is far out of balance."""

    def prepare(self) -> None:
        self.history: list[set[int]] = [set() for _ in self.all]

    def choose(self, flight: Flight) -> int:
        call, most, fewest = flight.call, max(self.requests), min(self.requests)
        matched = [leading(call.blocks, history) for history in self.history]
        longest, balanced = max(matched), most - fewest <= 64 or most <= 1.5 * fewest
        sticks = balanced and longest * self.block_size > 0.3 * call.length
        engine = self.least(self.requests, [each for each in self.all if sticks and matched[each] == longest])
        self.history[engine].update(call.blocks)
        return engine


class _Indexed(_Baseline):
    """With an exact index: what events report, and the prompts in flight."""

    def prepare(self) -> None:
        self.reported: list[set[int]] = [set() for _ in self.all]
        self.active: list[Counter[int]] = [Counter() for _ in self.all]
        self.prefill = [0] * len(self.all)  # Uncached tokens of the requests that await a first token.
        self._charged: dict[Flight, int] = {}

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        raise NotImplementedError

    def choose(self, flight: Flight) -> int:
        call = flight.call
        matched = [leading(call.blocks, *known) for known in zip(self.reported, self.active, strict=True)]
        uncached = [call.length - blocks * self.block_size for blocks in matched]
        engine = self.rank(flight, matched, uncached)
        self.active[engine].update(call.blocks)
        self.prefill[engine] += uncached[engine]
        self._charged[flight] = uncached[engine]
        return engine

    def first_token(self, flight: Flight) -> None:
        self.prefill[flight.engine] -= self._charged.pop(flight)

    def ended(self, flight: Flight) -> None:
        super().ended(flight)
        active = self.active[flight.engine]
        for block in flight.call.blocks:
            if left := active.pop(block) - 1:
                active[block] = left

    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None:
        self.reported[engine].difference_update(removed)
        for _, blocks in stored:
            self.reported[engine].update(blocks)


class LlmdChart(_Indexed):
    """3 x prefix + 2 x queue + 2 x free memory. Its queue gauge counts arrivals at once, which a real one does not."""

    SCRAPE_SECONDS = 0.05

    def prepare(self) -> None:
        super().prepare()
        self._scrape()

    def expect(self, when: float) -> None:
        self.timeline.at(when - when % self.SCRAPE_SECONDS, self._scrape)  # No other scrape would be read.

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        most, blocks = max(self._waiting), max(len(flight.call.blocks), 1)
        spread = most - min(self._waiting) or 1
        terms = zip(matched, self._waiting, self._usage, strict=True)
        return self.least([2 * used - 3 * hit / blocks - 2 * (most - queue) / spread for hit, queue, used in terms])

    def _scrape(self) -> None:
        self._waiting = [len(engine.waiting) for engine in self.engines]
        self._usage = [engine.gauges[2] for engine in self.engines]


class LlmdAffinity(_Indexed):
    """The fewest tokens to compute, among endpoints with 80% of the prompt unless they are 18 seconds behind."""

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        costs = [queued + own for queued, own in zip(self.prefill, uncached, strict=True)]
        return self.least(costs, self.warm(flight, matched))

    def warm(self, flight: Flight, matched: list[int]) -> list[int]:
        load = self.prefill
        blocks = max(len(flight.call.blocks), 1)
        warm = [each for each in self.all if matched[each] / blocks >= 0.8]
        cold = [load[each] for each in self.all if each not in warm]
        if warm and cold and (min(load[each] for each in warm) - min(cold)) / 15_928 > 18:
            return []
        return warm


class LlmdAffinityByRequests(LlmdAffinity):
    """The fewest requests, among the same endpoints."""

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        return self.least(self.requests, self.warm(flight, matched))


class Dynamo(_Indexed):
    """The least prefill plus active blocks, this request's included."""

    PREFILL_SCALE = 1

    def prepare(self) -> None:
        super().prepare()
        self._tails = [0] * len(self.all)  # Past the last whole block. An engine's real, small blocks would hold them.

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        blocks, size = flight.call.blocks, self.block_size
        held = [(len(active) + len(blocks) - leading(blocks, active)) * size for active in self.active]
        terms = zip(self.prefill, uncached, held, self._tails, strict=True)
        engine = self.least([self.PREFILL_SCALE * (queued + own) + used + tail for queued, own, used, tail in terms])
        self._tails[engine] += flight.call.length % size
        return engine

    def ended(self, flight: Flight) -> None:
        super().ended(flight)
        self._tails[flight.engine] -= flight.call.length % self.block_size


class DynamoTuned(Dynamo):
    """With --router-prefill-load-scale 8."""

    PREFILL_SCALE = 8


class DynamoTwoTier(_Indexed):
    """The longest match if it is over half of the prompt and the load is in balance, and else the fewest requests."""

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        most = max(self.requests)
        fewest = min(self.requests)
        longest = max(matched)
        sticks = (most - fewest <= 32 or most <= 1.1 * fewest) and longest > len(flight.call.blocks) / 2
        return self.least(self.requests, [each for each in self.all if sticks and matched[each] == longest])


class _CountingDown(_Indexed):
    """Also knows the prefill that is still queued on each engine, which events count down."""

    def prepare(self) -> None:
        super().prepare()
        self.queued = [0] * len(self.all)
        self._left: list[dict[Flight, int]] = [{} for _ in self.all]

    def choose(self, flight: Flight) -> int:
        engine = super().choose(flight)
        self._left[engine][flight] = self._charged[flight]
        self.queued[engine] += self._charged[flight]
        return engine

    def first_token(self, flight: Flight) -> None:
        super().first_token(flight)
        self.queued[flight.engine] -= self._left[flight.engine].pop(flight)

    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None:
        super().events(engine, removed, stored)
        ends = {blocks[-1] for _, blocks in stored}
        left = self._left[engine]
        for flight, tokens in left.items() if ends else ():
            blocks = flight.call.blocks
            if flight.computed and not ends.isdisjoint(blocks[-tokens // self.block_size - 1 :]):
                left[flight] = min(
                    flight.call.length - leading(blocks, self.reported[engine]) * self.block_size, tokens
                )
                self.queued[engine] -= tokens - left[flight]


class LMetric(_CountingDown):
    """The least queued and uncached tokens, times one more than the requests."""

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        terms = zip(self.queued, uncached, self.requests, strict=True)
        return self.least([(queued + own) * (requests + 1) for queued, own, requests in terms])


class SMetric(_CountingDown):
    """A later turn stays with its longest match if that is soon enough. Otherwise it is like LMetric."""

    def prepare(self) -> None:
        super().prepare()
        self._prompts: dict[int, int] = {}  # The length of each earlier prompt, by its last block.
        self._rates: deque[float] = deque([self.fleet.model.prefill_rate], 64)
        self._ahead: dict[Flight, int] = {}

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        call = flight.call
        tokens = [queued + own for queued, own in zip(self.queued, uncached, strict=True)]
        engine = self.least([each * requests for each, requests in zip(tokens, self.requests, strict=True)])
        history = next((self._prompts[block] for block in reversed(call.blocks) if block in self._prompts), 0)
        if history and (longest := max(matched)) * self.block_size > history / 2:
            home = self.least(tokens, [each for each in self.all if matched[each] == longest])
            allowed = sorted(self._rates)[len(self._rates) * 9 // 10] * (1 + 62.5e-6 * call.length)
            if tokens[home] <= allowed or min(tokens) > allowed:
                engine = home
        if call.blocks:
            self._prompts[call.blocks[-1]] = call.length
        self._ahead[flight] = tokens[engine]
        return engine

    def first_token(self, flight: Flight) -> None:
        super().first_token(flight)
        self._rates.append(self._ahead.pop(flight) / (flight.first_token - flight.arrived))


BASELINES: dict[str, type[Router]] = {
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
    "llm-d-chart": LlmdChart,
    "llm-d-affinity": LlmdAffinity,
    "llm-d-requests": LlmdAffinityByRequests,
    "dynamo": Dynamo,
    "dynamo-tuned": DynamoTuned,
    "dynamo-two-tier": DynamoTwoTier,
    "sglang": SglangCacheAware,
    "lmetric": LMetric,
    "smetric": SMetric,
}
