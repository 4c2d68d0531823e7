"""A trace as the simulation needs it: calls with block ids of one size, and when each is sent."""

import math
import random
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, pairwise

from extproc.replay.rows import Row, TraceError

_MOONCAKE_BLOCK_SIZE = 512
_MAX_BLOCK_SIZE = 4096


@dataclass(frozen=True, slots=True)
class Call:
    blocks: list[int]  # One id for each whole block of the prompt. Equal ids mean an equal prefix up to there.
    length: int
    output: int
    headers: Mapping[str, str] = field(default_factory=dict)
    session: Hashable = None  # A call of a session is not sent before the answer to the one before it.
    delay: float | None = None  # If this is known, it is sent so long after that answer, whatever its own time.


Schedule = list[tuple[float, Call]]  # The calls of one session are in order.


@dataclass(frozen=True, slots=True)
class Trace:
    calls: list[Call]
    times: list[float | None]
    block_size: int

    @property
    def has_times(self) -> bool:
        return len({each for each in self.times if each is not None}) > 1

    def schedule(self, rng: random.Random, rate: float | None, requests: int | None = None) -> Schedule:
        """The first `requests` calls, at their own times or at this mean rate. With no times, they come at random."""
        calls = self.calls[:requests]
        known = [each for each in self.times[:requests] if each is not None]
        stamps = sorted(set(known))
        if len(stamps) < 2:
            return _at_random(rng, calls, rate or 1)
        gap = (stamps[-1] - stamps[0]) / (len(stamps) - 1)
        scale = len(calls) / (stamps[-1] + gap - stamps[0]) / rate if rate else 1
        # Some traces are recorded in buckets of seconds. Each arrival is then spread over its bucket.
        bucket = min(gap, _typical_gap(stamps)) if 2 * len(stamps) < len(known) else 0
        times = (0 if each is None else each - stamps[0] + bucket * rng.random() for each in self.times)
        return [(when * scale, call) for when, call in zip(times, calls, strict=False)]


def _typical_gap(stamps: list[float]) -> float:
    gaps = sorted(later - earlier for earlier, later in pairwise(stamps))
    return gaps[len(gaps) // 2] if gaps else 0


def _at_random(rng: random.Random, calls: list[Call], rate: float) -> Schedule:
    """Sessions begin at random, and so often that their calls come at this rate."""
    first_calls: dict[Hashable, int] = {}
    starts = [
        first_calls.setdefault(call.session, at) if call.session is not None else at for at, call in enumerate(calls)
    ]
    distinct = sorted(set(starts))
    times = dict(
        zip(distinct, accumulate(rng.expovariate(rate * len(distinct) / len(calls)) for _ in distinct), strict=True)
    )
    return [(times[start], call) for start, call in zip(starts, calls, strict=True)]


def build_trace(
    name: str, given: Iterable[Row], block_size: int | None = None, pool: str | None = None, sessions_wait: bool = True
) -> Trace:
    """`block_size` is for rows that state none. Raises TraceError."""
    rows = [row for row in given if not pool or row.pool == pool]
    if not rows:
        raise TraceError(f"{name}: there are no requests" + (f" of the pool {pool}" if pool else ""))
    if len(pools := {row.pool for row in rows if row.pool}) > 1:
        raise TraceError(f"{name}: it has the pools {', '.join(sorted(pools))}; choose one with --pool")
    unstated = [row for row in rows if row.ids is not None and not row.block_size]
    block_size = block_size or (_infer_block_size(name, unstated) if unstated else _MOONCAKE_BLOCK_SIZE)
    size = math.lcm(*{row.block_size or block_size for row in rows})
    if size > max(_MAX_BLOCK_SIZE, *(row.block_size or block_size for row in rows)):
        raise TraceError(f"{name}: its rows have block sizes that do not fit together")
    if all(row.seconds is not None for row in rows):
        rows.sort(key=lambda row: row.seconds or 0)  # A log may have its newest row first.
    _join_turns(rows)
    _check_times(rows)

    numbers: dict[tuple[Hashable, Hashable], int] = {}
    unique = count(1)
    calls = []
    for row in rows:
        blocks = list(islice(unique, row.length // size)) if row.ids is None else []
        before: Hashable = (row.scope,)
        for ids in _ids_of_whole_blocks(row, row.block_size or block_size, size):
            number = numbers.get((before, ids)) or numbers.setdefault((before, ids), next(unique))
            blocks.append(number)
            before = number
        row.ids = None  # This frees them, so that the file's ids and ours are never in memory together.
        waits = sessions_wait or row.seconds is None
        calls.append(
            Call(blocks, max(row.length, 1), max(row.output, 1), {}, row.session if waits else None, row.delay)
        )
    return Trace(calls, [row.seconds for row in rows], size)


def _ids_of_whole_blocks(row: Row, its_size: int, size: int) -> Sequence[Hashable]:
    if row.ids is None:
        return ()
    if not row.length // its_size <= len(row.ids) <= math.ceil(row.length / its_size):
        wanted = f"{row.length:,} tokens in blocks of {its_size} need {math.ceil(row.length / its_size):,} hash_ids"
        raise TraceError(f"{row.place}: {wanted}, and it has {len(row.ids):,}")
    step = size // its_size
    return row.ids[step - 1 : row.length // size * step : step]


def _join_turns(rows: list[Row]) -> None:
    """Give each turn that names its parent the session of the first turn."""
    first_turns: dict[Hashable, Hashable] = {}
    for row in rows:
        if row.parent is not None:
            row.session = first_turns.setdefault(row.session, first_turns.get(row.parent, row.session))


def _check_times(rows: list[Row]) -> None:
    """Either no row has a time, or each has one but for a session's later turns."""
    if any(row.seconds is not None for row in rows):
        sessions: set[Hashable] = set()
        for row in rows:
            if row.seconds is None and (row.session is None or row.session not in sessions):
                raise TraceError(f"{row.place}: it has no timestamp, and other rows do")
            sessions.add(row.session)


def _infer_block_size(name: str, rows: list[Row]) -> int:
    """A row has an id for each whole block, and may have one for a partial block. So each row limits the size."""
    least = 1
    most = _MAX_BLOCK_SIZE
    is_mooncake = True
    for row in rows:
        ids = len(row.ids or ())
        is_mooncake = is_mooncake and ids == math.ceil(row.length / _MOONCAKE_BLOCK_SIZE)
        least = max(least, row.length // (ids + 1) + 1)
        most = min(most, (row.length - 1) // (ids - 1)) if ids > 1 else most
        if least > most or (row.length and not ids and row is rows[-1] and not any(each.ids for each in rows)):
            cause = f"its {ids:,} hash_ids for {row.length:,} tokens fit no block size that the rows so far allow"
            raise TraceError(f"{row.place}: {cause}")
    powers = [2**power for power in range(_MAX_BLOCK_SIZE.bit_length()) if least <= 2**power <= most]
    if is_mooncake:
        return _MOONCAKE_BLOCK_SIZE
    if least == most or len(powers) == 1:
        return least if least == most else powers[0]
    raise TraceError(f"{name}: its blocks may have from {least} to {most} tokens; say how many with --block-size")
