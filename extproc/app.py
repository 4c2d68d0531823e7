"""Builds the parts from the settings, starts them in order, and drains them."""

import asyncio
import contextlib
import functools
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Self

import structlog

from extproc.diagnostics import doctor
from extproc.diagnostics.admin import Admin
from extproc.diagnostics.selfcheck import SelfCheck
from extproc.diagnostics.state import State
from extproc.discovery.static import StaticPool
from extproc.engines.manager import EngineManager
from extproc.fleet import Fleet
from extproc.gateway.envoy_config import picking_config
from extproc.gateway.proxy import Envoy, reachable
from extproc.gateway.server import Gateway
from extproc.index.prefix_index import Index
from extproc.picker import Picker
from extproc.prompts.errors import LoadError
from extproc.prompts.template import ChatTemplate
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.settings import Settings, SettingsError, read_file
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import eventually, keep_running
from extproc.telemetry.traces import Traces
from extproc.tokenization.loader import TokenizerLoader
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.types import EndpointSpec

if TYPE_CHECKING:
    from extproc.replication.replicator import Sharing

log = structlog.get_logger()
_MAINTAIN_SECONDS = 1.0
_DRAIN_DELAY_SECONDS = 5.0
_SNAPSHOT_PATIENCE = 4.0
_LIST_PATIENCE = 30.0


