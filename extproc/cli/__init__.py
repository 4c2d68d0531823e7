"""The `kvpick` command. This package only parses flags and prints results.

- `serve`: runs the picker, and turns the fields of `Settings` into flags.
- `demo`: compares the picker with round robin on simulated engines.
- `doctor`: checks a configuration, or a running picker.
- `explain`: shows where a request would be routed, or what happened to one.
- `top`: shows the state of each endpoint.
- `report`: shows the hit rate that the engines got, and the one that was there to be had.
- `replay`: simulates a trace with each routing policy.
- `admin_client`: calls a running picker's admin port.
- `terminal`: builds tables, and escapes untrusted text.

To add a command, give it a module and list it in `cli` below. Import slow libraries inside the command's function, so
that `--help` and usage errors stay quick. To add a flag to `serve` and `doctor`, add a field to `Settings`.
"""

import sys

import click

from extproc.cli.demo import demo
from extproc.cli.doctor import doctor
from extproc.cli.explain import explain
from extproc.cli.replay import replay
from extproc.cli.report import report
from extproc.cli.serve import serve
from extproc.cli.top import top
from extproc.settings import SettingsError


class _ServeByDefault(click.Group):
    """Runs `serve` if the first argument is one of its flags.

    A manifest's `args` replace the image's default command, and those written for another picker hold only flags.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and any(args[0].partition("=")[0] in option.opts for option in serve.params):
            args = ["serve", *args]
        return super().parse_args(ctx, args)


@click.group(
    cls=_ServeByDefault,
    commands=[serve, demo, doctor, explain, top, report, replay],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="kvpick")
def cli() -> None:
    """Route each LLM request to the model server that will answer it soonest."""


def main() -> None:
    """Run the command. A user's mistake is reported in one line, without click's usage text or a traceback."""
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
        sys.exit(130)  # Shells use this status for a command that Ctrl-C ended.
