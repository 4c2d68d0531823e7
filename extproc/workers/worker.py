"""Builds and runs one worker: the ext-proc server, tokenizing, and the reading of its share of the engines."""

import asyncio
import contextlib
import gc
import socket
import time

from extproc.engines.client import EngineClient
from extproc.engines.manager import EngineManager
from extproc.engines.open_files import raise_open_files_limit
from extproc.engines.ports import EventSource
from extproc.engines.sinks import Progress
from extproc.gateway.server import Gateway, SharedPort
from extproc.gateway.tls import Certificate
from extproc.picker import RequestReader
from extproc.prompts.errors import LoadError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.scheduling.policies import Policies
from extproc.scheduling.pool import Pool
from extproc.telemetry.checks import Checks
from extproc.telemetry.tasks import keep_running
from extproc.telemetry.traces import Traces
from extproc.tokenization.files import load_as_written, load_tokenizer
from extproc.tokenization.loader import load_on_daemon_thread
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.types import Endpoint, EndpointSpec, EngineInfo
from extproc.workers.link import Handlers, Link
from extproc.workers.messages import RouterView, TokenizerChoice, WorkerConfig
from extproc.workers.stand_ins import (
    RemoteChecks,
    RemoteMetrics,
    RemotePicker,
    RemoteRecorder,
    RemoteSources,
    RemoteVerifier,
)

_HEARTBEAT_SECONDS = 1.0
_LOAD_RETRY_SECONDS = 30.0
_GC_THRESHOLD = 10_000  # At Python's default of 700, a pass over a few hundred streams sets off useless collections.


class _TokenizerCopy:
    """Keeps this worker's tokenizer the same as the router's. While it loads, an engine tokenizes."""

    def __init__(self, config: WorkerConfig, state: TokenizerState, checks: Checks) -> None:
        self._config = config
        self._state = state
        self._checks = checks
        self._wanted: TokenizerChoice | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, wanted: TokenizerChoice | None) -> None:
        if wanted == self._wanted:
            return
        self._wanted = wanted
        self._state.tokenizer = None
        self._checks.report("tokenizer", None)
        if self._task:
            self._task.cancel()
        self._task = asyncio.create_task(self._load_until_done(wanted)) if wanted else None

    async def _load_until_done(self, wanted: TokenizerChoice) -> None:
        while True:
            try:
                self._state.tokenizer = await load_on_daemon_thread(lambda _: self._load(wanted), wanted.name)
            except LoadError as error:
                problem = f"It cannot load the router's tokenizer, so an engine tokenizes its requests: {error}."
                self._checks.report("tokenizer", problem)
                self._state.settled.set()
                await asyncio.sleep(_LOAD_RETRY_SECONDS)
            else:
                self._checks.report("tokenizer", None)
                return

    def _load(self, wanted: TokenizerChoice) -> ChatTokenizer:
        tokenizer = load_tokenizer(wanted.name, self._config.chat_template, self._config.settings.chat_template_kwargs)
        return tokenizer if wanted.differs_from_file else load_as_written(tokenizer) or tokenizer