class App:
    """A running picker, as an async context manager."""

    def __init__(self, settings: Settings, only_watching: bool = False) -> None:
        """One that only watches follows the pool, and opens no port and writes to neither Redis nor Kubernetes."""
        settings.validate()
        self.settings, self._only_watching, self._pool = settings, only_watching, "-"
        self.metrics, self.checks = Metrics(), Checks()
        secret = settings.index_secret.encode() if settings.index_secret else secrets.token_bytes(32)
        self.fleet = Fleet(Index(secret, time.monotonic, settings.max_index_memory), time.monotonic)
        self.fleet.policies.objectives = dict(settings.objective)
        self.envoy: Envoy | None = None
        self._local = TokenizerState()
        self.sharing: Sharing | None = None
        self._ready = self._draining = False
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def drain(self) -> None:
        """Fail readiness, go on serving until the gateway has heard of that, then let running requests end."""
        self._draining = True
        await self._set_ready(False)
        delay = self.settings.drain_delay
        await asyncio.sleep(_DRAIN_DELAY_SECONDS * bool(self.settings.pool_name) if delay is None else delay)
        self.picker.admission.closed = True
        await self.gateway.drain(self.settings.drain_timeout)
        if self.sharing:
            await self.sharing.part()

    async def examine(self) -> dict[str, Any]:
        await eventually(lambda: any(check.name == "membership" for check in self.checks.all()), _LIST_PATIENCE)
        return await doctor.examine(self.settings, self._pool, self.fleet, self._engines, self._local, self.checks)

    async def _start(self) -> None:
        settings, stack = self.settings, self._stack
        traces = Traces() if settings.tracing else None
        if traces:
            stack.push_async_callback(asyncio.to_thread, traces.close)
        self._engines = EngineManager(settings, self.fleet, self.metrics, self.checks)
        stack.push_async_callback(self._engines.close)
        picker = self.picker = Picker(settings, self.fleet, await self._read_prompts(), self.metrics)
        self._keep_running(picker.holding.run, "admission")
        self.state = State(self.fleet, picker, self.checks, self.metrics, lambda: self._ready, self._engines.sequence)
        await self._follow_pool()
        if not self._only_watching:
            await self._listen(traces)

    async def _listen(self, traces: Traces | None) -> None:
        settings, stack, picker = self.settings, self._stack, self.picker
        self.gateway = Gateway(settings, picker, self.metrics, self.checks, traces)
        stack.push_async_callback(self.gateway.stop)
        await self.gateway.start()

        if settings.proxy_port:
            host = settings.listen_host
            pickers = [(reachable(host), self.gateway.port)]
            self.envoy = Envoy(picking_config(host, settings.proxy_port, pickers, settings.secure_serving))
            await self.envoy.start()
            stack.push_async_callback(self.envoy.stop)

        self.admin = Admin(settings, picker, self.state, self.metrics, self.examine)
        stack.push_async_callback(self.admin.stop)
        await self.admin.start()
        self._keep_running(self._maintain, "maintenance")
        stack.callback(asyncio.create_task(self._become_ready()).cancel)
        await asyncio.sleep(0)

    async def _follow_pool(self) -> None:
        # The Kubernetes and Redis libraries take seconds to load, so they are imported only when needed.
        settings = self.settings
        if not settings.pool_name:
            self._share()
            static = StaticPool(settings, self.checks, self._set_members)
            await static.start()
            self._keep_running(static.run, "membership")
            return
        from extproc.discovery.operator import Operator
        from extproc.discovery.status import StatusWriter

        operator = Operator(settings, self.checks, self.fleet.policies, self._set_members)
        self._pool = f"{operator.api.namespace}/{settings.pool_name}"
        self._share()
        self._keep_running(operator.run, "membership")
        if settings.prefix_index:
            writer = StatusWriter(operator.api, settings.prefix_index, self.state.json, self.checks)
            if self._only_watching:
                await writer.step(rehearse=True)
            else:
                self._keep_running(writer.run, "status")

    def _share(self) -> None:
        if self.settings.redis_url and not self._only_watching:
            from extproc.replication.replicator import Sharing

            self.sharing = sharing = Sharing(
                self.settings, self._pool, self.fleet, self._engines, self.metrics, self.checks
            )
            self._stack.push_async_callback(sharing.close)
            self._engines.snapshots = sharing.snapshots
            self.state.replicas = lambda: 1 + len(sharing.channel.bookings.peers)

    async def _read_prompts(self) -> TokenizerService:
        settings, local = self.settings, self._local
        template = read_file("--chat-template", settings.chat_template) if settings.chat_template else None
        load = functools.partial(ChatTokenizer, chat_template=template, template_kwargs=settings.chat_template_kwargs)
        try:
            if template is not None:
                ChatTemplate(template)
            if settings.tokenizer:
                local.model = await asyncio.to_thread(load, settings.tokenizer)
            else:
                self._keep_running(TokenizerLoader(self.fleet, local, load, self.checks).run, "model")
        except LoadError as error:
            raise SettingsError(f"cannot use --tokenizer or --chat-template: {error}") from error
        self.checks.report("tokenizer", None)
        prompts = TokenizerService(local, self._engines.renderer, self.metrics, self.checks)
        self._stack.callback(prompts.close)
        if prompts.audit:
            self._keep_running(prompts.audit.run, "audit")
        return prompts

    def _set_members(self, members: list[EndpointSpec]) -> None:
        left, joined = self.fleet.update(members)
        for endpoint in left:
            self._engines.remove(endpoint)
            self.checks.forget(endpoint.address)
            log.info("endpoint left", endpoint=endpoint.address)
        for endpoint in joined:
            self._engines.add(endpoint)
            log.info("endpoint joined", endpoint=endpoint.address)

    def _keep_running(self, loop: Callable[[], Awaitable[None]], name: str) -> None:
        self._stack.callback(keep_running(loop, name).cancel)

    async def _maintain(self) -> None:
        selfcheck, lag = SelfCheck(self.fleet, self.metrics, self.checks), 0.0
        while True:
            self.fleet.maintain()
            self._engines.maintain()
            self._local.context = self.fleet.context
            selfcheck.run(lag)
            due = time.monotonic() + _MAINTAIN_SECONDS
            await asyncio.sleep(_MAINTAIN_SECONDS)
            lag = time.monotonic() - due

    async def _become_ready(self) -> None:
        """Once ready, always ready until the drain: trouble later on is for the checks, and must not stop traffic."""
        await eventually(lambda: self.fleet.pool.known, math.inf)
        await eventually(lambda: self._engines.loaded, _SNAPSHOT_PATIENCE)
        await self._set_ready(not self._draining)

    async def _set_ready(self, ready: bool) -> None:
        self._ready = ready
        await self.gateway.health.set_ready(ready)
