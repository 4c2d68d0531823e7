"""The comparisons as SVG."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.fleet.baselines import BASELINES
from benchmarks.fleet.comparison import Comparison
from benchmarks.fleet.simulation import OURS

_LOADS = (0.5, 0.7, 0.9)
_COLORS = ("#bbbbbb", "#777777", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#0050a0")
_POLICIES = dict(zip((*BASELINES, *OURS), _COLORS, strict=True))


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def latency(comparison: Comparison, directory: Path) -> None:
    workload, engines, _ = comparison.setup
    axes = _axes(f"{workload.name}, {engines} engines (simulated)")
    for name, color in _POLICIES.items():
        means = [fmean(each.mean for each in comparison.loaded(name, load)) for load in _LOADS]
        axes.plot(_LOADS, means, "o-", label=name, color=color, linewidth=2.2 if name in OURS else 1.1, markersize=3)
    axes.set(xlabel=f"Load, as a share of {comparison.saturation:.1f} requests/s", yscale="log")
    axes.set(ylabel="Mean time to first token, s")
    axes.set_xticks(_LOADS, [f"{load:.0%}" for load in _LOADS])
    axes.locator_params(axis="y", subs=(1, 2, 5))
    axes.yaxis.set_major_formatter("{x:g}")
    _save(axes, directory / f"routing-{workload.name}.svg")


def rates(comparisons: Sequence[Comparison], directory: Path) -> None:
    axes, width = _axes("Highest rate within the latency objective (simulated)"), 1 / (len(_POLICIES) + 2)
    best = [each.best_baseline_rate for each in comparisons]
    for number, (name, color) in enumerate(_POLICIES.items()):
        shares = [fmean(each.highest_rates(name)) / rate for each, rate in zip(comparisons, best, strict=True)]
        offset = (number - (len(_POLICIES) - 1) / 2) * width
        axes.bar([at + offset for at in range(len(shares))], shares, width, label=name, color=color)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(best)), [each.setup.workload.name.replace("_", "\n") for each in comparisons])
    axes.set(ylabel="Against the best baseline")
    _save(axes, directory / "routing-rates.svg")


def _axes(title: str) -> Any:
    from matplotlib.figure import Figure  # Only plots need it.

    axes = Figure((8.5, 3.6), layout="constrained").subplots()
    axes.set(title=title, axisbelow=True)
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _save(axes: Any, path: Path) -> None:
    from matplotlib import rc_context

    axes.figure.legend(loc="outside right center", frameon=False)
    # Text as text keeps the file small. With no date and fixed ids, it changes only when the figures do.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "routing"}):
        axes.figure.savefig(path, metadata={"Date": None})
