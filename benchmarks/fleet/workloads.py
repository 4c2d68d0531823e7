"""What is asked of the fleet: recorded traces, and generated prompts with known sharing."""

import gzip
import random
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from pathlib import Path
from typing import Annotated

import msgspec

_TRACE_BLOCK = 512
_BLOCK = 400  # Large, to be quick, and a divisor of the lengths in llm-d's shared-prefix benchmark.


@dataclass(frozen=True, slots=True)
class Call:
    blocks: list[int]  # One id for each whole block of the prompt. Equal ids mean an equal prefix up to there.
    length: int
    output: int
    headers: Mapping[str, str] = field(default_factory=dict)


Schedule = list[tuple[float, Call]]


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    block_size: int
    objective: float  # For the p90 time to first token, in seconds.
    schedule: Callable[[random.Random, int], Schedule]  # Of so many calls, at one a second on average.


class TraceError(Exception):
    pass


class _Row(msgspec.Struct):
    timestamp: float
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]


def trace(path: Path) -> Workload:
    """A Mooncake-format trace, gzipped or not. Raises TraceError."""
    every_row = _read(path)

    def schedule(rng: random.Random, requests: int) -> Schedule:
        rows = every_row[:requests]
        stamps = sorted({row.timestamp for row in rows})
        # Production traces are recorded in buckets of seconds, so each arrival is spread over its bucket.
        ends = dict(zip(stamps, [*stamps[1:], stamps[-1] + 1], strict=True))
        scale, ids, calls = len(rows) / (stamps[-1] + 1 - stamps[0]), dict[tuple[int, int | str], int](), []
        for row in rows:
            blocks, last = [], 0
            for name in row.hash_ids[: row.input_length // _TRACE_BLOCK]:
                blocks.append(last := ids.setdefault((last, name), len(ids) + 1))
            when = (rng.uniform(row.timestamp, ends[row.timestamp]) - stamps[0]) * scale
            calls.append((when, Call(blocks, max(row.input_length, 1), max(row.output_length, 1))))
        return sorted(calls, key=lambda call: call[0])

    return Workload(path.name.partition(".")[0], _TRACE_BLOCK, 5.0, schedule)


def _read(path: Path) -> list[_Row]:
    try:
        content = path.read_bytes()
        lines = (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).splitlines()
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            rows.append(row := msgspec.json.decode(line, type=_Row))
        except (msgspec.DecodeError, UnicodeError) as error:
            raise TraceError(f"{path}, line {number}: not a request in Mooncake's format: {error}") from None
        if len(row.hash_ids) < row.input_length // _TRACE_BLOCK:
            raise TraceError(f"{path}, line {number}: hash_ids needs an id for every {_TRACE_BLOCK} tokens")
    if not rows:
        raise TraceError(f"{path}: no requests")
    return rows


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
        Workload("150-prefixes", _BLOCK, 1.0, _prefixes(150, 1000)),
        Workload("hot-prefix", _BLOCK, 1.0, _prefixes(1, 300)),
        Workload("no-sharing", _BLOCK, 2.0, _unshared),
        Workload("agents", _BLOCK, 2.0, _agents),
    )
}
