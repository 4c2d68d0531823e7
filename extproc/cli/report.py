"""`kvpick report` shows the hit rate that a running picker's engines got, and the one that was there to be had."""

import json
from typing import Any

import click

from extproc.cli import admin_client, terminal

_MOSTLY_MIRRORED = 0.8


@click.command()
@admin_client.admin_port_option
@admin_client.pool_option
@admin_client.json_option
def report(admin_port: int, pool: str | None, as_json: bool) -> None:
    """Show the cache hit rate that the engines got, and the rate that was there to be had.

    In shadow mode this is for the mirrored requests. Otherwise it is for those that this replica routed and an engine
    accepted. With several pools, --json prints a line for each.
    """
    first = admin_client.request(admin_port, "/report", pool=pool)
    others = [admin_client.request(admin_port, "/report", pool=name) for name in first["pools"][1:] if not pool]
    for each in (first, *others):
        if as_json:
            click.echo(json.dumps(each))
        else:
            also = ["", *_lines(each | each["also"])] if "also" in each else []
            terminal.console().print("\n".join([*_lines(each), *also]))


def _lines(report: dict[str, Any]) -> list[str]:
    is_shadow = report["mode"] == "shadow"
    title = f"Pool {report['pool']}: " if report["pool"] else ""
    if not report["requests"]:
        return [title + ("No mirrored request has been counted yet." if is_shadow else "No request has ended yet.")]
    counts = f"{report['requests']:,} {'mirrored' if is_shadow else 'routed'} requests"
    lines = [
        f"{title}{counts}, with {report['prompt_tokens']:,} prompt tokens.",
        f"Hit rate that the engines got:     {terminal.percent(report['hit_rate'])}",
        f"Hit rate that was there to be had: {terminal.percent(report['available_hit_rate'])}",
    ]
    if not is_shadow:
        lines.append(f"Prompt tokens saved:               {report['saved_tokens']:,}")
        if predicted := report["predicted_requests"]:
            lines.append(f"The hits of {predicted:,} requests are predicted, because no usage was seen for them.")
        return lines
    if report["hit_rate"] is not None and report["hit_rate"] < report["available_hit_rate"]:
        avoidable = (report["available_hit_rate"] - report["hit_rate"]) / (1 - report["hit_rate"])
        lines.append(f"So up to {avoidable:.0%} of the engines' prefill could be avoided.")
    if (share := report["mirrored_share"]) is not None and share < _MOSTLY_MIRRORED:
        lines.append(f"This replica saw only {share:.0%} of the engines' prompt tokens, so the second rate may be low.")
    return lines
