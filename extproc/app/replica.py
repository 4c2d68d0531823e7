"""Builds the parts that a replica's pools share, starts everything in order, and drains it."""

import asyncio
import contextlib
import functools
import math
import secrets
import time
from dataclasses import replace
from typing import Self

from extproc.app.gain import GainMeters
from extproc.app.served_pool import FIRST_ANSWER_SECONDS, ServedPool
from extproc.diagnostics.admin import Admin
from extproc.diagnostics.state import ReplicaFacts
from extproc.engines.client import EngineClient
from extproc.engines.open_files import open_files_problem, raise_open_files_limit
from extproc.gateway.envoy_config import EngineTrust, picking_config
from extproc.gateway.front import Front
from extproc.gateway.ports import ExtProcPorts
from extproc.gateway.proxy import Envoy, can_retry, reachable
from extproc.gateway.server import HealthServer
from extproc.gateway.tls import Certificate
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import EveryPoolsChecks
from extproc.telemetry.tasks import at_most, keep_running
from extproc.telemetry.traces import Traces
from extproc.tokenization.flags import TokenizerFlags
from extproc.tokenization.store import TokenizerStore
from extproc.types import FRONT
from extproc.workers.supervisor import Supervisor, worker_count
from extproc.workers.usage import ReplicaUsage

_MAINTENANCE_SECONDS = 1.0
_START_UP_WAIT_SECONDS = FIRST_ANSWER_SECONDS + 0.2
_DRAIN_DELAY_SECONDS = 5.0
_OTHER_POOLS_SECONDS = 5.0  # Once one pool is ready, the replica waits this long for the others, which may be missing.


