"""Draws the runs of a replay. It needs matplotlib, which is in the `plots` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

_PANELS = {"ttft_mean": "Mean time to first token, s", "hit_rate": "Cache hit rate"}


def draw(runs: Sequence[dict[str, Any]], path: Path) -> None:
    """The file's suffix decides its format."""
    figure = Figure((10, 4), layout="constrained")
    figure.suptitle("Simulated")
    for axes, (field, label) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for number, policy in enumerate(dict.fromkeys(run["policy"] for run in runs)):
            points = sorted((run["engines"], run[field]) for run in runs if run["policy"] == policy)
            style = {"color": colormaps["tab20"](number), "linewidth": 2.5 if policy.startswith("kvpick") else 1}
            axes.plot(*zip(*points, strict=True), "o-", label=policy if field == "hit_rate" else None, **style)
        axes.set(xlabel="Engines", ylabel=label, yscale="log" if field == "ttft_mean" else "linear")
        axes.set_xticks(sorted({run["engines"] for run in runs}))
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
