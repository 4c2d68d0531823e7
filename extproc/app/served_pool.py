"""Builds the parts that one pool has for itself, and hands each class the parts that it uses."""

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import structlog

from extproc.diagnostics.admin import PoolAdmin
from extproc.diagnostics.doctor import Doctor
from extproc.diagnostics.explain import Explainer
from extproc.diagnostics.probe import EngineProbe
from extproc.diagnostics.selfcheck import SelfCheck
from extproc.diagnostics.state import ReplicaFacts, State
from extproc.discovery.static import StaticPool
from extproc.engines.client import EngineClient
from extproc.engines.event_recorder import EventRecorder
from extproc.engines.listing import list_models
from extproc.engines.manager import EngineManager
from extproc.engines.ports import EventPorts
from extproc.engines.ranks import RankedPool
from extproc.engines.recorder import EngineRecorder
from extproc.engines.refresh import ModelRefresher
from extproc.engines.sinks import Readers
from extproc.gateway.front import PoolEntry
from extproc.picker import build_picker
from extproc.settings import Settings
from extproc.shadow.estimate import ShadowEstimate
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import at_most, keep_running
from extproc.tokenization.builder import ModelBuilder
from extproc.tokenization.flags import TokenizerFlags
from extproc.tokenization.models import Models
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.store import TokenizerStore
from extproc.types import CacheTraits, Endpoint, EndpointSpec, Prompt, Request
from extproc.workers.router_side import RouterServices
from extproc.workers.view import ViewSource

if TYPE_CHECKING:
    from extproc.discovery.operator import SharedWatch
    from extproc.replication.replicator import Replicator

log = structlog.get_logger()

FIRST_ANSWER_SECONDS = 1.0
_SNAPSHOT_WAIT_SECONDS = 4.0
# The doctor waits this long for discovery, for an engine to name its model, and for that model's tokenizer.
_DISCOVERY_WAIT_SECONDS = 30.0
_MODEL_WAIT_SECONDS = 4.0
_TOKENIZER_WAIT_SECONDS = 120.0


