"""Gives each data-parallel rank behind one HTTP port an endpoint of its own.

Discovery knows only ports. The engine's first answers show its ranks, and the endpoint that was discovered then stands
for the lowest one. It keeps its subscription and its name in Redis, which an older replica uses for the same rank.
"""

from collections.abc import Iterable
from dataclasses import replace

from extproc.scheduling.pool import Pool
from extproc.types import Endpoint, EndpointSpec

MAX_RANKS = 256


class RankedPool:
    """Stands between discovery and the pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._ranks: dict[EndpointSpec, tuple[int, ...]] = {}  # This has every discovered endpoint.

    def update(self, specs: Iterable[EndpointSpec]) -> None:
        self._ranks = {spec: self._ranks.get(spec, ()) for spec in specs}
        self._pool.update(each for spec, ranks in self._ranks.items() for each in (spec, *_further_ranks(spec, ranks)))

    def set_ranks(self, endpoint: Endpoint, ranks: tuple[int, ...]) -> None:
        """`ranks` is sorted, and has fewer than two entries for an ordinary engine."""
        ranks = ranks[:MAX_RANKS] if len(ranks) > 1 else ()
        if self._ranks.get(endpoint.spec, ranks) != ranks:
            self._ranks[endpoint.spec] = ranks
            endpoint.header_rank = ranks[0] if ranks else None
            self.update(list(self._ranks))


def _further_ranks(spec: EndpointSpec, ranks: tuple[int, ...]) -> Iterable[EndpointSpec]:
    for rank in ranks[1:]:
        offset = rank - ranks[0]
        events = spec.events_port and spec.events_port + offset
        replay = spec.replay_port and spec.replay_port + offset
        yield replace(spec, rank=rank, shares_port=True, events_port=events, replay_port=replay)
