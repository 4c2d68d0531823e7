"""`kvpick explain`."""

import json
from typing import Any, BinaryIO

import click

from extproc.cli import remote, terminal

# The first field that a body has decides. Embeddings and Anthropic's messages look like others, and need --path.
_PATHS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/responses",
    "token_ids": "/inference/v1/generate",
    "input_ids": "/generate",
    "text": "/generate",
}
_FRAMING = ("content-length", "content-encoding", "transfer-encoding")  # Of a captured request, and not true of ours.
_SOURCES = {
    "given": "given in the request",
    "local": "from the picker's own tokenizer",
    "engine": "from an engine",
    "approximate": "approximated from the prompt's bytes",
    "none": "guessed from the body's size, so it is routed on load",
}


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--path", metavar="PATH", help="The API path, such as /v1/messages. Default: guessed from the body.")
@click.option("--header", "-H", "headers", metavar="'NAME: VALUE'", multiple=True, help="A request header.")
@remote.admin_port_option
@remote.json_option
def explain(file: BinaryIO, path: str | None, headers: tuple[str, ...], admin_port: int, as_json: bool) -> None:
    """Show where a request would go, and why.

    FILE holds the request's body, and is standard input if left out. Nothing is sent to an engine to generate.
    """
    if file.isatty():
        raise click.UsageError("give a file with a request's body, or pipe one in")
    if not all(":" in header and header.isascii() for header in headers):
        raise click.UsageError("--header must look like 'NAME: VALUE', in ASCII")
    pairs = ([part.strip() for part in header.split(":", 1)] for header in headers)
    body, named = file.read(), {name: value for name, value in pairs if name.lower() not in _FRAMING}
    reply = remote.ask(admin_port, f"/explain/{(path or _guess_path(body)).lstrip('/')}", body, named)
    if as_json:
        click.echo(json.dumps(reply))
    else:
        _show(reply)


def _guess_path(body: bytes) -> str:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"the body is not JSON: {error}") from error
    if not isinstance(fields, dict) or not fields.keys() & _PATHS:
        raise click.ClickException("the body has no messages, prompt or input; give its --path")
    return next(path for name, path in _PATHS.items() if name in fields)


def _show(reply: dict[str, Any]) -> None:
    console = terminal.console()
    cause = f" ({reply['fallback']})" if reply["fallback"] else ""
    lines = [f"{reply['tokens']:,} tokens, {_SOURCES[reply['token_source']]}{cause}."]
    lines += [f"{name.title()}: {reply[name]}" for name in ("adapter", "priority", "prefiller") if reply[name]]
    if reply["model_listed"] is False:
        lines.append("No endpoint lists this model, so the engine will probably refuse it.")
    lines.append(f"It would go to {reply['picked']}." if reply["picked"] else "No endpoint would take it.")
    for line in lines:
        console.print(terminal.printable(line))

    rows = sorted(reply["endpoints"], key=lambda row: (row["address"] != reply["picked"], row["cost"] or float("inf")))
    overview = terminal.table("Endpoint", "Cached", "Expected", "In flight", "Cost")
    overview.add_column("")
    terms = terminal.table("Endpoint")
    terms.columns[0].no_wrap = True
    terms.add_column("Cost, in tokens")
    for row in rows:
        cost = f"{row['cost'] / rows[0]['cost']:,.2f}x" if row["cost"] else "-"
        note = "picked" if row["address"] == reply["picked"] else row["ruled_out"] or ""
        counts = (f"{row[name]:,}" for name in ("cached_tokens", "expected_tokens", "in_flight"))
        overview.add_row(row["address"], *counts, cost, note, style="green" if note == "picked" else None)
        if row["terms"]:
            terms.add_row(row["address"], _formula(row["terms"]))
    for table in (overview, terms):
        if table.rows:
            console.line()
            console.print(table)


def _formula(terms: dict[str, float]) -> str:
    """As text that wraps, since a column for each term does not fit a terminal."""
    added = [f"{name}={value:,.0f}" for name, value in terms.items() if name != "crowding"]
    return f"({' + '.join(added)}) * crowding={terms['crowding']:,.0f}"
