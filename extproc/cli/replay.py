"""`kvpick replay` plays a trace against simulated engines, and prints what each routing policy would give."""

import functools
import importlib.util
import json
import random
import re
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from extproc.cli import admin_client, terminal
from extproc.cli.serve import ParsedType
from extproc.settings import parsers

if TYPE_CHECKING:
    from rich.progress import Progress

    from extproc.replay.simulation import Result

_MAX_ENGINES = 1024
_PROGRESS_STEP = 100
_ESTIMATED = {"cache_tokens": "--cache-tokens", "prefill_rate": "--prefill-rate", "step_seconds": "--step-time"}


def _positive(text: str) -> float:
    if not 1e-6 <= (value := float(text)) <= 1e9:
        raise ValueError(f"{text!r} is not a positive number")
    return value


_POSITIVE = ParsedType(_positive)


def _fleet_sizes(text: str) -> list[int]:
    sizes = [parsers.count(piece) for piece in re.split(r"[,;\s]+", text.strip()) if piece]
    if not sizes or not all(1 <= size <= _MAX_ENGINES for size in sizes):
        raise ValueError(f"give numbers from 1 to {_MAX_ENGINES}, such as 8,16")
    return list(dict.fromkeys(sizes))


def _objective(text: str) -> tuple[str, float]:
    if not (match := re.fullmatch(r"\s*(mean|p50|p90|p99)\s*(?:<=?|=|:|under)?\s*(.+)", text.lower())):
        raise ValueError(f"{text!r} is not like p90=2s, with mean, p50, p90 or p99")
    return match[1], parsers.duration(match[2])


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--engines", type=ParsedType(_fleet_sizes), default="8", metavar="N,N", help="Fleet sizes. Default: 8.")
@click.option("--rate", type=_POSITIVE, metavar="R", help="Rescale arrivals to R a second. Default: the trace's times.")
@click.option("--policy", "policies", multiple=True, metavar="NAME", help="Repeatable. Default: all of them.")
@click.option("--objective", type=ParsedType(_objective), metavar="p90=2s", help="Find the engines that this needs.")
@click.option("--seed", type=int, default=0, metavar="N", help="The seed for ties and arrival times. Default: 0.")
@click.option("--block-size", type=click.IntRange(1), metavar="N", help="The tokens for each id. Default: inferred.")
@click.option("--tokenizer", metavar="NAME_OR_DIR", help="For a log of request bodies. Default: the requests' model.")
@click.option("--pool", metavar="NAME", help="Play only this pool's rows of a recorded trace.")
@click.option("--sessions-wait/--no-sessions-wait", default=True, help="Whether a turn waits for the answer before it.")
@click.option("--engine-metrics", metavar="URL_OR_FILE", help="Estimate the next three from an engine's /metrics.")
@click.option("--cache-tokens", type=click.IntRange(1), metavar="N", help="Each engine's KV cache. Default: 307200.")
@click.option("--prefill-rate", type=_POSITIVE, metavar="N", help="Prompt tokens a second. Default: 18182.")
@click.option("--step-time", type=ParsedType(parsers.duration), metavar="TIME", help="A decode step. Default: 12ms.")
@click.option("--event-delay", type=ParsedType(parsers.duration), metavar="TIME", help="Of KV events. Default: 15ms.")
@click.option("--first-token/--no-first-token", default=True, help="Whether the gateway shows kvpick first tokens.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Draw to an SVG or PNG.")
@admin_client.json_option
def replay(files: tuple[Path, ...], policies: tuple[str, ...], plot: Path | None, as_json: bool, **flags: Any) -> None:
    """Simulate a trace with kvpick and with other routers' policies.

    Each of FILES is a trace from --record-trace, a trace of Mooncake, Dynamo, Qwen-Bailian, kv-cache-tester or Azure, a
    log of OpenAI request bodies, or a folder of such files. Every result is simulated.
    """
    from extproc.replay.rows import TraceError
    from extproc.replay.simulation import POLICIES

    names = list(dict.fromkeys(name.strip().lower() for given in policies for name in given.split(",")))
    if unknown := [name for name in names if name not in POLICIES]:
        raise click.UsageError(f"there is no policy {unknown[0]!r}; choose from {', '.join(POLICIES)}")
    if plot and (plot.suffix.lower() not in (".svg", ".png", ".pdf") or not plot.parent.is_dir()):
        raise click.UsageError("--plot must name an .svg, .png or .pdf file in a folder that exists")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib; install kvpick[plots]")
    try:
        with _progress_bar() as progress:
            report = _run(files, names or list(POLICIES), flags, progress)
    except TraceError as error:
        raise click.ClickException(terminal.printable(str(error))) from None
    if as_json:
        click.echo(json.dumps(report))
    else:
        _show(report)
    if plot:
        from extproc.replay.plots import draw

        draw(report["runs"], plot)