class ServedPool:
    """One pool's picker, index, load, models, checks and metrics. `stack` stops what it starts."""

    def __init__(
        self, name: str, settings: Settings, secret: bytes, client: EngineClient, stack: contextlib.AsyncExitStack
    ) -> None:
        self.name = name
        self.settings = settings
        self._client = client
        self._stack = stack
        self._log_fields = {"pool": name} if settings.pool else {}
        self.metrics = Metrics()
        self.checks = Checks(**self._log_fields)
        self.parts = build_picker(settings, secret, self._tokenize, self.metrics)
        self.replicator: Replicator | None = None
        self.shadow: ShadowEstimate | None = None
        self._remote_tokenizer = functools.partial(
            RemoteTokenizer, self.parts.pool, self.parts.outliers.out_of_service, client
        )
        # This names the pool in Redis. In Kubernetes it is the InferencePool's namespace and name.
        self._id = f"-/{name}" if name else "-"
        self._known = asyncio.Event()  # It is set once discovery has given a list of endpoints, even an empty one.
        self._discovery_tried = asyncio.Event()
        self._connect_engines()
        self._selfcheck = SelfCheck(
            self.parts.pool,
            self.parts.index,
            self.parts.tracker,
            self.parts.outliers,
            self.parts.reservations.gateway_faults,
            self.metrics,
            self.checks,
            time.monotonic,
        )

    def start_tokenization(self, flags: TokenizerFlags, store: TokenizerStore) -> None:
        self._store = store
        self.models = Models(ModelBuilder(flags, store, self._remote_tokenizer, self.metrics, self.checks).build)
        self._stack.callback(self.models.close)
        self.parts.pool.on_refresh.append(self.models.follow)
        self._tokenizers = TokenizerService(self.models, self.metrics, self.checks)
        self._stack.callback(self._tokenizers.close)

    def entry(self) -> PoolEntry:
        """What an ext-proc port in this process needs."""
        parts = self.parts

        async def stores_response(response_id: str) -> bool:
            return parts.reservations.storing(response_id) is not None

        lister = functools.partial(list_models, parts.pool, parts.outliers.out_of_service, self._client)
        holds = self.settings.hold_for_endpoints
        return PoolEntry(
            parts.picker, parts.pool, parts.policies, self.metrics, self.checks, lister, stores_response, holds
        )

    def services(self) -> RouterServices:
        """What workers need."""
        parts = self.parts
        return RouterServices(
            picker=parts.picker,
            pool=parts.pool,
            flow_control=parts.flow_control,
            reservations=parts.reservations,
            events=self.events,
            scrapes=self.recorder,
            models=self.models,
            metrics=self.metrics,
            checks=self.checks,
            view=ViewSource(parts.pool, parts.policies, parts.outliers, self.models).current,
        )

    def start_reading(self, workers: Readers | None) -> None:
        """Have the workers read the engines, or else this process."""
        parts = self.parts
        if workers:
            self.events.readers = workers
        else:
            manager = EngineManager(parts.pool, self._client, self.events, self.recorder, self.metrics, self.checks)
            self._stack.push_async_callback(manager.close)
            self.events.readers = manager
        refresher = ModelRefresher(parts.pool, self.events.readers)
        parts.reservations.on_model_in_doubt = refresher.request
        self._keep_running(refresher.run, "models")
        self._keep_running(lambda: parts.flow_control.run(parts.picker.schedule), "flow-control")

    async def start_discovery(self, watch: "SharedWatch | None", replica: ReplicaFacts, dry_run: bool) -> None:
        """Replication starts before the first endpoint joins, so that each one can load its snapshot."""
        settings = self.settings
        self._build_state(replica)
        if watch:
            self._id = f"{watch.api.namespace}/{self.name}"
        if settings.redis_url and not dry_run:
            self._start_replication()
        if not watch:
            static = StaticPool(settings, self.checks, self._set_endpoints, self.name)
            await static.start()
            self._discovery_tried.set()
            self._keep_running(static.run, "discovery")
            return

        # The Kubernetes libraries take seconds to import, so they are imported only when needed.
        from extproc.discovery.operator import Operator
        from extproc.discovery.status import StatusWriter

        operator = Operator(settings, watch, self.checks, self.parts.policies, self._set_endpoints)
        self._discovery_tried = operator.tried
        self._keep_running(operator.run, "discovery")
        if settings.prefix_index:
            writer = StatusWriter(watch.api, settings.prefix_index, self.state.json, self.checks)
            if dry_run:
                await writer.step(dry_run=True)
            else:
                self._keep_running(writer.run, "status")

    def admin(self) -> PoolAdmin:
        parts = self.parts
        doctor = Doctor(
            settings=self.settings,
            pool_id=self._id,
            pool=parts.pool,
            probe=EngineProbe(self.settings, parts.pool, parts.index, self.events, self._client, self.recorder),
            models=self.models,
            store=self._store,
            remote_tokenizer_on=lambda endpoint: self._remote_tokenizer(only=endpoint),
            checks=self.checks,
            wait_for_start=self._wait_for_start,
        )
        explainer = Explainer(parts.picker, parts.pool, parts.caches, parts.tracker)
        return PoolAdmin(self.state, explainer, doctor, parts.journal, self.shadow)

    async def wait_until_ready(self) -> None:
        await self._known.wait()
        await self.events.wait_for(self.events.all_loaded, _SNAPSHOT_WAIT_SECONDS)
        # Otherwise the engine that happens to answer first would get all of the first requests.
        await at_most(FIRST_ANSWER_SECONDS, self.recorder.all_tried.wait())

    def maintain(self, loop_lag: float) -> None:
        """Call this about once a second."""
        self.parts.maintain()
        self._selfcheck.run(loop_lag)
        if self.shadow:
            self.shadow.maintain()

    def _connect_engines(self) -> None:
        parts = self.parts
        self.recorder = EngineRecorder(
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
        self.recorder.on_ranks = self._ranked_pool.set_ranks
        self.recorder.model_traits = self._model_traits
        self.events = EventRecorder(parts.caches, EventPorts(self.settings, self.checks))
        parts.pool.on_join.append(self._endpoint_joined)
        parts.pool.on_leave.append(self._endpoint_left)

    def _build_state(self, replica: ReplicaFacts) -> None:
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
            replica=replica,
            sequence=self.events.sequence,
            models=self.models,
            name=self.name,
        )

    def _start_replication(self) -> None:
        # The Redis library is slow to import too.
        from extproc.replication.channel import Channel
        from extproc.replication.client import RedisClient
        from extproc.replication.load import SharedLoad
        from extproc.replication.replicator import Replicator
        from extproc.replication.snapshots import SnapshotSync
        from extproc.replication.store import SnapshotStore
        from extproc.replication.strangers import StrangerCheck

        parts = self.parts
        name = secrets.token_hex(8)
        client = RedisClient(self.settings, self._id)
        load = SharedLoad(name, parts.pool, parts.index, parts.tracker, parts.sessions, parts.peers, time.monotonic)
        channel = Channel(client, load, self.metrics, self.checks)
        snapshots = SnapshotSync(
            store=SnapshotStore(client, self.metrics),
            channel=channel,
            subscribers=self.events,
            pool=parts.pool,
            index=parts.index,
            caches=parts.caches,
            sessions=parts.sessions,
            metrics=self.metrics,
            checks=self.checks,
        )
        self.replicator = Replicator(client, channel, snapshots, parts.pool, parts.tracker)
        self._stack.push_async_callback(self.replicator.close)
        self._keep_running(StrangerCheck(client, parts.pool, self.checks).run, "index-secret")
        self.events.snapshots = snapshots
        self.state.replicas = lambda: 1 + len(load.peers)

    async def _tokenize(self, request: Request) -> Prompt:
        """Remote tokenizing needs the picker's pool, so the tokenizers are built after the picker that calls them."""
        return await self._tokenizers.tokenize(request)

    def _model_traits(self, endpoint: Endpoint) -> CacheTraits:
        tokenizer = self.models.of(endpoint.info).state.tokenizer
        drops_block = {"true": True, "false": False}.get(self.settings.speculative_block_drop)
        return CacheTraits(chunk_tokens=tokenizer.attention_chunk_size if tokenizer else None, drops_block=drops_block)

    def _set_endpoints(self, specs: list[EndpointSpec]) -> None:
        self._ranked_pool.update([replace(spec, tls=True) for spec in specs] if self.settings.engine_tls else specs)
        self._known.set()

    def _endpoint_joined(self, endpoint: Endpoint) -> None:
        self.recorder.add(endpoint)
        self.events.add(endpoint)
        log.info("endpoint joined", endpoint=endpoint.id, **self._log_fields)

    def _endpoint_left(self, endpoint: Endpoint) -> None:
        self.events.remove(endpoint)
        self.recorder.remove(endpoint)
        self.checks.forget(endpoint.id)
        log.info("endpoint left", endpoint=endpoint.id, **self._log_fields)

    def _keep_running(self, loop: Callable[[], Awaitable[None]], name: str) -> None:
        self._stack.callback(keep_running(loop, name).cancel)

    async def _wait_for_start(self) -> None:
        await at_most(_DISCOVERY_WAIT_SECONDS, self._discovery_tried.wait())
        await at_most(_MODEL_WAIT_SECONDS, self.recorder.all_tried.wait())
        if self.settings.tokenizer or not len(self.parts.pool):
            return
        if await at_most(_MODEL_WAIT_SECONDS, self.recorder.model_named.wait()):
            await at_most(_TOKENIZER_WAIT_SECONDS, asyncio.gather(*(each.state.settled.wait() for each in self.models)))
