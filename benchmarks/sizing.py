"""Adds measured costs up to the processes that a pool needs. Its results are sums of parts, and were never run."""

import math
from typing import NamedTuple

from benchmarks.common import show

REPLICAS = 2
REQUESTS_PER_ENGINE = 1000 / 256  # This is a second, so 256 engines serve 1,000 requests a second.
BLOCKS_PER_REQUEST = 320  # Its 2,048 new and 512 generated tokens store 160 blocks, and evict as many.
CHUNKS_PER_REQUEST = 500
BUSY = 0.7  # No process is planned to be busier than this.


class Cost(NamedTuple):
    """Seconds of CPU in the router, and in all workers together."""

    router: float
    workers: float


class Costs(NamedTuple):
    request: Cost
    peer_request: Cost
    block: Cost
    chunk: Cost
    engine: Cost  # This is for each second of one engine, which covers its scrapes and snapshots.


def cores(costs: Costs, engines: int, response_bodies: bool, serving: int = REPLICAS) -> Cost:
    """The cores of one replica, when `serving` replicas share the requests evenly."""
    rate = engines * REQUESTS_PER_ENGINE
    own = rate / serving
    amounts = Costs(own, rate - own, rate * BLOCKS_PER_REQUEST, own * CHUNKS_PER_REQUEST * response_bodies, engines)
    return Cost(
        router=sum(amount * cost.router for amount, cost in zip(amounts, costs, strict=True)),
        workers=sum(amount * cost.workers for amount, cost in zip(amounts, costs, strict=True)),
    )


def show_costs(title: str, costs: Costs) -> None:
    names = ("A warm 8k turn", "A turn at another replica", "A block", "A streamed chunk", "An engine, each second")
    rows = [[name, *(f"{each * 1e6:,.1f}" for each in cost)] for name, cost in zip(names, costs, strict=True)]
    show(title, ["Work", "Router", "Workers"], rows)


def show_sizes(costs: Costs) -> None:
    rows = []
    for engines in (8, 16, 32, 64, 128, 256):
        row = [engines, f"{engines * REQUESTS_PER_ENGINE:,.0f}", f"{cores(costs, engines, False).router:.0%}"]
        for response_bodies in (False, True):
            need = cores(costs, engines, response_bodies)
            row += [f"{sum(need):.1f}", 0 if sum(need) <= BUSY else math.ceil(need.workers / BUSY)]
        rows.append(row)
    header = ["Engines", "Requests a second", "Router busy"]
    header += ["Bodies off: cores", "Workers", "Bodies on: cores", "Workers"]
    show(f"Each of {REPLICAS} replicas, as a sum of parts", header, rows)
    alone = cores(costs, 256, False, serving=1)
    print(
        f"\nAt 256 engines, a replica left alone needs {alone.router:.0%} of its router, and {alone.workers:.1f} cores."
    )
