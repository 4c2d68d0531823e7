"""Each policy's result on one workload, fleet and load. The baselines alone decide what full load is."""

import random
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from benchmarks.fleet.workloads import GENERATED, Workload
from extproc.replay.baselines import BASELINES
from extproc.replay.engine import EngineModel, Flight
from extproc.replay.router import Fleet
from extproc.replay.shipped import Kvpick
from extproc.replay.simulation import OURS, Result, simulate, summarize
from extproc.replay.trace import Schedule

# With late signals, kvpick gets no first token, and its events come 250 ms late.
VARIANTS = {**OURS, "late-signals": Kvpick, "3-replicas": partial(Kvpick, replicas=3)}
_WARM_UP = 0.1
_SATURATED_SECONDS = 10.0
_SATURATED_OVER_IDLE = 10
_IDLE_RATE = 0.002
_RATE_STEP = 1.04
_MAX_RUNGS = 256
# These are tried for full load. In turn, each is the last to give way on some workload.
_STRONGEST = ("llm-d-affinity", "lmetric", "smetric", "llm-d-requests", "dynamo-tuned")


class Setup(NamedTuple):
    workload: Workload
    engines: int
    requests: int


def measure(setup: Setup, policy: str, rate: float, seed: int) -> Result:
    return summarize(_flights(setup, policy, rate, seed))


def _flights(setup: Setup, policy: str, rate: float, seed: int) -> list[Flight]:
    fleet = Fleet(setup.engines, setup.workload.block_size)
    if policy == "late-signals":
        fleet = Fleet(fleet.engines, fleet.block_size, EngineModel(event_seconds=0.25), first_token=False)
    build = (BASELINES | VARIANTS)[policy]
    schedule = [(when / rate, call) for when, call in _schedule(setup.workload, setup.requests, seed)]
    flights = sorted(simulate(build, schedule, fleet, seed), key=lambda flight: flight.arrived)
    return flights[int(len(flights) * _WARM_UP) :]


def mean_ttft(setup: Setup, policy: str, rate: float, seeds: int) -> float:
    return fmean(measure(setup, policy, rate, seed).ttft_mean for seed in range(seeds))


def best_baseline(setup: Setup, rate: float, seeds: int) -> tuple[float, str]:
    """A baseline that takes twice as long as another with the first seed is not run with the rest."""
    first = {name: measure(setup, name, rate, 0).ttft_mean for name in BASELINES}
    close = [name for name in first if first[name] < 2 * min(first.values())]
    rest = {name: [measure(setup, name, rate, seed).ttft_mean for seed in range(1, seeds)] for name in close}
    return min((fmean([first[name], *rest[name]]), name) for name in close)


def full_load(setup: Setup) -> float | None:
    """The highest rate at which a baseline keeps its mean TTFT within 10 s, and ten times that of an idle fleet.

    A generated workload's last fifth must keep within that too, or a short run would hide a growing queue.
    """
    idle = measure(setup, _STRONGEST[0], _IDLE_RATE, 0).ttft_mean
    limit = min(_SATURATED_SECONDS, _SATURATED_OVER_IDLE * idle)

    @cache
    def is_within(policy: str, rung: float) -> bool:
        if rung >= _MAX_RUNGS:
            return False
        flights = _flights(setup, policy, _IDLE_RATE * _RATE_STEP ** (2 * rung), 0)
        parts = [flights, flights[-len(flights) // 5 :]] if setup.workload.name in GENERATED else [flights]
        return all(summarize(part).ttft_mean <= limit for part in parts)

    low = 0
    for policy in _STRONGEST:
        stride = 1 if low else _MAX_RUNGS // 2
        while is_within(policy, low + stride):
            low += stride
            stride *= 2
        while stride > 1:
            stride //= 2
            low += stride * is_within(policy, low + stride)
    if low >= _MAX_RUNGS - 1:
        return None
    return _IDLE_RATE * _RATE_STEP ** (2 * low + any(is_within(policy, low + 0.5) for policy in _STRONGEST[:2]))


@cache
def _schedule(workload: Workload, requests: int, seed: int) -> Schedule:
    return workload.schedule(random.Random(f"workload {seed}"), requests)
