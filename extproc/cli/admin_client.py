"""Calls a running picker's admin port. That port listens only on localhost, so there is no flag for a host."""

import json
from typing import Any
from urllib.parse import urlencode

import click

from extproc.cli import terminal

admin_port_option = click.option(
    "--admin-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    default=9091,
    envvar="KVPICK_ADMIN_PORT",
    show_default=True,
    help="The running picker's admin port, on localhost.",
)
pool_option = click.option("--pool", metavar="NAME", help="The pool, if the picker serves several.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def request(
    port: int,
    path: str,
    body: bytes | None = None,
    headers: dict[str, str] | None = None,
    timeout: int = 10,
    pool: str | None = None,
) -> Any:
    """POST the body, or GET if there is none, and return the JSON response. Any failure raises a ClickException."""
    import http.client

    if pool:
        path += ("&" if "?" in path else "?") + urlencode({"pool": pool})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
    try:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
    except (ValueError, http.client.InvalidURL) as error:
        raise click.UsageError(str(error)) from error
    except OSError as error:
        raise click.ClickException(
            f"no picker answers on port {port}; give its --admin-port, or use `kubectl port-forward POD {port}`"
        ) from error
    try:
        response = connection.getresponse()
        if response.status == 413:
            raise click.ClickException("the body is larger than the picker's --max-body-bytes")
        reply = json.load(response)
        if response.status == 404 and isinstance(reply, dict) and str(reply.get("error")).startswith("there is no "):
            raise click.ClickException(terminal.printable(reply["error"]))
        # Each admin response has one of these fields. Without them, some other server is listening on the port.
        if not isinstance(reply, dict) or not reply.keys() & {"checks", "endpoints", "picked", "available_hit_rate"}:
            raise ValueError(response.status)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise click.ClickException(
            f"port {port} is not a picker's --admin-port, or the picker did not answer"
        ) from error
    finally:
        connection.close()
    return reply
