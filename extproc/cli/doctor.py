"""`kvpick doctor`."""

import json
from typing import Any

import click

from extproc.cli import remote, terminal
from extproc.cli.flags import settings_flags, to_settings

_STYLES = {"ok": ("ok", "green"), "warning": ("warn", "yellow"), "failure": ("FAIL", "bold red")}
_ENDPOINTS_SHOWN = 4


@click.command(params=settings_flags())
@remote.json_option
def doctor(as_json: bool, **values: Any) -> None:
    """Check a set-up, and say what would mend it.

    Give it the flags of `serve`. With no pool among them, it asks the picker at --admin-port. Each engine gets a short
    test prompt. The exit status is 1 if anything fails.
    """
    settings = to_settings(values)
    if settings.pool_name or settings.endpoint or settings.endpoints_file:
        settings.validate()

        import uvloop

        from extproc.process import diagnose
        from extproc.telemetry import logs

        logs.configure(settings.zap_encoder, values["log_level"] or "error")
        report = uvloop.run(diagnose(settings))
    else:
        _refuse_unused_flags()
        report = remote.ask(settings.admin_port, "/doctor", b"", seconds=600)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _show(report["checks"])
    raise click.exceptions.Exit(0 if report["ok"] else 1)


def _refuse_unused_flags() -> None:
    """Variables pass, since a pod's own are set when doctor runs in it."""
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is click.core.ParameterSource.COMMANDLINE
        if given and (flag := option.opts[0]) not in ("--admin-port", "--json"):
            remedy = f"to try {flag}, add --endpoint or --pool-name"
            raise click.UsageError(f"a running picker is checked as it is; {remedy}")


def _show(checks: list[dict[str, Any]]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for check in checks:
        detail, endpoints = check["detail"], check["endpoints"]
        if endpoints and check["level"] == "ok":
            detail += f" ({len(endpoints)} endpoint{'s' * (len(endpoints) > 1)})"
        elif endpoints:
            more = f" and {len(endpoints) - _ENDPOINTS_SHOWN} more" * (len(endpoints) > _ENDPOINTS_SHOWN)
            detail = f"{', '.join(endpoints[:_ENDPOINTS_SHOWN])}{more}: {detail}"
        table.add_row(Text(*_STYLES[check["level"]]), check["name"], terminal.printable(detail))
    terminal.console().print(table)