def _progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def _run(files: tuple[Path, ...], policies: list[str], flags: dict[str, Any], progress: "Progress") -> dict[str, Any]:
    from extproc.replay import calibration, simulation
    from extproc.replay.bodies import BodyReader
    from extproc.replay.engine import EngineModel
    from extproc.replay.formats import read_rows
    from extproc.replay.router import Fleet
    from extproc.replay.trace import build_trace

    fields: dict[str, Any] = calibration.estimate(flags["engine_metrics"]) if flags["engine_metrics"] else {}
    estimated = sorted(fields)
    given = {"cache_tokens": "cache_tokens", "prefill_rate": "prefill_rate"}
    given |= {"step_seconds": "step_time", "event_seconds": "event_delay"}
    fields |= {field: flags[flag] for field, flag in given.items() if flags[flag] is not None}
    model = EngineModel(**fields)

    bar = progress.add_task("Reading", total=None)
    read_body = BodyReader(flags["tokenizer"]).read
    rows = chain.from_iterable(read_rows(path, read_body) for path in files)
    trace = build_trace(", ".join(map(str, files)), rows, flags["block_size"], flags["pool"], flags["sessions_wait"])
    schedule = trace.schedule(random.Random(flags["seed"]), flags["rate"])

    def on_progress(ended: int) -> None:
        if not ended % _PROGRESS_STEP:
            progress.update(bar, completed=ended)

    @functools.cache
    def run(policy: str, engines: int) -> "Result":
        progress.reset(bar, total=len(schedule), description=f"Simulating {policy} on {engines} engines")
        fleet = Fleet(engines, trace.block_size, model, flags["first_token"])
        flights = simulation.simulate(simulation.POLICIES[policy], schedule, fleet, flags["seed"], on_progress)
        return simulation.summarize(flights)

    sizes = flags["engines"]
    report = {
        "simulated": True,
        "block_size": trace.block_size,
        "has_times": trace.has_times,
        "longer_than_cache": sum(call.length + call.output > model.cache_tokens for call in trace.calls),
        "engine": asdict(model) | {"estimated": estimated, "defaults": sorted(given.keys() - fields.keys())},
        "runs": [{"policy": name, "engines": size, **run(name, size)._asdict()} for size in sizes for name in policies],
    }
    if flags["objective"]:
        measure, limit = flags["objective"]

        def latency_of(policy: str) -> Callable[[int], float]:
            return lambda engines: getattr(run(policy, engines), f"ttft_{measure}")

        needed = {name: simulation.engines_needed(latency_of(name), limit, sizes[0]) for name in policies}
        report |= {"objective": {"measure": measure, "seconds": limit}, "engines_needed": needed}
    return report


def _show(report: dict[str, Any]) -> None:
    console = terminal.console()
    engine = report["engine"]
    first = report["runs"][0]
    console.print(f"Simulated: {first['requests']:,} requests, in blocks of {report['block_size']} tokens.")
    console.print(
        f"Each engine caches {engine['cache_tokens']:,} tokens, prefills {engine['prefill_rate']:,.0f} a second, and "
        f"takes {engine['step_seconds'] * 1000:.3g} ms a step."
    )
    if engine["estimated"] and (missing := [name for field, name in _ESTIMATED.items() if field in engine["defaults"]]):
        console.print(f"The engine's metrics do not give {' or '.join(missing)}, so the default is used.")
    if count := report["longer_than_cache"]:
        console.print(f"{count:,} requests exceed an engine's cache. Here each runs alone, but vLLM would refuse it.")
    if not report["has_times"]:
        console.print("The trace has no distinct times, so requests come at random: at --rate, or else one a second.")
    table = terminal.table("Policy", "Engines", "Requests/s", "Hit rate", "TTFT, s", "p90", "p99", "Refused")
    for run in sorted(report["runs"], key=lambda run: (run["engines"], run["ttft_mean"])):
        seconds = (f"{run[f'ttft_{name}']:.3f}" for name in ("mean", "p90", "p99"))
        counts = (str(run["engines"]), f"{run['rate']:.1f}", f"{run['hit_rate']:.1%}")
        table.add_row(run["policy"], *counts, *seconds, str(run["refused"]))
    console.line()
    console.print(table)
    if objective := report.get("objective"):
        table = terminal.table(
            "Policy", f"Engines for {objective['measure']} under {objective['seconds']:g} s (simulated)"
        )
        for policy, engines in sorted(report["engines_needed"].items(), key=lambda item: item[1] or _MAX_ENGINES + 1):
            table.add_row(policy, str(engines or "no number is enough"))
        console.line()
        console.print(table)
