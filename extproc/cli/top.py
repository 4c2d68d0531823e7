"""`kvpick top`."""

import time
from typing import TYPE_CHECKING, Any

import click

from extproc.cli import remote, terminal

if TYPE_CHECKING:
    from rich.console import RenderableType

_REFRESH_SECONDS = 1.0
_EVENT_TROUBLE = {"event-format": "garbled", "event-gaps": "gaps", "token-ids": "unmatched", "events": "silent"}


@click.command()
@remote.admin_port_option
def top(admin_port: int) -> None:
    """Watch each endpoint's hit rate, load and events.

    When the output is not a terminal, it prints one table and ends.
    """
    from rich.live import Live
    from rich.text import Text

    console, view = terminal.console(), _view(remote.ask(admin_port, "/state"))
    if not console.is_terminal or console.is_dumb_terminal:
        return console.print(view)
    with Live(view, console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(view, refresh=True)
            time.sleep(_REFRESH_SECONDS)
            try:
                view = _view(remote.ask(admin_port, "/state"))
            except click.ClickException as error:
                view = Text(f"Waiting: {error.message}", "yellow")


def _view(state: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    troubles = [
        Text(
            terminal.printable(f"{'hint' if c['ok'] else 'FAIL'} {c['name']}: {c['detail']}"),
            "yellow" if c["ok"] else "red",
        )
        for c in sorted(state["checks"], key=lambda check: check["ok"])
        if c["detail"]
    ]
    summary = (
        f"{'Ready' if state['ready'] else 'Not ready'}   Replicas {state['replicas']}   "
        f"Expected hit rate {terminal.share(state['hit_rate'])}   "
        f"Saturation {state['saturation']:.2f}   Held {state['held']}"
    )
    table = terminal.table("Endpoint", "Hit rate", "In flight", "Queued", "Memory", "Blocks", "Events")
    # Those in trouble first, since a large pool does not fit the screen.
    for row in sorted(state["endpoints"], key=lambda row: not row["failing"]):
        trouble = next((word for name, word in _EVENT_TROUBLE.items() if name in row["failing"]), "ok")
        table.add_row(
            row["address"],
            terminal.share(row["hit_rate"]),
            f"{row['in_flight']:,}",
            f"{row['queued_tokens']:,}",
            terminal.share(row["memory_share"]),
            f"{row['blocks']:,}",
            trouble if row["events_connected"] else "none",
            style="red" if row["failing"] else None,
        )
    return Group(*(troubles or [Text("All checks pass.", "green")]), Text(summary), Text(), table)
