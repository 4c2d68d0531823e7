"""One run of one policy, and the search for the highest rate that it sustains."""

import math
import random
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from benchmarks.fleet.baselines import BASELINES
from benchmarks.fleet.engine import Flight
from benchmarks.fleet.router import Router
from benchmarks.fleet.shipped import Kvpick
from benchmarks.fleet.timeline import Timeline
from benchmarks.fleet.workloads import Schedule, Workload

Policy = Callable[[int, int, Timeline, random.Random], Router]
OURS: dict[str, Policy] = {"kvpick": partial(Kvpick, hold=False), "kvpick, holding": partial(Kvpick, hold=True)}
REPLICATED: dict[str, Policy] = {f"{name}, 3 replicas": partial(ours, replicas=3) for name, ours in OURS.items()}
POLICIES: dict[str, Policy] = {**BASELINES, **OURS, **REPLICATED}
_REFUSED_SECONDS = 120.0  # What a refusal counts as, so that refusing never pays: twice the longest hold.
_WARM_UP = 0.1
_RATE_STEP = 1.04


class Setup(NamedTuple):
    workload: Workload
    engines: int
    requests: int


class Result(NamedTuple):
    """Times to first token in seconds, then the seconds for each later token and the share of prompt tokens cached."""

    mean: float
    p90: float
    p99: float
    per_token: float
    hit_rate: float


def simulate(policy: Policy, schedule: Schedule, block_size: int, engines: int, rate: float, seed: int) -> list[Flight]:
    timeline = Timeline()
    router = policy(engines, block_size, timeline, random.Random(seed))
    flights = [Flight(call, when / rate) for when, call in schedule]
    for flight in flights:
        router.expect(flight.arrived)
        timeline.at(flight.arrived, router.route, flight)
    timeline.run(lambda: router.settled == len(flights))
    return flights


def waits(flights: list[Flight]) -> list[float]:
    return [_REFUSED_SECONDS if flight.refused else flight.first_token - flight.arrived for flight in flights]


@cache
def measure(setup: Setup, policy: str, rate: float, seed: int) -> Result:
    flights = simulate(POLICIES[policy], _schedule(setup, seed), setup.workload.block_size, setup.engines, rate, seed)
    flights = flights[int(len(flights) * _WARM_UP) :]
    seconds, served = waits(flights), [flight for flight in flights if not flight.refused]
    decoding = sum(flight.ended - flight.first_token for flight in served)
    return Result(
        float(np.mean(seconds)),
        *np.percentile(seconds, [90, 99]).tolist(),
        decoding / max(sum(flight.call.output - 1 for flight in served), 1),
        sum(flight.cached for flight in served) / sum(flight.call.length for flight in served),
    )


def highest_rate(latency: Callable[[float], float], limit: float, guess: float) -> float:
    """Where `latency` crosses `limit`, interpolated between two rates 4% apart. Zero if no rate is low enough."""

    def at(rung: int) -> float:
        return latency(_RATE_STEP**rung)

    near = round(math.log(guess, _RATE_STEP))
    within = at(near) <= limit
    stride = 1 if within else -1
    while (at(near + stride) <= limit) == within:
        near, stride = near + stride, stride * 2
        if abs(stride) > 64:
            return math.inf if within else 0.0
    low, high = sorted((near, near + stride))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if at(middle) <= limit else (low, middle)
    return float(_RATE_STEP ** (low + math.log(limit / at(low)) / math.log(at(high) / at(low))))


@cache
def _schedule(setup: Setup, seed: int) -> Schedule:
    return setup.workload.schedule(random.Random(f"workload {seed}"), setup.requests)
