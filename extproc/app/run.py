"""Runs a replica until a signal drains it, or once for the doctor."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import Any

import structlog

from extproc.app.replica import App
from extproc.diagnostics.admin import run_doctors
from extproc.diagnostics.doctor import report
from extproc.gateway.proxy import find_envoy
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Finding
from extproc.telemetry.tasks import settle_garbage_collector
from extproc.types import FRONT

log = structlog.get_logger()


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, and then drain. A second signal ends the drain."""
    async with App(settings) as app:
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        settle_garbage_collector()
        ports = {pool.name: app.gateway.ports[pool.name] for pool in app.pools}
        log.info(
            "serving",
            grpc_port=ports[app.pools[0].name],
            grpc_health_port=app.health.port,
            metrics_port=app.admin.metrics_port,
            admin_port=app.admin.port,
            proxy_port=settings.proxy_port,
            workers=app.workers.serving if app.workers else 0,
            **({"shadow_port": app.gain.shadow_server.port} if app.gain.shadow_server else {}),
            **({"pools": ports, "front_port": app.gateway.ports.get(FRONT)} if settings.pool else {}),
        )
        await _first(signals.get(), *([app.envoy.process.wait()] if app.envoy else []))
        if app.envoy and app.envoy.process.returncode is not None:
            raise SettingsError(f"Envoy exited with status {app.envoy.process.returncode}")
        log.info("draining")
        await _first(app.drain(), signals.get())


async def diagnose(settings: Settings) -> dict[str, Any]:
    """Run the doctor on a set-up that no picker need be serving yet."""
    try:
        if settings.proxy_port:
            find_envoy()
        async with App(settings, dry_run=True) as app:
            return await run_doctors({pool.name: pool.admin() for pool in app.pools}, bool(settings.pool))
    except SettingsError as error:
        return report([(Finding("settings", "failure", str(error)), "")])


async def _first(*waits: Awaitable[object]) -> None:
    """Wait for the first of these to end, and cancel the others."""
    done, pending = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
