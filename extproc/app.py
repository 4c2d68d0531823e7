"""Builds a replica from its settings, starts its parts in order, and drains it on a signal.

This is the only module that knows every package. It hands each class the parts that the class uses.
"""

import asyncio
import contextlib
import functools
import gc
import math
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import structlog

from extproc.diagnostics.admin import Admin
from extproc.diagnostics.doctor import Doctor, report
from extproc.diagnostics.explain import Explainer
from extproc.diagnostics.probe import EngineProbe
from extproc.diagnostics.selfcheck import SelfCheck
from extproc.diagnostics.state import State
from extproc.discovery.static import StaticPool
from extproc.engines.client import EngineClient
from extproc.engines.event_recorder import EventRecorder
from extproc.engines.manager import EngineManager
from extproc.engines.open_files import open_files_problem, raise_open_files_limit
from extproc.engines.ports import EventPorts
from extproc.engines.ranks import RankedPool
from extproc.engines.recorder import EngineRecorder
from extproc.engines.refresh import ModelRefresher
from extproc.gateway import tls
from extproc.gateway.envoy_config import EngineTrust, picking_config
from extproc.gateway.proxy import Envoy, can_retry, find_envoy, reachable
from extproc.gateway.server import Gateway, HealthServer
from extproc.picker import build_picker
from extproc.prompts.errors import LoadError
from extproc.prompts.template import ChatTemplate
from extproc.settings import Settings, SettingsError, read_file
from extproc.telemetry.checks import Checks, Finding
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running
from extproc.telemetry.traces import Traces
from extproc.tokenization.files import load_tokenizer
from extproc.tokenization.loader import TokenizerLoader
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.types import CacheTraits, Endpoint, EndpointSpec, Prompt, Request
from extproc.workers.router_side import RouterServices
from extproc.workers.supervisor import Supervisor, worker_count
from extproc.workers.usage import ReplicaUsage
from extproc.workers.view import ViewSource

if TYPE_CHECKING:
    from extproc.replication.replicator import Replicator

log = structlog.get_logger()

_MAINTENANCE_SECONDS = 1.0
_DRAIN_DELAY_SECONDS = 5.0
_SNAPSHOT_WAIT_SECONDS = 4.0
_FIRST_ANSWER_SECONDS = 1.0
# The doctor waits this long for discovery, for an engine to name its model, and for that model's tokenizer.
_DISCOVERY_WAIT_SECONDS = 30.0
_MODEL_WAIT_SECONDS = 4.0
_TOKENIZER_WAIT_SECONDS = 120.0
# At Python's default of 700, one pass over a few hundred streams sets off garbage collections that free nothing.
_GC_THRESHOLD = 10_000


