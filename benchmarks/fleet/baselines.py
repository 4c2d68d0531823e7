"""Other routers' default policies. Where a source leaves a choice, the baseline gets the better-informed one."""

import random
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from benchmarks.fleet.engine import Flight, Run
from benchmarks.fleet.router import Router
from benchmarks.fleet.timeline import Timeline


class _Baseline(Router):
    def __init__(self, engines: int, block_size: int, timeline: Timeline, rng: random.Random) -> None:
        super().__init__(engines, block_size, timeline, rng)
        self.all = range(engines)
        self.requests = [0] * engines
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
        matched = [_leading(call.blocks, history) for history in self.history]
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
        matched = [_leading(call.blocks, *known) for known in zip(self.reported, self.active, strict=True)]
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
        load, blocks = self.prefill, max(len(flight.call.blocks), 1)
        warm = [each for each in self.all if matched[each] / blocks >= 0.8]
        cold = [load[each] for each in self.all if each not in warm]
        if warm and cold and (min(load[each] for each in warm) - min(cold)) / 15_928 > 18:
            warm = []
        return self.least([load[each] + uncached[each] for each in self.all], warm)


class Dynamo(_Indexed):
    """The least prefill plus active blocks, this request's included."""

    def prepare(self) -> None:
        super().prepare()
        self._tails = [0] * len(self.all)  # Past the last whole block. An engine's real, small blocks would hold them.

    def rank(self, flight: Flight, matched: list[int], uncached: list[int]) -> int:
        blocks, size = flight.call.blocks, self.block_size
        held = [(len(active) + len(blocks) - _leading(blocks, active)) * size for active in self.active]
        engine = self.least([sum(terms) for terms in zip(self.prefill, uncached, held, self._tails, strict=True)])
        self._tails[engine] += flight.call.length % size
        return engine

    def ended(self, flight: Flight) -> None:
        super().ended(flight)
        self._tails[flight.engine] -= flight.call.length % self.block_size


def _leading(blocks: list[int], known: Container[int], also: Container[int] = ()) -> int:
    for position, block in enumerate(blocks):
        if block not in known and block not in also:
            return position
    return len(blocks)


BASELINES: dict[str, type[Router]] = {
    "round robin": RoundRobin,
    "least requests": LeastRequests,
    "llm-d chart": LlmdChart,
    "llm-d affinity": LlmdAffinity,
    "Dynamo": Dynamo,
    "SGLang": SglangCacheAware,
}
