"""`kvpick serve` runs the picker. Its flags, which `doctor` also takes, are generated from the fields of `Settings`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import click

from extproc.settings import Settings


class ParsedType(click.ParamType):  # type: ignore[type-arg]
    """Lets click use a parsing function from `settings`, and report its error as a mistake in the flag."""

    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            self.fail(str(error), param, ctx)


def settings_flags() -> list[click.Parameter]:
    return [_option(field) for field in dataclasses.fields(Settings)]


def to_settings(values: dict[str, Any]) -> Settings:
    """Build the settings from parsed flags. A flag that was not given is None, and its field keeps its default."""
    return Settings(**{name: value for name, value in values.items() if value is not None})


def _option(field: "dataclasses.Field[Any]") -> click.Option:
    kind = field.metadata["kind"]  # This is `bool`, a tuple of choices, or a function that parses the value.
    help_text = field.metadata["help"]
    type_options: dict[str, Any]
    if kind is bool:
        # The value is optional, because Helm charts write `--flag=false` and people write `--flag`.
        type_options = {"type": click.BOOL, "is_flag": False, "flag_value": True}
    elif isinstance(kind, tuple):
        type_options = {"type": click.Choice(kind, case_sensitive=False)}
        help_text += f" One of {', '.join(kind)}."
    else:
        type_options = {"type": ParsedType(kind)}

    default = field.metadata["shown"]
    if default not in (None, ()):
        default_text = str(default).lower() if kind is bool else default
        help_text += f" Default: {default_text}."
    return click.Option(
        ["--" + field.name.replace("_", "-")],
        envvar=f"KVPICK_{field.name.upper()}",
        multiple=field.default == (),
        metavar=field.metadata["metavar"],
        help=help_text,
        **type_options,
    )


@click.command(params=settings_flags())
def serve(**values: Any) -> None:
    """Run the endpoint picker.

    Every flag can also be set as an environment variable. For example, --grpc-port is KVPICK_GRPC_PORT.
    """
    settings = to_settings(values)
    settings.validate()

    import uvloop

    from extproc import app
    from extproc.telemetry import logs

    logs.configure(settings.zap_encoder, settings.log_level)
    uvloop.run(app.serve(settings))
