"""Builds and runs one worker: the ext-proc servers, and a `WorkerPool` for each pool."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from extproc.engines.client import EngineClient
from extproc.engines.open_files import raise_open_files_limit
from extproc.gateway.ports import ExtProcPorts
from extproc.gateway.tls import Certificate
from extproc.telemetry.tasks import keep_running, settle_garbage_collector
from extproc.telemetry.traces import Traces
from extproc.tokenization.store import TokenizerStore
from extproc.types import FRONT
from extproc.workers.link import Link, PoolLink, for_pool
from extproc.workers.messages import RouterView, WorkerConfig
from extproc.workers.worker_pool import WorkerPool

_HEARTBEAT_SECONDS = 1.0


class Worker:
    """Holds the worker's parts, and handles the router's calls."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._link = Link()
        self._draining = False

    async def run(self, connected: socket.socket) -> None:
        """Run until the router closes the link, or ends."""
        raise_open_files_limit()
        async with contextlib.AsyncExitStack() as stack:
            self._build(stack)
            handlers: dict[str, Callable[..., Any]] = {
                "serve": self._serve,
                "set_ready": self._ports.set_ready,
                "drain": self._drain,
                "set_view": self._set_view,
            }
            for name, pool in self._pools.items():
                handlers |= for_pool(name, pool.handlers())
            await self._link.open(connected, handlers)
            stack.callback(keep_running(self._heartbeat, "heartbeat").cancel)
            await self._link.closed.wait()

    def _build(self, stack: contextlib.AsyncExitStack) -> None:
        config = self._config
        settings = config.settings
        traces = Traces() if settings.tracing else None
        if traces:
            stack.push_async_callback(asyncio.to_thread, traces.close)
        self._client = EngineClient(settings)
        stack.push_async_callback(self._client.close)
        store = TokenizerStore(settings.chat_template_kwargs)
        self._pools = {
            name: WorkerPool(its_settings, PoolLink(self._link, name), self._client, store, config.threads, stack)
            for name, its_settings in config.listeners.items()
            if name != FRONT
        }
        self._certificate = Certificate(settings.cert_path, None, config.key_pair) if config.key_pair else None
        entries = {name: pool.entry for name, pool in self._pools.items()}
        self._ports = ExtProcPorts(config.listeners, entries, traces, self._certificate, shared=True)
        stack.push_async_callback(self._ports.stop)

    def _serve(self, view: RouterView) -> object:
        # The view is taken at once, and not in the coroutine, because a newer one may be the very next message.
        self._set_view(view)
        return self._listen()

    async def _listen(self) -> None:
        """The kernel gives us connections as soon as we listen, so the tokenizers are loaded first."""
        for pool in self._pools.values():
            await pool.wait_for_tokenizers()
        settle_garbage_collector()
        if not self._draining:
            await self._ports.start()

    async def _drain(self, seconds: float) -> None:
        self._draining = True
        await self._ports.drain(seconds)

    def _set_view(self, view: RouterView) -> None:
        if self._certificate and view.key_pair:
            self._certificate.last_good = view.key_pair
        for name, pool in self._pools.items():
            pool.set_view(view.pools[name])

    async def _heartbeat(self) -> None:
        lag = 0.0
        while True:
            self._link.notify("heartbeat", lag, self._ports.buffered_bytes)
            self._client.reload_api_key()
            due = time.monotonic() + _HEARTBEAT_SECONDS
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            lag = time.monotonic() - due
