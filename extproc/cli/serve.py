"""`kvpick serve`."""

from typing import Any

import click

from extproc.cli.flags import settings_flags, to_settings


@click.command(params=settings_flags())
def serve(**values: Any) -> None:
    """Run the picker.

    Every flag is also an environment variable: --grpc-port is KVPICK_GRPC_PORT.
    """
    settings = to_settings(values)
    settings.validate()

    import uvloop

    from extproc import process
    from extproc.telemetry import logs

    logs.configure(settings.zap_encoder, settings.log_level)
    uvloop.run(process.serve(settings))
