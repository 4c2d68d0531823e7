"""kvpick's mean time to first token over the best baseline's, simulated, for each workload, fleet and load."""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import show
from benchmarks.fleet.cells import VARIANTS, Setup, best_baseline, full_load, mean_ttft
from benchmarks.fleet.workloads import GENERATED, trace
from extproc.replay.rows import TraceError


def rows_of(options: argparse.Namespace, source: Path | str) -> list[list]:
    """Each row has the workload, the engines, the load, the rate, the best baseline, its TTFT and the ratios."""
    workload = trace(source) if isinstance(source, Path) else GENERATED[source]
    requests = options.trace_requests if isinstance(source, Path) else options.requests
    rows = []
    rate_for_an_engine = math.inf
    for engines in sorted(options.engines):
        setup = Setup(workload, engines, requests)
        # A trace may have too few sessions to fill a large fleet. The smaller fleet's rate is then scaled up.
        full = full_load(setup) or rate_for_an_engine * engines
        if full == math.inf:
            raise TraceError(f"{workload.name}: no rate fills {engines} engines; use more requests or fewer engines")
        rate_for_an_engine = full / engines
        for load in options.loads:
            best, name = best_baseline(setup, load * full, options.seeds)
            ratios = [mean_ttft(setup, each, load * full, options.seeds) / best for each in options.variants]
            rows.append([workload.name, engines, f"{load:.0%}", f"{load * full:.3g}", name, f"{best:.3f}", *ratios])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("--trace", type=Path, action="append", default=[], metavar="FILE", help="as for `kvpick replay`; repeatable")
    add("--generated", nargs="*", choices=GENERATED, default=list(GENERATED), help="default: all of them")
    add("--engines", type=int, nargs="+", default=[4, 16], help="default: %(default)s")
    add("--loads", type=float, nargs="+", default=[0.6, 0.9], help="default: %(default)s")
    add("--variants", nargs="+", choices=VARIANTS, default=["kvpick", "late-signals"], help="default: %(default)s")
    add("--seeds", type=int, default=3, help="default: %(default)s")
    add("--trace-requests", type=int, default=4000, help="from the start of each trace; default: %(default)s")
    add("--requests", type=int, default=2500, help="of each generated workload; default: %(default)s")
    options = parser.parse_args()
    if not options.trace and not options.generated:
        parser.error("give a trace or a generated workload")
    try:
        with ProcessPoolExecutor() as processes:
            tables = list(processes.map(partial(rows_of, options), [*options.trace, *options.generated]))
    except TraceError as error:
        raise SystemExit(str(error)) from None

    rows = [row for table in tables for row in table]
    columns = list(zip(*rows, strict=True))[-len(options.variants) :]
    rows += [[name, *[""] * 5, *map(of, columns)] for name, of in (("Worst", max), ("Geometric mean", geometric_mean))]
    header = ["Workload", "Engines", "Load", "Requests/s", "Best baseline", "Its mean TTFT, s", *options.variants]
    shown = [[f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    show("Mean time to first token over the best baseline's (simulated)", header, shown)


if __name__ == "__main__":
    main()
