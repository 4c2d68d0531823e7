"""A worker's stand-ins for the parts that live in the router. Each passes its calls over the link.

`router_side.py` has the other end of every call here.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from extproc.engines.gauges import Gauges
from extproc.engines.info import ReportedPorts
from extproc.engines.ports import EventSource
from extproc.engines.sinks import Progress
from extproc.index.events import Event
from extproc.index.snapshot import Snapshot
from extproc.picker import RequestReader
from extproc.prompts.apis import Api
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.sources import TokenizerState, TokenSources
from extproc.tokenization.verifier import MAX_SAMPLE_BYTES, SAMPLE_SECONDS
from extproc.types import Endpoint, EngineError, EngineInfo, Outcome, Request, Reservation, ResponseEvent, TokenSource
from extproc.workers.link import PoolLink


class RemotePicker:
    """Rewrites and tokenizes here, and has the router do the rest of the pick. The body never leaves this process."""

    def __init__(self, link: PoolLink, reader: RequestReader) -> None:
        self._link = link
        self._reader = reader
        self._ids = itertools.count()

    async def pick(self, http: Request) -> Reservation:
        prompt = await self._reader.read(http)
        request_id = next(self._ids)
        try:
            route = await self._link.call("pick", request_id, replace(http, body=b""), prompt, len(http.body))
        except asyncio.CancelledError:
            # The client has left. The router may have queued the request, or already reserved it.
            self._link.notify("release", request_id, Outcome.ABORTED)
            raise
        return Reservation(request_id, route)

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None:
        self._link.notify("observe", reservation.id, event)

    def release(self, reservation: Reservation, outcome: Outcome) -> None:
        self._link.notify("release", reservation.id, outcome)


class RemoteRecorder:
    """Both the `EventSink` and the `ScrapeSink`. In a worker, an endpoint's slot is the id that the router gave it."""

    def __init__(self, link: PoolLink) -> None:
        self._link = link

    def record_info(self, endpoint: Endpoint, info: EngineInfo) -> None:
        endpoint.info = info
        self._link.notify("record_info", endpoint.slot, info)

    def record_api_key(self, endpoint: Endpoint, refused: bool) -> None:
        self._link.notify("record_api_key", endpoint.slot, refused)

    def record_gauges(self, endpoint: Endpoint, gauges: Gauges) -> None:
        self._link.notify("record_gauges", endpoint.slot, gauges)

    def record_started(self, endpoint: Endpoint) -> None:
        self._link.notify("record_started", endpoint.slot)

    def record_failure(self, endpoint: Endpoint, error: EngineError, answers: bool) -> None:
        self._link.notify("record_failure", endpoint.slot, error, answers)

    def record_progress(self, endpoint: Endpoint, progress: Progress) -> None:
        self._link.notify("record_progress", endpoint.slot, progress)

    def restore(self, endpoint: Endpoint, snapshot: Snapshot) -> None:
        self._link.notify("restore", endpoint.slot, snapshot)

    def merge_history(self, endpoint: Endpoint, snapshot: Snapshot, blocks_too: bool) -> None:
        self._link.notify("merge_history", endpoint.slot, snapshot, blocks_too)

    async def apply(self, endpoint: Endpoint, events: Sequence[Event], progress: Progress) -> None:
        await self._link.call("apply", endpoint.slot, events, progress, urgent=False)

    async def choose_source(self, endpoint: Endpoint, reported: ReportedPorts | None) -> EventSource | None:
        source: EventSource | None = await self._link.call("choose_source", endpoint.slot, reported, urgent=False)
        return source

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        snapshot: Snapshot | None = await self._link.call("load", endpoint.slot)
        return snapshot

    async def load_fresh(self, endpoint: Endpoint) -> Snapshot | None:
        snapshot: Snapshot | None = await self._link.call("load_fresh", endpoint.slot)
        return snapshot


class RemoteSources(TokenSources):
    """Tells the router which source of token ids is in use, so that a switch is reported once for the replica."""

    def __init__(self, link: PoolLink, model_key: str, state: TokenizerState, metrics: Metrics, checks: Checks) -> None:
        super().__init__(state, metrics, checks)
        self._model_key = model_key
        self._link = link
        self._sent: dict[tuple[str, bool], TokenSource] = {}

    def record(self, api_name: str, is_chat: bool, source: TokenSource, why_not_remote: str | None = None) -> None:
        # The router may go back to "local" by itself, so any other source is sent each time that it is used.
        if source != "local" or self._sent.get((api_name, is_chat)) != source:
            self._sent[api_name, is_chat] = source
            self._link.notify("record_source", self._model_key, api_name, is_chat, source, why_not_remote)


class RemoteVerifier:
    """Sends sample requests to the router's verifier, no faster than that can use them."""

    def __init__(self, link: PoolLink, model_key: str) -> None:
        self._link = link
        self._model_key = model_key
        self._sent_at: dict[Api, float] = {}

    def offer(self, api: Api, body: bytes) -> None:
        now = time.monotonic()
        if len(body) <= MAX_SAMPLE_BYTES and now - self._sent_at.get(api, -math.inf) >= SAMPLE_SECONDS:
            self._sent_at[api] = now
            self._link.notify("offer_sample", self._model_key, api, body)


class _RemoteInstrument:
    """A counter or a histogram."""

    def __init__(self, link: PoolLink, name: str, labels: tuple[str, ...] = ()) -> None:
        self._link = link
        self._name = name
        self._labels = labels

    def labels(self, *labels: str) -> "_RemoteInstrument":
        return _RemoteInstrument(self._link, self._name, labels)

    def inc(self, amount: float = 1) -> None:
        self._link.notify("record_metric", self._name, self._labels, amount)

    observe = inc


class RemoteMetrics(Metrics):
    """Counts in the router's metrics, so that there is one /metrics and no count dies with a worker."""

    def __init__(self, link: PoolLink) -> None:
        self._link = link
        super().__init__()

    def _counter(self, name: str, help_text: str, *labels: str) -> Any:
        return _RemoteInstrument(self._link, name)

    _histogram = _counter


class RemoteChecks(Checks):
    """Reports to the router's checks, and only when something changes."""

    def __init__(self, link: PoolLink) -> None:
        super().__init__()
        self._link = link
        self._sent: dict[tuple[str, str], tuple[str | None, bool]] = {}

    def report(self, name: str, problem: str | None, subject: str = "", hint: bool = False) -> None:
        if self._sent.get((name, subject)) != (problem, hint):
            self._sent[name, subject] = (problem, hint)
            self._link.notify("report_check", name, problem, subject, hint)
