"""`kvpick explain` asks a running picker where it would route a request, and prints each endpoint's cost."""

import json
import math
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

import click

from extproc.cli import admin_client, terminal

if TYPE_CHECKING:
    from rich.table import Table

# The path is guessed from the first of these fields that the body has. Bodies for embeddings and for Anthropic's
# messages API have the same fields as others, so they need --path.
_PATHS_BY_FIELD = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/responses",
    "token_ids": "/inference/v1/generate",
    "input_ids": "/generate",
    "text": "/generate",
}
# Headers that were copied from a captured request may include these, which would be wrong for the body that we send.
_IGNORED_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_TOKEN_SOURCES = {
    "given": "given in the request",
    "local": "from the picker's own tokenizer",
    "engine": "from an engine",
    "approximate": "approximated from the prompt's bytes",
    "none": "guessed from the body's size, so it is routed on load",
}


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--path", metavar="PATH", help="The API path, such as /v1/messages. Default: guessed from the body.")
@click.option("--header", "-H", "headers", metavar="'NAME: VALUE'", multiple=True, help="A request header. Repeatable.")
@click.option("--request-id", metavar="ID", help="Show what happened to the recent request with this x-request-id.")
@admin_client.admin_port_option
@admin_client.pool_option
@admin_client.json_option
def explain(
    file: BinaryIO,
    path: str | None,
    headers: tuple[str, ...],
    request_id: str | None,
    admin_port: int,
    pool: str | None,
    as_json: bool,
) -> None:
    """Show which endpoint a request would go to, and why.

    FILE contains the JSON body of the request. Without FILE, the body is read from standard input. The running picker
    scores the request but does not route it, so no engine generates anything.
    """
    if request_id:
        record = admin_client.request(admin_port, f"/requests/{quote(request_id.strip(), safe='')}", pool=pool)
        click.echo(json.dumps(record) if as_json else "\n".join(map(terminal.printable, _history(record))))
        return
    if file.isatty():
        raise click.UsageError("give a file with a request's body, or pipe one in")
    request_headers = _parse_headers(headers)
    body = file.read()
    api_path = (path or _guess_path(body)).lstrip("/")
    reply = admin_client.request(admin_port, f"/explain/{api_path}", body, request_headers, pool=pool)
    if as_json:
        click.echo(json.dumps(reply))
    else:
        _show(reply)


def _history(record: dict[str, Any]) -> list[str]:
    def endpoint(field: str, cost: str) -> str:
        if not record[field]:
            return "none"
        return f"{terminal.endpoint_name(record[field], record[f'{field}_rank'])}, at a cost of {record[cost]:,.0f}"

    def shown(field: str, form: str) -> str:
        return "not seen" if record[field] is None else form.format(record[field])

    rows = {
        "Queued": shown("queued_seconds", "{:.3f} s"),
        "Picked": endpoint("picked", "cost"),
        "Runner-up": endpoint("runner_up", "runner_up_cost"),
        "Prompt": f"{record['tokens']:,} tokens, {_TOKEN_SOURCES[record['token_source']]}",
        "Predicted hit": f"{record['cached_tokens']:,} tokens, or {record['expected_tokens']:,} with prompts in flight",
        "Actual hit": shown("actual_cached_tokens", "{:,} tokens"),
        "First token": shown("first_token_seconds", "{:.3f} s"),
        "Ended": shown("total_seconds", "{:.3f} s"),
        "Outcome": f"{record['outcome']}, status {shown('status', '{}')}",
    }
    return [f"{name:<15}{value}" for name, value in ({"Pool": record["pool"]} | rows).items() if value]


def _parse_headers(headers: tuple[str, ...]) -> dict[str, str]:
    parsed = {}
    for header in headers:
        name, colon, value = header.partition(":")
        if not colon or not header.isascii():
            raise click.UsageError("--header must look like 'NAME: VALUE', in ASCII")
        name = name.strip()
        if name.lower() not in _IGNORED_HEADERS:
            parsed[name] = value.strip()
    return parsed


def _guess_path(body: bytes) -> str:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise click.ClickException(f"the body is not JSON: {error}") from error
    if isinstance(fields, dict):
        for name, path in _PATHS_BY_FIELD.items():
            if name in fields:
                return path
    raise click.ClickException("the body has no messages, prompt or input; give its --path")


def _show(reply: dict[str, Any]) -> None:
    console = terminal.console()
    for line in [*([f"Pool {reply['pool']}."] if reply.get("pool") else []), *_summary(reply)]:
        console.print(terminal.printable(line))

    # The picked endpoint comes first, then the others from the cheapest, and last those that were ruled out.
    picked = terminal.endpoint_name(reply["picked"], reply.get("picked_rank"))
    named = [row | {"address": terminal.endpoint_name(row["address"], row.get("rank"))} for row in reply["endpoints"]]
    rows = sorted(named, key=lambda row: (row["address"] != picked, row["cost"] or math.inf))
    for table in (_overview_table(rows, picked), _cost_table(rows)):
        if table.rows:
            console.line()
            console.print(table)


def _summary(reply: dict[str, Any]) -> list[str]:
    source = _TOKEN_SOURCES[reply["token_source"]]
    if reply["fallback"]:
        source += f" ({reply['fallback']})"
    lines = [f"{reply['tokens']:,} tokens, {source}."]
    for name in ("adapter", "priority", "prefiller"):
        if reply[name]:
            lines.append(f"{name.title()}: {reply[name]}")
    if reply["model_listed"] is False:
        lines.append("No endpoint lists this model, so the engine will probably refuse it.")
    if reply["picked"]:
        lines.append(f"It would go to {terminal.endpoint_name(reply['picked'], reply.get('picked_rank'))}.")
    else:
        lines.append("No endpoint would take it.")
    return lines


def _overview_table(rows: list[dict[str, Any]], picked: str | None) -> "Table":
    """List each endpoint's cached tokens and load, and its cost as a multiple of the first row's."""
    table = terminal.table("Endpoint", "Cached", "Expected", "In flight", "Cost")
    table.add_column("")
    for row in rows:
        is_picked = row["address"] == picked
        table.add_row(
            row["address"],
            f"{row['cached_tokens']:,}",
            f"{row['expected_tokens']:,}",
            f"{row['in_flight']:,}",
            f"{row['cost'] / rows[0]['cost']:,.2f}x" if row["cost"] else "-",
            "picked" if is_picked else row["ruled_out"] or "",
            style="green" if is_picked else None,
        )
    return table


def _cost_table(rows: list[dict[str, Any]]) -> "Table":
    """List each endpoint's cost as a formula that can wrap, because a column for each term would not fit."""
    table = terminal.table("Endpoint")
    table.columns[0].no_wrap = True
    table.add_column("Cost, in tokens")
    for row in rows:
        if row["terms"]:
            table.add_row(row["address"], _formula(row["terms"]))
    return table


def _formula(terms: dict[str, float]) -> str:
    summands = [f"{name}={value:,.0f}" for name, value in terms.items() if name != "crowding"]
    return f"({' + '.join(summands)}) * crowding={terms['crowding']:,.0f}"
