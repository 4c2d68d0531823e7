"""Compare routing policies on simulated engines, and print Markdown tables."""

import argparse
from pathlib import Path

from benchmarks.fleet import plots, tables
from benchmarks.fleet.comparison import Comparison
from benchmarks.fleet.simulation import Setup
from benchmarks.fleet.workloads import GENERATED, TraceError, trace


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("--trace", type=Path, action="append", default=[], metavar="FILE", help="in Mooncake's format; may be repeated")
    add("--generated", nargs="*", choices=GENERATED, default=list(GENERATED), help="default: all of them")
    add("--engines", type=_positive, default=8, help="default: %(default)s")
    add("--seeds", type=_positive, default=3, help="default: %(default)s")
    add("--trace-requests", type=_positive, default=4000, help="from the start of each trace; default: %(default)s")
    add("--requests", type=_positive, default=2500, help="of each generated workload; default: %(default)s")
    add("--plot", type=Path, metavar="DIR", help="also write SVG plots there")
    options = parser.parse_args()
    if not options.trace and not options.generated:
        parser.error("give a trace or a generated workload")
    if options.plot and not plots.available():
        raise SystemExit("--plot needs matplotlib, which is in the bench extra")
    try:
        setups = [Setup(trace(path), options.engines, options.trace_requests) for path in options.trace]
        if options.plot:
            options.plot.mkdir(parents=True, exist_ok=True)
    except (TraceError, OSError) as error:
        raise SystemExit(str(error)) from None

    setups += [Setup(GENERATED[name], options.engines, options.requests) for name in options.generated]
    comparisons = [Comparison(setup, range(options.seeds)) for setup in setups]
    for comparison in comparisons:
        tables.policies(comparison)
    tables.against_the_best(comparisons)
    in_depth = comparisons[: len(options.trace)] or comparisons
    tables.replicas(in_depth)
    if options.plot:
        for comparison in in_depth:
            plots.latency(comparison, options.plot)
        plots.rates(comparisons, options.plot)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


if __name__ == "__main__":
    main()
