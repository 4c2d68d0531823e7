"""The comparisons as Markdown."""

from collections.abc import Sequence
from statistics import fmean

from benchmarks.common import show
from benchmarks.fleet.baselines import BASELINES
from benchmarks.fleet.comparison import Comparison
from benchmarks.fleet.simulation import OURS


def policies(comparison: Comparison) -> None:
    rows: list[list[object]] = []
    for name in (*BASELINES, *OURS):
        *seconds, per_token, hit_rate = map(fmean, zip(*comparison.loaded(name), strict=True))
        cells = [*(f"{each:.2f}" for each in seconds), f"{per_token * 1000:.0f}", f"{hit_rate:.0%}"]
        rows.append([name, *cells, f"{fmean(comparison.highest_rates(name)):.1f}"])
    workload, engines, _ = comparison.setup
    title = f"{workload.name} (simulated): {engines} engines at 90% of {comparison.saturation:.1f} requests/s"
    header = ["Policy", "Mean TTFT, s", "p90", "p99", "ms a token", "Hit rate"]
    show(title, [*header, f"Highest rate with p90 under {workload.objective:g} s"], rows)


def against_the_best(comparisons: Sequence[Comparison]) -> None:
    rows: list[list[object]] = []
    for comparison in comparisons:
        figures = {name: _figures(comparison, name) for name in (*BASELINES, *OURS)}
        best = [
            choose((figures[name][column] for name in BASELINES), key=fmean)
            for column, choose in enumerate((min, min, max))
        ]
        rows += [[comparison.setup.workload.name, name, *map(_ratio, figures[name], best)] for name in OURS]
    title = "Against the best baseline for each measure (simulated), with the range over seeds"
    show(title, ["Workload", "Policy", "Mean TTFT at 90% load", "p99", "Highest rate"], rows)


def replicas(comparisons: Sequence[Comparison]) -> None:
    rows: list[list[object]] = []
    for comparison in comparisons:
        rows.append([comparison.setup.workload.name])
        for name in OURS:
            three, one = ([each.mean for each in comparison.loaded(policy)] for policy in (f"{name}, 3 replicas", name))
            rows[-1].append(_ratio(three, one))
    show("Mean TTFT at 90% load, three replicas against one (simulated)", ["Workload", *OURS], rows)


def _figures(comparison: Comparison, policy: str) -> list[list[float]]:
    results = comparison.loaded(policy)
    return [[each.mean for each in results], [each.p99 for each in results], comparison.highest_rates(policy)]


def _ratio(ours: list[float], theirs: list[float]) -> str:
    if not all(theirs):
        return "n/a"
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{fmean(ours) / fmean(theirs):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
