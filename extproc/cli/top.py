"""`kvpick top` polls a running picker's `/state`, and shows its checks and a table of its endpoints."""

import time
from typing import TYPE_CHECKING, Any

import click

from extproc.cli import admin_client, terminal

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text

_REFRESH_SECONDS = 1.0
# The Events column shows the label of the first of these checks that an endpoint fails.
_EVENT_LABELS = {"event-format": "garbled", "event-gaps": "gaps", "token-ids": "unmatched", "events": "silent"}


@click.command()
@admin_client.admin_port_option
@admin_client.pool_option
def top(admin_port: int, pool: str | None) -> None:
    """Watch each endpoint's cache hit rate, load and KV events.

    The view refreshes every second until you press Ctrl-C. If the output is not a terminal, top prints it once and
    exits.
    """
    from rich.live import Live
    from rich.text import Text

    console = terminal.console()
    view = _view_of_pools(admin_port, pool)
    if not console.is_terminal or console.is_dumb_terminal:
        console.print(view)
        return
    with Live(view, console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(view, refresh=True)
            time.sleep(_REFRESH_SECONDS)
            try:
                view = _view_of_pools(admin_port, pool)
            except click.ClickException as error:
                view = Text(f"Waiting: {error.message}", "yellow")


def _view_of_pools(admin_port: int, pool: str | None) -> "RenderableType":
    """One pool, or else all of them in turn. A replica of an older release names none."""
    from rich.console import Group
    from rich.text import Text

    first = admin_client.request(admin_port, "/state", pool=pool)
    names = first.get("pools", [])
    if len(names) < 2:
        return _view(first)
    states = [first, *(admin_client.request(admin_port, "/state", pool=name) for name in names[1:] if not pool)]
    return Group(*(Group(Text(f"Pool {state['pool']}", "bold"), _view(state), Text()) for state in states))


def _view(state: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    summary = (
        f"{'Ready' if state['ready'] else 'Not ready'}   Replicas {state['replicas']}   "
        f"Expected hit rate {terminal.percent(state['hit_rate'])}   "
        f"Saturation {state['saturation']:.2f}   Held {state['held']}"
    )
    return Group(*_check_lines(state["checks"]), Text(summary), Text(), _endpoint_table(state["endpoints"]))


def _check_lines(checks: list[dict[str, Any]]) -> "list[Text]":
    """Return a line for each failing check, and then one for each check that passes but has a hint."""
    from rich.text import Text

    lines = []
    for check in sorted(checks, key=lambda check: check["ok"]):
        if not check["detail"]:
            continue
        message = terminal.printable(f"{check['name']}: {check['detail']}")
        if check["ok"]:
            lines.append(Text(f"hint {message}", "yellow"))
        else:
            lines.append(Text(f"FAIL {message}", "red"))
    return lines or [Text("All checks pass.", "green")]


def _endpoint_table(endpoints: list[dict[str, Any]]) -> "Table":
    table = terminal.table("Endpoint", "Hit rate", "In flight", "Queued", "Memory", "Blocks", "Events")
    # Endpoints that fail a check come first, because a large pool does not fit on the screen.
    for endpoint in sorted(endpoints, key=lambda endpoint: not endpoint["failing"]):
        table.add_row(
            _endpoint_label(endpoint),
            terminal.percent(endpoint["hit_rate"]),
            f"{endpoint['in_flight']:,}",
            f"{endpoint['queued_tokens']:,}",
            terminal.percent(endpoint["memory_share"]),
            f"{endpoint['blocks']:,}",
            _events_label(endpoint),
            style="red" if endpoint["failing"] else None,
        )
    return table


def _endpoint_label(endpoint: dict[str, Any]) -> str:
    """A pod's name is long, so it has a line of its own. A replica of an older release gives only the address."""
    cause = endpoint.get("out_of_service")
    status = f"ejected: {cause}" if endpoint.get("ejected") else cause
    name = terminal.endpoint_name(endpoint["address"], endpoint.get("rank"))
    return "\n".join(map(terminal.printable, filter(None, [name, endpoint.get("pod"), status])))


def _events_label(endpoint: dict[str, Any]) -> str:
    if not endpoint["events_connected"]:
        return "none"
    for check_name, label in _EVENT_LABELS.items():
        if check_name in endpoint["failing"]:
            return label
    return "ok"
