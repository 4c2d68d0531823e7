"""Compare routing policies on simulated engines, and print Markdown tables."""

import argparse
from pathlib import Path

from benchmarks.fleet import tables
from benchmarks.fleet.comparison import Comparison
from benchmarks.fleet.simulation import Setup
from benchmarks.fleet.workloads import GENERATED, trace


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("--trace", type=Path, action="append", default=[], metavar="FILE", help="in Mooncake's format; may be repeated")
    add("--generated", nargs="*", choices=GENERATED, default=list(GENERATED), help="default: all of them")
    add("--engines", type=_positive, default=8, help="default: %(default)s")
    add("--seeds", type=_positive, default=3, help="default: %(default)s")
    add("--trace-requests", type=_positive, default=4000, help="from the start of each trace; default: %(default)s")
    add("--requests", type=_positive, default=2500, help="of each generated workload; default: %(default)s")
    options = parser.parse_args()
    for path in options.trace:
        if not path.is_file():
            parser.error(f"{path} is not a file")

    setups = [Setup(trace(path), options.engines, options.trace_requests) for path in options.trace]
    setups += [Setup(GENERATED[name], options.engines, options.requests) for name in options.generated]
    comparisons = [Comparison(setup, range(options.seeds)) for setup in setups]
    for comparison in comparisons:
        tables.policies(comparison)
    tables.against_the_best(comparisons)
    tables.replicas(comparisons[: len(options.trace)] or comparisons)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    main()
