"""Turns each field of `Settings` into a flag and an environment variable."""

import dataclasses
from collections.abc import Callable
from typing import Any

import click

from extproc.settings import Settings


class _Parsed(click.ParamType):  # type: ignore[type-arg]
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


def _option(field: "dataclasses.Field[Any]") -> click.Option:
    kind, shown = field.metadata["kind"], field.metadata["shown"]
    extra: dict[str, Any]
    if kind is bool:
        # An optional value, since charts write `--flag=false` and people write `--flag`.
        extra = {"type": click.BOOL, "is_flag": False, "flag_value": True}
    else:
        extra = {"type": click.Choice(kind, case_sensitive=False) if isinstance(kind, tuple) else _Parsed(kind)}
    meaning = field.metadata["help"] + (f" One of {', '.join(kind)}." if isinstance(kind, tuple) else "")
    if shown not in (None, ()):
        meaning += f" Default: {str(shown).lower() if kind is bool else shown}."
    return click.Option(
        ["--" + field.name.replace("_", "-")],
        envvar=f"KVPICK_{field.name.upper()}",
        multiple=field.default == (),
        metavar=field.metadata["metavar"],
        help=meaning,
        **extra,
    )


def to_settings(values: dict[str, Any]) -> Settings:
    return Settings(**{name: value for name, value in values.items() if value is not None})