class App:
    """A running replica, as an async context manager.

    With `dry_run`, as for `kvpick doctor`, it connects to the pool but opens no port, and writes to neither Redis nor
    Kubernetes.
    """

    def __init__(self, settings: Settings, dry_run: bool = False) -> None:
        settings.validate()
        self.settings = settings
        self._dry_run = dry_run
        self.metrics = Metrics()
        self.checks = Checks()
        secret = settings.index_secret.encode() if settings.index_secret else secrets.token_bytes(32)
        self.parts = build_picker(settings, secret, self._tokenize, self.metrics)
        self.gateway: Gateway | Supervisor
        self.workers: Supervisor | None = None
        self.envoy: Envoy | None = None
        self.replicator: Replicator | None = None
        self._pool_id = "-"  # In Kubernetes this is the InferencePool's namespace and name.
        self._tokenizer_state = TokenizerState()
        self.parts.pool.on_refresh.append(lambda pool: self._tokenizer_state.follow(pool.max_context, pool.rules))
        self._pool_known = asyncio.Event()  # It is set once discovery has given a list of endpoints, even an empty one.
        self._discovery_tried = asyncio.Event()
        self._ready = False
        self._readiness_changed = asyncio.Event()
        self._draining = False
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        raise_open_files_limit()
        try:
            self._traces = Traces() if self.settings.tracing else None
            if self._traces:
                self._stack.push_async_callback(asyncio.to_thread, self._traces.close)
            self._connect_engines()
            await self._start_tokenization()
            self._keep_running(lambda: self.parts.flow_control.run(self.parts.picker.schedule), "flow-control")
            self._build_state()
            self._build_gateway()
            await self._start_discovery()
            self._build_doctor()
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
        await self._set_ready(False)
        delay = self.settings.drain_delay
        if delay is None:
            delay = _DRAIN_DELAY_SECONDS if self.settings.pool_name else 0
        await asyncio.sleep(delay)
        self.parts.flow_control.drain()
        deadline = time.monotonic() + self.settings.drain_timeout
        if self.envoy:
            await _at_most(self.settings.drain_timeout, self.envoy.drain())
        await self.gateway.drain(max(deadline - time.monotonic(), 0))
        if self.replicator:
            await self.replicator.drain()

    def _connect_engines(self) -> None:
        parts = self.parts
        self._client = EngineClient(self.settings)
        self._stack.push_async_callback(self._client.close)
        self._recorder = EngineRecorder(
            pool=parts.pool,
            caches=parts.caches,
            tracker=parts.tracker,
            capacity=parts.capacity,
            outliers=parts.outliers,
            adapters=parts.adapters,
            metrics=self.metrics,
            checks=self.checks,
        )
        self._ranked_pool = RankedPool(parts.pool)
        self._recorder.on_ranks = self._ranked_pool.set_ranks
        self._recorder.model_traits = self._model_traits
        self._events = EventRecorder(parts.caches, EventPorts(self.settings, self.checks))
        parts.pool.on_join.append(self._endpoint_joined)
        parts.pool.on_leave.append(self._endpoint_left)

    async def _start_tokenization(self) -> None:
        settings = self.settings
        state = self._tokenizer_state
        template = read_file("--chat-template", settings.chat_template) if settings.chat_template else None
        self._chat_template = template
        load = functools.partial(load_tokenizer, chat_template=template, template_kwargs=settings.chat_template_kwargs)
        if template is not None and not template.strip():
            raise SettingsError(f"--chat-template {settings.chat_template} is empty")
        try:
            if template is not None:
                ChatTemplate(template)  # A mistake in it should stop start-up, even if the tokenizer is loaded later.
            if settings.tokenizer:
                state.tokenizer = await asyncio.to_thread(load, settings.tokenizer)
            else:
                self._keep_running(TokenizerLoader(self.parts.pool, state, load, self.checks).run, "tokenizer")
        except LoadError as error:
            raise SettingsError(f"cannot use --tokenizer or --chat-template: {error}") from error
        self.checks.report("tokenizer", None)
        remote = RemoteTokenizer(self.parts.pool, self.parts.outliers.out_of_service, self._client)
        self._tokenizers = TokenizerService(state, remote, self.metrics, self.checks)
        self._stack.callback(self._tokenizers.close)
        if self._tokenizers.verifier:
            self._keep_running(self._tokenizers.verifier.run, "verifier")

    def _build_state(self) -> None:
        parts = self.parts
        self.state = State(
            pool=parts.pool,
            index=parts.index,
            tracker=parts.tracker,
            capacity=parts.capacity,
            saturation=parts.saturation,
            queue=parts.flow_control.queue,
            outliers=parts.outliers,
            checks=self.checks,
            metrics=self.metrics,
            ready=lambda: self._ready,
            sequence=self._events.sequence,
            replicas=lambda: 1,
            buffered_bytes=lambda: self.gateway.buffered_bytes,
        )

    def _build_gateway(self) -> None:
        """Serve ext-proc and read the engines either in this process or in workers."""
        settings = self.settings
        parts = self.parts
        count = 0 if self._dry_run else worker_count(settings)
        if not count:
            manager = EngineManager(parts.pool, self._client, self._events, self._recorder, self.metrics, self.checks)
            self._stack.callback(manager.close)
            self._events.readers = manager
            self.gateway = Gateway(settings, parts.picker, self.metrics, self.checks, self._traces)
        else:
            services = RouterServices(
                picker=parts.picker,
                flow_control=parts.flow_control,
                events=self._events,
                scrapes=self._recorder,
                tokenizers=self._tokenizers,
                metrics=self.metrics,
                checks=self.checks,
            )
            certificate = tls.Certificate(settings.cert_path, self.checks) if settings.secure_serving else None
            view = ViewSource(
                parts.pool, parts.policies, parts.outliers, self._tokenizer_state, self._tokenizers.sources, certificate
            )
            workers = Supervisor(settings, count, self._chat_template, parts.pool, services, view.current)
            workers.on_serving_changed = self._readiness_changed.set
            self.workers = workers
            self.gateway = workers
            self._events.readers = workers
            self.state.workers = lambda: workers.serving
            self.metrics.registry.unregister(self.metrics.process)
            self.metrics.registry.register(ReplicaUsage(workers.pids))
        self._stack.push_async_callback(self.gateway.stop)
        refresher = ModelRefresher(parts.pool, self._events.readers)
        parts.reservations.on_model_in_doubt = refresher.request
        self._keep_running(refresher.run, "models")

    async def _start_discovery(self) -> None:
        """Replication starts before the first endpoint joins, so that each one can load its snapshot."""
        settings = self.settings
        if not settings.pool_name:
            self._start_replication()
            static = StaticPool(settings, self.checks, self._set_endpoints)
            await static.start()
            endpoints_in_a_process = math.ceil(len(self.parts.pool) / max(worker_count(settings), 1))
            if problem := open_files_problem(endpoints_in_a_process):
                raise SettingsError(problem)
            self._discovery_tried.set()
            self._keep_running(static.run, "discovery")
            return

        # The Kubernetes libraries take seconds to import, so they are imported only when needed.
        from extproc.discovery.operator import Operator
        from extproc.discovery.status import StatusWriter

        operator = Operator(settings, self.checks, self.parts.policies, self._set_endpoints)
        self._pool_id = f"{operator.api.namespace}/{settings.pool_name}"
        self._discovery_tried = operator.tried
        self._start_replication()
        self._keep_running(operator.run, "discovery")
        if settings.prefix_index:
            writer = StatusWriter(operator.api, settings.prefix_index, self.state.json, self.checks)
            if self._dry_run:
                await writer.step(dry_run=True)
            else:
                self._keep_running(writer.run, "status")

    def _start_replication(self) -> None:
        if not self.settings.redis_url or self._dry_run:
            return

        # The Redis library is slow to import too.
        from extproc.replication.channel import Channel
        from extproc.replication.client import RedisClient
        from extproc.replication.load import SharedLoad
        from extproc.replication.replicator import Replicator
        from extproc.replication.snapshots import SnapshotSync
        from extproc.replication.store import SnapshotStore

        parts = self.parts
        name = secrets.token_hex(8)
        client = RedisClient(self.settings, self._pool_id)
        load = SharedLoad(name, parts.pool, parts.index, parts.tracker, parts.sessions, parts.peers, time.monotonic)
        channel = Channel(client, load, self.metrics, self.checks)
        snapshots = SnapshotSync(
            store=SnapshotStore(client, self.metrics),
            channel=channel,
            subscribers=self._events,
            pool=parts.pool,
            index=parts.index,
            caches=parts.caches,
            sessions=parts.sessions,
            metrics=self.metrics,
            checks=self.checks,
        )
        self.replicator = Replicator(client, channel, snapshots, parts.pool, parts.tracker)
        self._stack.push_async_callback(self.replicator.close)
        self._events.snapshots = snapshots
        self.state.replicas = lambda: 1 + len(load.peers)

    def _build_doctor(self) -> None:
        parts = self.parts
        self.doctor = Doctor(
            settings=self.settings,
            pool_id=self._pool_id,
            pool=parts.pool,
            probe=EngineProbe(self.settings, parts.pool, parts.index, self._events, self._client, self._recorder),
            tokenizers=self._tokenizer_state,
            remote_tokenizer_on=functools.partial(
                RemoteTokenizer, parts.pool, parts.outliers.out_of_service, self._client
            ),
            checks=self.checks,
            wait_for_start=self._wait_for_start,
        )

    async def _start_servers(self) -> None:
        settings = self.settings
        parts = self.parts
        await self.gateway.start()
        self.health = HealthServer(settings)
        self._stack.push_async_callback(self.health.stop)
        await self.health.start()

        if settings.proxy_port:
            await self._start_envoy(settings.proxy_port)

        explainer = Explainer(parts.picker, parts.pool, parts.caches, parts.tracker)
        self.admin = Admin(settings, self.state, explainer, self.doctor, self.metrics)
        self._stack.push_async_callback(self.admin.stop)
        await self.admin.start()
        self._keep_running(self._maintain, "maintenance")
        self._stack.callback(asyncio.create_task(self._become_ready()).cancel)
        if not settings.pool_name:
            # A script may send its first request as soon as the log says that we are serving.
            await _at_most(_FIRST_ANSWER_SECONDS, self._recorder.all_tried.wait())
        await asyncio.sleep(0)  # If there is nothing else to wait for, this lets us be ready before start-up returns.

    async def _start_envoy(self, port: int) -> None:
        settings = self.settings
        host = settings.listen_host
        pickers = [(reachable(host), self.gateway.port)]
        config = functools.partial(
            picking_config, host, port, pickers, settings.secure_serving, bool(self.workers), EngineTrust.of(settings)
        )
        self.envoy = Envoy(config(retries=await can_retry()))
        await self.envoy.start()
        self._stack.push_async_callback(self.envoy.stop)

    async def _tokenize(self, request: Request) -> Prompt:
        """Remote tokenizing needs the picker's pool, so the tokenizers are built after the picker that calls them."""
        return await self._tokenizers.tokenize(request)

    def _model_traits(self) -> CacheTraits:
        tokenizer = self._tokenizer_state.tokenizer
        drops_block = {"true": True, "false": False}.get(self.settings.speculative_block_drop)
        return CacheTraits(chunk_tokens=tokenizer.attention_chunk_size if tokenizer else None, drops_block=drops_block)

    def _set_endpoints(self, specs: list[EndpointSpec]) -> None:
        self._ranked_pool.update([replace(spec, tls=True) for spec in specs] if self.settings.engine_tls else specs)
        self._pool_known.set()

    def _endpoint_joined(self, endpoint: Endpoint) -> None:
        self._recorder.add(endpoint)
        self._events.add(endpoint)
        log.info("endpoint joined", endpoint=endpoint.id)

    def _endpoint_left(self, endpoint: Endpoint) -> None:
        self._events.remove(endpoint)
        self._recorder.remove(endpoint)
        self.checks.forget(endpoint.id)
        log.info("endpoint left", endpoint=endpoint.id)

    def _keep_running(self, loop: Callable[[], Awaitable[None]], name: str) -> None:
        self._stack.callback(keep_running(loop, name).cancel)

    async def _maintain(self) -> None:
        parts = self.parts
        selfcheck = SelfCheck(
            parts.pool,
            parts.index,
            parts.tracker,
            parts.outliers,
            parts.reservations.gateway_faults,
            self.metrics,
            self.checks,
            time.monotonic,
        )
        lag = 0.0
        while True:
            parts.maintain()
            self._client.reload_api_key()
            selfcheck.run(max(lag, self.workers.loop_lag) if self.workers else lag)
            due = time.monotonic() + _MAINTENANCE_SECONDS
            await asyncio.sleep(_MAINTENANCE_SECONDS)
            lag = time.monotonic() - due

    async def _become_ready(self) -> None:
        """A replica stays ready until it drains or has no worker left. Other trouble must not stop traffic."""
        await self._pool_known.wait()
        await self._events.wait_for(self._events.all_loaded, _SNAPSHOT_WAIT_SECONDS)
        # Otherwise the engine that happens to answer first would get all of the first requests.
        await _at_most(_FIRST_ANSWER_SECONDS, self._recorder.all_tried.wait())
        while True:
            self._readiness_changed.clear()
            await self._set_ready(not self._draining and (not self.workers or self.workers.serving > 0))
            await self._readiness_changed.wait()

    async def _set_ready(self, ready: bool) -> None:
        self._ready = ready
        await self.gateway.set_ready(ready)
        await self.health.set_ready(ready)

    async def _wait_for_start(self) -> None:
        await _at_most(_DISCOVERY_WAIT_SECONDS, self._discovery_tried.wait())
        if self.settings.tokenizer or not len(self.parts.pool):
            return
        if await _at_most(_MODEL_WAIT_SECONDS, self._recorder.model_named.wait()):
            await _at_most(_TOKENIZER_WAIT_SECONDS, self._tokenizer_state.settled.wait())


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, and then drain. A second signal ends the drain."""
    async with App(settings) as app:
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        gc.freeze()  # What was loaded at start-up never becomes garbage, so collections need not visit it.
        gc.set_threshold(_GC_THRESHOLD)
        log.info(
            "serving",
            grpc_port=app.gateway.port,
            grpc_health_port=app.health.port,
            metrics_port=app.admin.metrics_port,
            admin_port=app.admin.port,
            proxy_port=settings.proxy_port,
            workers=app.state.workers(),
        )
        await _first(signals.get(), *([app.envoy.process.wait()] if app.envoy else []))
        if app.envoy and app.envoy.process.returncode is not None:
            raise SettingsError(f"Envoy exited with status {app.envoy.process.returncode}")
        log.info("draining")
        await _first(app.drain(), signals.get())


async def diagnose(settings: Settings) -> dict[str, Any]:
    """Run the doctor on a set-up that no picker need be serving yet."""
    try:
        if settings.secure_serving:
            tls.Certificate(settings.cert_path, None)
        if settings.proxy_port:
            find_envoy()
        async with App(settings, dry_run=True) as app:
            return await app.doctor.run()
    except SettingsError as error:
        return report([(Finding("settings", "failure", str(error)), "")])


async def _at_most(seconds: float, wait: Awaitable[object]) -> bool:
    """Returns whether the wait ended in time."""
    try:
        async with asyncio.timeout(seconds):
            await wait
    except TimeoutError:
        return False
    return True


async def _first(*waits: Awaitable[object]) -> None:
    """Wait for the first of these to end, and cancel the others."""
    done, pending = await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()
