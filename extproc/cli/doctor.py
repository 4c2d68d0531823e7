"""`kvpick doctor` runs the checks in this process, or asks a running picker to run them, and prints the results."""

import json
from typing import Any

import click

from extproc.cli import admin_client, terminal
from extproc.cli.serve import settings_flags, to_settings

_LABELS_AND_STYLES = {"ok": ("ok", "green"), "warning": ("warn", "yellow"), "failure": ("FAIL", "bold red")}
_ENDPOINTS_SHOWN = 4


@click.command(params=settings_flags())
@admin_client.json_option
def doctor(as_json: bool, **values: Any) -> None:
    """Find problems in a setup, and say how to fix them.

    To check a configuration, pass the flags that you would pass to `serve`. Without --pool-name, --endpoint or
    --endpoints-file, doctor checks the picker that is running at --admin-port instead. There, --pool NAME with no
    port limits it to one pool.

    Each engine is sent a short test prompt. The exit status is 1 if any check fails.
    """
    settings = to_settings(values)
    only_pool = settings.pool[0][0] if len(settings.pool) == 1 and settings.pool[0][1] is None else None
    if not only_pool and (settings.is_static or settings.in_kubernetes):
        settings.validate()

        import uvloop

        from extproc.app import diagnose
        from extproc.telemetry import logs

        logs.configure(settings.zap_encoder, values["log_level"] or "error")
        report = uvloop.run(diagnose(settings))
    else:
        _refuse_unused_flags()
        report = admin_client.request(settings.admin_port, "/doctor", b"", timeout=600, pool=only_pool)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _show(report["checks"])
    raise click.exceptions.Exit(0 if report["ok"] else 1)


def _refuse_unused_flags() -> None:
    """Refuse flags that would have no effect on a running picker.

    Environment variables are allowed, because the picker's own are set when doctor runs inside its pod.
    """
    context = click.get_current_context()
    for option in context.command.params:
        flag = option.opts[0]
        source = context.get_parameter_source(option.name or "")
        if source is click.core.ParameterSource.COMMANDLINE and flag not in ("--admin-port", "--json", "--pool"):
            fix = f"to try {flag}, add --endpoint or --pool-name"
            raise click.UsageError(f"a running picker is checked with its own flags; {fix}")


def _show(checks: list[dict[str, Any]]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for check in checks:
        label, style = _LABELS_AND_STYLES[check["level"]]
        name = f"{check['pool']}: {check['name']}" if check.get("pool") else check["name"]
        table.add_row(Text(label, style), name, terminal.printable(_describe(check)))
    terminal.console().print(table)


def _describe(check: dict[str, Any]) -> str:
    """Return a check's detail, with the number of endpoints that passed it or the addresses of those that did not."""
    detail: str = check["detail"]
    endpoints = check["endpoints"]
    if not endpoints:
        return detail
    if check["level"] == "ok":
        noun = "endpoint" if len(endpoints) == 1 else "endpoints"
        return f"{detail} ({len(endpoints)} {noun})"
    addresses = ", ".join(endpoints[:_ENDPOINTS_SHOWN])
    if len(endpoints) > _ENDPOINTS_SHOWN:
        addresses += f" and {len(endpoints) - _ENDPOINTS_SHOWN} more"
    return f"{addresses}: {detail}"
