"""`kvpick demo` runs the comparison in `extproc.demo` and prints its results."""

import click

from extproc.cli import terminal


@click.command()
@click.option("--engines", default=4, type=click.IntRange(2, 32), show_default=True, help="Number of engines.")
@click.option("--chats", default=24, type=click.IntRange(1, 500), show_default=True, help="Number of chats.")
@click.option("--turns", default=5, type=click.IntRange(1, 20), show_default=True, help="Turns in each chat.")
def demo(engines: int, chats: int, turns: int) -> None:
    """Compare kvpick with round robin on simulated engines.

    The same chats go through a real Envoy twice, once with each kind of routing. The demo prints the cache hit rate and
    the time to first token of both. It needs no GPU and no network.
    """
    click.echo("Loading kvpick. The first run also compiles its index, which can take a minute.")

    import asyncio

    import uvloop

    from extproc.demo.comparison import compare
    from extproc.demo.contention import CpuTimes
    from extproc.telemetry import logs

    logs.configure("console", "error")
    before = CpuTimes.now()
    try:
        results = uvloop.run(compare(engines, chats, turns, lambda name: click.echo(f"Routing with {name}...")))
    except asyncio.CancelledError:
        raise click.Abort from None
    warning = CpuTimes.now().warning_since(before)

    console = terminal.console()
    console.print(f"\n{chats} chats of {turns} turns on {engines} simulated engines, behind a real Envoy.\n")
    table = terminal.table("Routing", "Cache hit rate", "First token, mean", "First token, p90")
    for name, result in results.items():
        table.add_row(name, f"{result.hit_rate:.0%}", f"{result.mean * 1000:.0f} ms", f"{result.p90 * 1000:.0f} ms")
    console.print(table)
    console.print("\nThe engines are simulated, so these are not the times of a real GPU.")
    if warning:
        console.print(warning, style="yellow")
