"""The `kvpick` command. Each command parses and prints, and imports what it needs only when it runs."""

import sys

import click

from extproc.cli.demo import demo
from extproc.cli.doctor import doctor
from extproc.cli.explain import explain
from extproc.cli.serve import serve
from extproc.cli.top import top
from extproc.settings import SettingsError


@click.group(
    commands=[serve, demo, doctor, explain, top],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="kvpick")
def cli() -> None:
    """Route each LLM request to the model server that will answer it soonest."""


def main() -> None:
    try:
        sys.exit(cli.main(prog_name="kvpick", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        click.echo(f"kvpick: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except SettingsError as error:
        click.echo(f"kvpick: {error}", err=True)
        sys.exit(1)
    except click.Abort:
        sys.exit(130)