class App:
    """A running replica, as an async context manager.

    With `dry_run`, as for `kvpick doctor`, it connects to the pools but opens no port, and writes to neither Redis nor
    Kubernetes.
    """

    def __init__(self, settings: Settings, dry_run: bool = False) -> None:
        settings.validate()
        self.settings = settings
        self._dry_run = dry_run
        self.pools: list[ServedPool] = []
        self.gateway: ExtProcPorts | Supervisor
        self.workers: Supervisor | None = None
        self.envoy: Envoy | None = None
        self._ready_pools: frozenset[str] = frozenset()
        self._readiness_changed = asyncio.Event()
        self._became_ready = asyncio.Event()
        self._draining = False
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        raise_open_files_limit()
        try:
            await self._build_pools()
            self._build_gateway()
            await self._start_discovery()
            if not self._dry_run:
                await self._start_servers()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def drain(self) -> None:
        """Fail readiness, go on serving until the gateway has heard of that, and then let running requests end."""
        self._draining = True
        await self._set_ready(frozenset())
        delay = self.settings.drain_delay
        if delay is None:
            delay = _DRAIN_DELAY_SECONDS if self.settings.in_kubernetes else 0
        await asyncio.sleep(delay)
        for pool in self.pools:
            pool.parts.flow_control.drain()
        deadline = time.monotonic() + self.settings.drain_timeout
        if self.envoy:
            await at_most(self.settings.drain_timeout, self.envoy.drain())
        await self.gateway.drain(max(deadline - time.monotonic(), 0))
        await asyncio.gather(*(pool.replicator.drain() for pool in self.pools if pool.replicator))

    async def _build_pools(self) -> None:
        settings = self.settings
        self._traces = Traces() if settings.tracing else None
        if self._traces:
            self._stack.push_async_callback(asyncio.to_thread, self._traces.close)
        self._client = EngineClient(settings)
        self._stack.push_async_callback(self._client.close)
        flags = TokenizerFlags(settings)
        store = TokenizerStore(settings.chat_template_kwargs)
        await flags.check(store)
        secret = settings.index_secret.encode() if settings.index_secret else secrets.token_bytes(32)
        for name, its_settings in settings.of_each_pool().items():
            pool = ServedPool(name, its_settings, secret, self._client, self._stack)
            pool.start_tokenization(flags, store)
            self.pools.append(pool)
        if not self._dry_run:
            self.gain = GainMeters(settings, secret, self.pools, self._stack)

    def _build_gateway(self) -> None:
        """Serve ext-proc and read the engines either in this process or in workers."""
        settings = self.settings
        listeners = {pool.name: pool.settings for pool in self.pools}
        if settings.front_port is not None or (settings.proxy_port and len(self.pools) > 1):
            listeners[FRONT] = replace(settings, grpc_port=settings.front_port or 0)
        checks = EveryPoolsChecks([pool.checks for pool in self.pools])
        certificate = Certificate(settings.cert_path, checks) if settings.secure_serving else None
        count = 0 if self._dry_run else worker_count(settings)
        if count:
            services = {pool.name: pool.services() for pool in self.pools}
            self.workers = Supervisor(count, listeners, services, certificate, checks)
            self.workers.on_serving_changed = self._readiness_changed.set
            metrics = self.pools[0].metrics
            metrics.registry.unregister(metrics.process)
            metrics.registry.register(ReplicaUsage(self.workers.pids))
        for pool in self.pools:
            pool.start_reading(self.workers.readers(pool.name) if self.workers else None)
        entries = {pool.name: pool.entry() for pool in self.pools}
        self.gateway = self.workers or ExtProcPorts(listeners, entries, self._traces, certificate)
        self._stack.push_async_callback(self.gateway.stop)

    async def _start_discovery(self) -> None:
        watch = None
        if self.settings.in_kubernetes:
            # The Kubernetes libraries take seconds to import, so they are imported only when needed.
            from extproc.discovery.operator import SharedWatch

            watch = SharedWatch(self.settings.pool_namespace)
            self._stack.callback(watch.stop)
        facts = ReplicaFacts(
            pools=[pool.name for pool in self.pools if pool.name],
            ready_pools=lambda: self._ready_pools,
            workers=lambda: self.workers.serving if self.workers else 0,
            buffered_bytes=lambda: self.gateway.buffered_bytes,
        )
        for pool in self.pools:
            await pool.start_discovery(watch, facts, self._dry_run)
        endpoints = sum(len(pool.parts.pool) for pool in self.pools)
        if not watch and (problem := open_files_problem(math.ceil(endpoints / max(worker_count(self.settings), 1)))):
            raise SettingsError(problem)

    async def _start_servers(self) -> None:
        settings = self.settings
        await self.gateway.start()
        self.health = HealthServer(settings)
        self._stack.push_async_callback(self.health.stop)
        await self.health.start()

        if settings.proxy_port:
            await self._start_envoy(settings.proxy_port)

        front = Front({pool.name: pool.entry() for pool in self.pools})
        if settings.shadow_port is not None:
            await self.gain.start_shadow_server(front.choose_pool)
        self.admin = Admin(settings, {pool.name: pool.admin() for pool in self.pools}, front.choose_pool)
        self._stack.push_async_callback(self.admin.stop)
        await self.admin.start()
        self._stack.callback(keep_running(self._maintain, "maintenance").cancel)
        self._stack.callback(asyncio.create_task(self._become_ready()).cancel)
        if settings.is_static:
            # A script may send its first request as soon as the log says that we are serving.
            await at_most(_START_UP_WAIT_SECONDS, self._became_ready.wait())

    async def _start_envoy(self, port: int) -> None:
        settings = self.settings
        host = settings.listen_host
        ports = self.gateway.ports
        pickers = [(reachable(host), ports.get(FRONT) or ports[self.pools[0].name])]
        config = functools.partial(
            picking_config, host, port, pickers, settings.secure_serving, bool(self.workers), EngineTrust.of(settings)
        )
        self.envoy = Envoy(config(retries=await can_retry()))
        await self.envoy.start()
        self._stack.push_async_callback(self.envoy.stop)

    async def _maintain(self) -> None:
        """The pools take turns, so that their work does not hold up the event loop all at once."""
        pause = _MAINTENANCE_SECONDS / len(self.pools)
        lag = 0.0
        while True:
            self._client.reload_api_key()
            for pool in self.pools:
                pool.maintain(max(lag, self.workers.loop_lag) if self.workers else lag)
                due = time.monotonic() + pause
                await asyncio.sleep(pause)
                lag = time.monotonic() - due

    async def _become_ready(self) -> None:
        """A replica stays ready until it drains or has no worker left. Other trouble must not stop traffic."""
        waits = {pool.name: asyncio.create_task(pool.wait_until_ready()) for pool in self.pools}
        for wait in waits.values():
            self._stack.callback(wait.cancel)
            wait.add_done_callback(lambda _: self._readiness_changed.set())
        _, others = await asyncio.wait(waits.values(), return_when=asyncio.FIRST_COMPLETED)
        if others:
            await asyncio.wait(others, timeout=_OTHER_POOLS_SECONDS)
        while True:
            self._readiness_changed.clear()
            can_serve = not self._draining and (not self.workers or self.workers.serving > 0)
            await self._set_ready(frozenset(name for name, wait in waits.items() if can_serve and wait.done()))
            await self._readiness_changed.wait()

    async def _set_ready(self, pools: frozenset[str]) -> None:
        self._ready_pools = pools
        await self.gateway.set_ready(pools)
        await self.health.set_ready(bool(pools))
        if pools:
            self._became_ready.set()
