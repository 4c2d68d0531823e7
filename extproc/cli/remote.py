"""Asking a running picker, through its admin port."""

import json
from typing import Any

import click

admin_port_option = click.option(
    "--admin-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    default=9091,
    envvar="KVPICK_ADMIN_PORT",
    show_default=True,
    help="The picker's, on loopback.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def ask(
    port: int, path: str, body: bytes | None = None, headers: dict[str, str] | None = None, seconds: int = 10
) -> Any:
    import http.client

    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)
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
        if not isinstance(reply, dict) or not reply.keys() & {"checks", "endpoints"}:
            raise ValueError(response.status)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise click.ClickException(f"port {port} does not answer as a picker's --admin-port does") from error
    finally:
        connection.close()
    return reply
