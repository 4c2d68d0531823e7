"""One pool as a worker has it: tokenizing, and the reading of a share of the engines."""

import asyncio
import contextlib
import functools
import time

from extproc.engines.client import EngineClient
from extproc.engines.listing import list_models
from extproc.engines.manager import EngineManager
from extproc.engines.ports import EventSource
from extproc.engines.sinks import Progress
from extproc.gateway.front import PoolEntry
from extproc.picker import RequestReader
from extproc.prompts.errors import LoadError
from extproc.scheduling.policies import Policies
from extproc.scheduling.pool import Pool
from extproc.settings import Settings
from extproc.telemetry.checks import Checks, ScopedChecks
from extproc.tokenization.media import MediaTokenizer
from extproc.tokenization.models import Model, Models
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.tokenization.store import TokenizerSource, TokenizerStore
from extproc.types import Endpoint, EndpointSpec, EngineInfo
from extproc.workers.link import Handlers, PoolLink
from extproc.workers.messages import PoolView
from extproc.workers.stand_ins import (
    RemoteChecks,
    RemoteMetrics,
    RemotePicker,
    RemoteRecorder,
    RemoteSources,
    RemoteVerifier,
)

_LOAD_RETRY_SECONDS = 30.0


class _TokenizerCopy:
    """Keeps this worker's tokenizer of one model the same as the router's. While it loads, an engine tokenizes."""

    def __init__(self, state: TokenizerState, store: TokenizerStore, checks: Checks) -> None:
        self._state = state
        self._store = store
        self._checks = checks
        self._wanted: TokenizerSource | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, wanted: TokenizerSource | None) -> None:
        if wanted == self._wanted:
            return
        self._wanted = wanted
        self._state.use(wanted, self._store.loaded(wanted) if wanted else None)
        self._checks.report("tokenizer", None)
        if self._task:
            self._task.cancel()
        if wanted and not self._state.tokenizer:
            self._state.settled.clear()
            self._task = asyncio.create_task(self._load_until_done(wanted))

    async def _load_until_done(self, wanted: TokenizerSource) -> None:
        while True:
            try:
                self._state.use(wanted, await self._store.load(wanted))
            except LoadError as error:
                problem = f"It cannot load the router's tokenizer, so an engine tokenizes its requests: {error}."
                self._checks.report("tokenizer", problem)
                self._state.settled.set()
                await asyncio.sleep(_LOAD_RETRY_SECONDS)
            else:
                self._checks.report("tokenizer", None)
                return


class WorkerPool:
    """Holds this pool's stand-ins, and handles the router's calls about it. `stack` stops what it starts."""

    def __init__(
        self,
        settings: Settings,
        link: PoolLink,
        client: EngineClient,
        store: TokenizerStore,
        threads: int,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self._link = link
        self._client = client
        self._store = store
        self._policies = Policies()
        self._pool = Pool(time.monotonic)  # This is a copy of the router's whole pool, for remote tokenizing.
        self._out_of_service: list[int] = []  # Only the router sees how requests end, so it names these slots.
        self._view: PoolView | None = None
        self._reading: dict[int, Endpoint] = {}
        self._metrics = RemoteMetrics(link)
        self._checks = RemoteChecks(link)
        self._copies: dict[str, _TokenizerCopy] = {}
        self._models = Models(self._build_model)
        stack.callback(self._models.close)
        tokenizers = TokenizerService(self._models, self._metrics, self._checks, threads)
        stack.callback(tokenizers.close)
        recorder = RemoteRecorder(link)
        self._engines = EngineManager(self._pool, client, recorder, recorder, self._metrics, self._checks)
        stack.push_async_callback(self._engines.close)
        self.entry = PoolEntry(
            RemotePicker(link, RequestReader(settings, self._policies, self._pool, tokenizers.tokenize, self._metrics)),
            self._pool,
            self._policies,
            self._metrics,
            self._checks,
            functools.partial(list_models, self._pool, lambda: self._out_of_service, client),
            functools.partial(link.call, "stores_response"),
            settings.hold_for_endpoints,
        )

    def handlers(self) -> Handlers:
        return {
            "add_endpoint": self._add_endpoint,
            "remove_endpoint": lambda endpoint_id: self._engines.remove(self._reading.pop(endpoint_id)),
            "read_models": self._engines.read_models,
            "request_snapshot": lambda endpoint_id: self._engines.request_snapshot(self._reading[endpoint_id]),
        }

    def set_view(self, view: PoolView) -> None:
        if view == self._view:
            return
        self._view = view
        self._policies.rewrites = view.rewrites
        self._pool.update(view.endpoints)
        for endpoint in self._pool:
            endpoint.info = view.endpoints[endpoint.spec]
        self._pool.refresh()
        self._out_of_service = [endpoint.slot for endpoint in self._pool if endpoint.spec in view.ejected]
        in_use = [model.state.tokenizer for model in self._models]  # A model that is built now may need one of these.
        self._models.follow(self._pool)
        for model in self._models:
            # A worker that starts while the pool is empty has only the stand-in, which follows the first model.
            theirs = view.models.get(model.info.model_key) or next(iter(view.models.values()))
            model.state.unavailable_reason = theirs.unavailable_reason
            model.sources.mismatched_apis = set(theirs.mismatched_apis)
            self._copies[model.info.model_key].follow(theirs.source)
        in_use.clear()

    async def wait_for_tokenizers(self) -> None:
        """Returns once no model is loading its tokenizer."""
        while loading := [each for each in self._models if each.state.source and not each.state.settled.is_set()]:
            await loading[0].state.settled.wait()

    def _build_model(self, info: EngineInfo) -> Model:
        key = info.model_key
        checks = ScopedChecks(self._checks, info.label)
        state = TokenizerState()
        sources = RemoteSources(self._link, key, state, self._metrics, checks)
        remote = RemoteTokenizer(self._pool, lambda: self._out_of_service, self._client, key)
        self._copies[key] = _TokenizerCopy(state, self._store, checks)

        def close() -> None:
            self._copies.pop(key).follow(None)
            checks.close()

        offer_sample = RemoteVerifier(self._link, key).offer
        return Model(info, state, sources, remote, MediaTokenizer(remote, checks), offer_sample, close)

    def _add_endpoint(
        self, endpoint_id: int, spec: EndpointSpec, info: EngineInfo, source: EventSource | None, progress: Progress
    ) -> None:
        endpoint = Endpoint(spec, endpoint_id)
        endpoint.info = info
        self._reading[endpoint_id] = endpoint
        self._engines.add(endpoint, source, progress)
