"""Three replicas that hold requests, before a simulated fleet that is offered half again what it can serve."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.fleet.workloads import GENERATED
from extproc.replay.router import Fleet
from extproc.replay.shipped import Kvpick
from extproc.replay.simulation import simulate, waits
from extproc.replay.trace import Call

WORKLOAD, ENGINES = GENERATED["150-prefixes"], 8
POLICY = partial(Kvpick, hold=True, replicas=3)
CAPACITY = 12.6  # Requests a second.
RATE = 1.5 * CAPACITY
REQUESTS = 1500
WARM_UP = 750  # Until about then the engines still have memory to fill, and serve more than they can sustain.


def overload(headers, seed=0):
    """`headers` makes those of the request with a given number."""
    schedule = WORKLOAD.schedule(random.Random(seed), REQUESTS)
    schedule = [(when / RATE, replace(call, headers=headers(number))) for number, (when, call) in enumerate(schedule)]
    return simulate(POLICY, schedule, Fleet(ENGINES, WORKLOAD.block_size), seed)


def p90_of_every_third(flights):
    return np.percentile(waits(flights[WARM_UP::3]), 90)


def test_a_high_priority_third_waits_under_a_quarter_as_long():
    equal = overload(lambda _: {})
    ranked = overload(lambda number: {} if number % 3 else {"x-llm-d-inference-objective": "high"})
    assert not any(flight.refused for flight in ranked[::3])
    assert p90_of_every_third(ranked) < p90_of_every_third(equal) / 4


@pytest.mark.parametrize("seed", [0, 4])
def test_a_flooding_tenant_leaves_another_its_fair_share(seed):
    """The modest tenant asks for a third of the traffic, which is half of the capacity: all of its share."""
    flights = overload(lambda number: {"x-llm-d-inference-fairness-id": "flood" if number % 3 else "modest"}, seed)
    start, end = flights[WARM_UP].arrived, flights[-1].arrived
    served, modest = (sum(start <= each.first_token < end for each in some) for some in (flights, flights[::3]))
    assert served < 0.8 * len(flights[WARM_UP:]), "the fleet was not overloaded"
    assert modest >= 0.95 * min(len(flights[WARM_UP::3]), served / 2)
    assert not any(flight.refused for flight in flights[::3])


def test_replicas_do_not_release_into_the_same_free_slot():
    """Each prompt fills the one engine's step, and all arrive before the first step ends."""
    queues = []

    def watched(*arguments):
        router = POLICY(*arguments)
        (engine,), submit = router.engines, router.engines[0].submit
        engine.submit = lambda flight: (queues.append(len(engine.waiting)), submit(flight))
        return router

    calls = [Call(list(range(100 * number, 100 * number + 25)), 10_000, 1) for number in range(1, 13)]
    flights = simulate(watched, [(number / 30, call) for number, call in enumerate(calls)], Fleet(1, 400), seed=0)
    assert not any(flight.refused for flight in flights)
    assert max(queues) == 0
