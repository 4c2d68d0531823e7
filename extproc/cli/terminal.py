"""Builds plain tables and escapes untrusted text. `rich` is slow to import, so it is imported only when needed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


def printable(text: object) -> str:
    """Escape control characters. Clients and engines choose some names that we print, and could put them there."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, markup=False, emoji=False)


def table(first_title: str, *number_titles: str) -> "Table":
    """Return a table without borders. Its first column wraps, and the others are aligned to the right."""
    from rich.table import Column, Table

    columns = [Column(title, justify="right", no_wrap=True) for title in number_titles]
    return Table(Column(first_title, overflow="fold"), *columns, box=None, pad_edge=False, header_style="bold")


def endpoint_name(address: str | None, rank: int | None) -> str:
    return f"{address}/{rank}" if rank else address or ""


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
