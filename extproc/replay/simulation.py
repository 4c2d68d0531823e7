"""One run of one policy, and the search for the engines that it needs."""

import random
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from extproc.replay.baselines import BASELINES
from extproc.replay.engine import Flight
from extproc.replay.router import Fleet, Router
from extproc.replay.shipped import Kvpick
from extproc.replay.timeline import Timeline
from extproc.replay.trace import Schedule

Policy = Callable[[Fleet, Timeline, random.Random], Router]
OURS: dict[str, Policy] = {"kvpick": Kvpick, "kvpick-hold": partial(Kvpick, hold=True)}
POLICIES: dict[str, Policy] = {**OURS, **BASELINES}
MAX_ENGINES = 1024

_REFUSED_SECONDS = 120.0  # A refusal counts as twice the longest hold, so that refusing never pays.


class Result(NamedTuple):
    """The times are in seconds."""

    requests: int
    refused: int
    rate: float  # The requests a second that were really sent, which is fewer if sessions wait for slow answers.
    hit_rate: float
    ttft_mean: float
    ttft_p50: float
    ttft_p90: float
    ttft_p99: float
    seconds_per_output_token: float


def simulate(
    policy: Policy, schedule: Schedule, fleet: Fleet, seed: int, on_progress: Callable[[int], None] | None = None
) -> list[Flight]:
    """Returns what became of each call. `on_progress` gets the number that have ended."""
    timeline = Timeline()
    router = policy(fleet, timeline, random.Random(seed))
    flights = [Flight(call, when) for when, call in schedule]
    following: dict[Flight, Flight] = {}
    last_turns: dict[Hashable, Flight] = {}
    settled = 0

    def send(flight: Flight) -> None:
        router.expect(flight.arrived)
        timeline.at(flight.arrived, router.route, flight)

    def on_settled(flight: Flight) -> None:
        nonlocal settled
        settled += 1
        if on_progress:
            on_progress(settled)
        if turn := following.pop(flight, None):
            delay = turn.call.delay
            turn.arrived = max(turn.arrived, timeline.now) if delay is None else timeline.now + delay
            send(turn)

    router.on_settled = on_settled
    for flight in flights:
        session = flight.call.session
        if session is not None and session in last_turns:
            following[last_turns[session]] = flight
        else:
            send(flight)
        last_turns[session] = flight
    timeline.run(lambda: settled == len(flights))
    return flights


def waits(flights: list[Flight]) -> list[float]:
    return [_REFUSED_SECONDS if flight.refused else flight.first_token - flight.arrived for flight in flights]


def summarize(flights: list[Flight]) -> Result:
    seconds = waits(flights)
    served = [flight for flight in flights if not flight.refused]
    arrivals = [flight.arrived for flight in flights]
    span = max(arrivals) - min(arrivals)
    p50, p90, p99 = np.percentile(seconds, [50, 90, 99]).tolist()
    decoding = sum(flight.ended - flight.first_token for flight in served)
    return Result(
        requests=len(flights),
        refused=len(flights) - len(served),
        rate=(len(flights) - 1) / span if span else 0,
        hit_rate=sum(flight.cached for flight in served) / max(sum(flight.call.length for flight in served), 1),
        ttft_mean=float(np.mean(seconds)),
        ttft_p50=p50,
        ttft_p90=p90,
        ttft_p99=p99,
        seconds_per_output_token=decoding / max(sum(flight.call.output - 1 for flight in served), 1),
    )


def engines_needed(latency: Callable[[int], float], limit: float, guess: int) -> int | None:
    """The fewest engines with which `latency` is within the limit. None if more engines stop helping before that."""
    too_few = 0
    enough = guess
    while latency(enough) > limit:
        # An overloaded fleet's latency falls by at least a third when it doubles.
        is_idle = too_few and latency(enough) > 0.98 * latency(too_few)
        if is_idle or enough >= MAX_ENGINES:
            return None
        too_few = enough
        enough = min(2 * enough, MAX_ENGINES)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if latency(middle) <= limit:
            enough = middle
        else:
            too_few = middle
    return enough