class Worker:
    """Holds the worker's parts, and handles the router's calls."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._link = Link()
        self._policies = Policies()
        self._pool = Pool(time.monotonic)  # This is a copy of the router's whole pool, for remote tokenizing.
        self._out_of_service: list[int] = []  # Only the router sees how requests end, so it names these slots.
        self._tokenizer_state = TokenizerState()
        self._reading: dict[int, Endpoint] = {}
        self._draining = False

    async def run(self, connected: socket.socket) -> None:
        """Run until the router closes the link, or ends."""
        raise_open_files_limit()
        async with contextlib.AsyncExitStack() as stack:
            self._build(stack)
            handlers: Handlers = {
                "serve": self._serve,
                "set_ready": self._gateway.set_ready,
                "drain": self._drain,
                "set_view": self._set_view,
                "add_endpoint": self._add_endpoint,
                "remove_endpoint": lambda endpoint_id: self._engines.remove(self._reading.pop(endpoint_id)),
                "read_models": self._engines.read_models,
                "request_snapshot": lambda endpoint_id: self._engines.request_snapshot(self._reading[endpoint_id]),
            }
            await self._link.open(connected, handlers)
            stack.callback(keep_running(self._heartbeat, "heartbeat").cancel)
            await self._link.closed.wait()

    def _build(self, stack: contextlib.AsyncExitStack) -> None:
        settings = self._config.settings
        link = self._link
        state = self._tokenizer_state
        metrics = RemoteMetrics(link)
        checks = RemoteChecks(link)
        traces = Traces() if settings.tracing else None
        if traces:
            stack.push_async_callback(asyncio.to_thread, traces.close)
        self._client = EngineClient(settings)
        stack.push_async_callback(self._client.close)

        self._tokenizer_copy = _TokenizerCopy(self._config, state, checks)
        self._sources = RemoteSources(link, state, metrics, checks)
        remote = RemoteTokenizer(self._pool, lambda: self._out_of_service, self._client)
        tokenizers = TokenizerService(
            state, remote, metrics, checks, self._sources, RemoteVerifier(link).offer, self._config.threads
        )
        stack.callback(tokenizers.close)
        picker = RemotePicker(link, RequestReader(settings, self._policies, tokenizers.tokenize, metrics))
        key_pair = self._config.key_pair
        self._certificate = Certificate(settings.cert_path, None, key_pair) if key_pair else None
        shared = SharedPort(self._config.port, self._certificate)
        self._gateway = Gateway(settings, picker, metrics, checks, traces, shared)
        stack.push_async_callback(self._gateway.stop)

        recorder = RemoteRecorder(link)
        self._engines = EngineManager(self._pool, self._client, recorder, recorder, metrics, checks)
        stack.callback(self._engines.close)

    def _serve(self, view: RouterView) -> object:
        # The view is taken at once, and not in the coroutine, because a newer one may be the very next message.
        self._set_view(view)
        return self._listen(wait_for_tokenizer=view.tokenizer is not None)

    async def _listen(self, wait_for_tokenizer: bool) -> None:
        """The kernel gives us connections as soon as we listen, so the tokenizer is loaded first."""
        if wait_for_tokenizer:
            await self._tokenizer_state.settled.wait()
        gc.freeze()  # What was loaded at start-up never becomes garbage, so collections need not visit it.
        gc.set_threshold(_GC_THRESHOLD)
        if not self._draining:
            await self._gateway.start()

    async def _drain(self, seconds: float) -> None:
        self._draining = True
        await self._gateway.drain(seconds)

    def _set_view(self, view: RouterView) -> None:
        if self._certificate and view.key_pair:
            self._certificate.last_good = view.key_pair
        self._policies.rewrites = view.rewrites
        self._pool.update(view.endpoints)
        for endpoint in self._pool:
            endpoint.info = view.endpoints[endpoint.spec]
        self._pool.refresh()
        self._out_of_service = [endpoint.slot for endpoint in self._pool if endpoint.spec in view.ejected]
        self._tokenizer_state.follow(self._pool.max_context, self._pool.rules)
        self._tokenizer_state.unavailable_reason = view.tokenizer_unavailable_reason
        self._sources.mismatched_apis = set(view.mismatched_apis)
        self._tokenizer_copy.follow(view.tokenizer)

    def _add_endpoint(
        self, endpoint_id: int, spec: EndpointSpec, info: EngineInfo, source: EventSource | None, progress: Progress
    ) -> None:
        endpoint = Endpoint(spec, endpoint_id)
        endpoint.info = info
        self._reading[endpoint_id] = endpoint
        self._engines.add(endpoint, source, progress)

    async def _heartbeat(self) -> None:
        lag = 0.0
        while True:
            self._link.notify("heartbeat", lag, self._gateway.buffered_bytes)
            self._client.reload_api_key()
            due = time.monotonic() + _HEARTBEAT_SECONDS
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            lag = time.monotonic() - due
