"""What the process does with an App: serve until a signal and then drain, or examine the set-up once."""

import asyncio
import gc
import signal
from collections.abc import Awaitable
from typing import Any

import structlog

from extproc.app import App
from extproc.diagnostics import doctor
from extproc.gateway import tls
from extproc.gateway.proxy import find_envoy
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Checks, Finding

log = structlog.get_logger()
_GC_ALLOCATIONS = 10_000  # At Python's 700, one pass over a few hundred streams sets off collections that free nothing.


async def diagnose(settings: Settings) -> dict[str, Any]:
    """Examine a set-up that no picker need be serving yet."""
    try:
        if settings.secure_serving:
            tls.credentials(settings.cert_path, Checks())
        if settings.proxy_port:
            find_envoy()
        async with App(settings, only_watching=True) as app:
            return await app.examine()
    except SettingsError as error:
        return doctor.report([(Finding("settings", "failure", str(error)), "")])


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, then drain. A second signal ends the drain."""
    async with App(settings) as app:
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        gc.freeze()  # What was loaded at start-up never becomes garbage, and need not slow each collection.
        gc.set_threshold(_GC_ALLOCATIONS)
        log.info(
            "serving",
            grpc_port=app.gateway.port,
            grpc_health_port=app.gateway.health_port,
            metrics_port=app.admin.metrics_port,
            admin_port=app.admin.port,
            proxy_port=settings.proxy_port,
        )
        await _first(signals.get(), *([app.envoy.process.wait()] if app.envoy else []))
        if app.envoy and app.envoy.process.returncode is not None:
            raise SettingsError(f"Envoy exited with status {app.envoy.process.returncode}")
        log.info("draining")
        await _first(app.drain(), signals.get())


async def _first(*waits: Awaitable[object]) -> None:
    done, pending = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
