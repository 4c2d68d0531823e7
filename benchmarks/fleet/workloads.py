"""What is asked of the fleet: recorded traces, and generated prompts with known sharing."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, count, islice
from pathlib import Path

from extproc.replay.bodies import BodyReader
from extproc.replay.formats import read_rows
from extproc.replay.trace import Call, Schedule, build_trace

_BLOCK = 400  # Large, to be quick, and a divisor of the lengths in llm-d's shared-prefix benchmark.


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    block_size: int
    schedule: Callable[[random.Random, int], Schedule]  # Of so many calls, at one a second on average.


def trace(path: Path) -> Workload:
    """Raises TraceError."""
    read = build_trace(str(path), read_rows(path, BodyReader(None).read))

    def schedule(rng: random.Random, requests: int) -> Schedule:
        """Each arrival moves by up to the mean gap, or all seeds would play the same arrivals."""
        return [(when + rng.random(), call) for when, call in read.schedule(rng, 1, requests)]

    return Workload(path.name.partition(".")[0], read.block_size, schedule)


def _prefixes(groups: int, output: int) -> Callable[[random.Random, int], Schedule]:
    """6,000 tokens of one of the groups, then 1,200 that are always new."""

    def schedule(rng: random.Random, requests: int) -> Schedule:
        ids = count(1)
        shared = [list(islice(ids, 6000 // _BLOCK)) for _ in range(groups)]
        prompts = [[*rng.choice(shared), *islice(ids, 1200 // _BLOCK)] for _ in range(requests)]
        return _poisson(rng, [Call(blocks, 7200, output) for blocks in prompts])

    return schedule


def _unshared(rng: random.Random, requests: int) -> Schedule:
    ids, lengths = count(1), [rng.randint(1000, 7000) for _ in range(requests)]
    return _poisson(rng, [Call(list(islice(ids, n // _BLOCK)), n, rng.randint(100, 500)) for n in lengths])


def _agents(rng: random.Random, requests: int) -> Schedule:
    """96 sessions at a time, each under one of four 4,000-token system prompts, for 15 turns on average."""
    ids, calls = count(1), []
    systems = [list(islice(ids, 4000 // _BLOCK)) for _ in range(4)]
    sessions = [(rng.choice(systems), 4000) for _ in range(96)]
    for _ in range(requests):
        blocks, length = sessions.pop(rng.randrange(48))  # Those that spoke last are still waiting for an answer.
        length, output = length + rng.randint(200, 2000), rng.randint(50, 350)
        blocks = [*blocks, *islice(ids, length // _BLOCK - len(blocks))]
        calls.append(Call(blocks, length, output))
        ended = rng.random() < 1 / 15 or length > 60_000
        sessions.append((rng.choice(systems), 4000) if ended else (blocks, length + output))
    return _poisson(rng, calls)


def _poisson(rng: random.Random, calls: list[Call]) -> Schedule:
    return list(zip(accumulate(rng.expovariate(1) for _ in calls), calls, strict=True))


GENERATED = {
    workload.name: workload
    for workload in (
        Workload("150-prefixes", _BLOCK, _prefixes(150, 1000)),
        Workload("hot-prefix", _BLOCK, _prefixes(1, 300)),
        Workload("no-sharing", _BLOCK, _unshared),
        Workload("agents", _BLOCK, _agents),
    )
}
