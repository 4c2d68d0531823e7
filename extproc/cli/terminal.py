"""Plain tables and safe text for a terminal. The library loads only when something is printed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


def printable(text: object) -> str:
    """Clients and engines choose some of the names that we show, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, markup=False, emoji=False)


def table(first: str, *numbers: str) -> "Table":
    from rich.table import Column, Table

    columns = [Column(title, justify="right", no_wrap=True) for title in numbers]
    return Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False, header_style="bold")


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
