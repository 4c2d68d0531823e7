"""What the router does with the calls of one worker. `stand_ins.py` has the other end of every call here."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from extproc.engines.event_recorder import EventRecorder
from extproc.engines.ports import EventSource
from extproc.engines.recorder import EngineRecorder
from extproc.engines.sinks import Progress
from extproc.picker import Picker
from extproc.scheduling.flow_control import FlowControl
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import TokenizedRequest
from extproc.scheduling.reservations import Reservations
from extproc.telemetry.checks import Checks, ScopedChecks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.models import Models
from extproc.types import Endpoint, Outcome, Prompt, RefusedError, Request, Reservation, ResponseEvent, Route
from extproc.workers.link import Handlers, PoolLink
from extproc.workers.messages import PoolView

_SCRAPE_CALLS = ("record_info", "record_api_key", "record_started", "record_gauges", "record_failure")
_EVENT_CALLS = ("record_progress", "load", "load_fresh", "restore", "merge_history")


class WorkerRequests:
    """The requests of one worker, by the ids that it gave them. If it dies, `release_all` ends them."""

    def __init__(self, picker: Picker, flow_control: FlowControl) -> None:
        self._picker = picker
        self._flow_control = flow_control
        self._reserved: dict[int, Reservation] = {}
        self._queued: dict[int, asyncio.Task[Route]] = {}

    def pick(self, request_id: int, http: Request, prompt: Prompt, body_bytes: int) -> Any:
        """The second half of `Picker.pick`. It returns the route, or for a queued request a coroutine that gives it."""
        request = self._picker.with_prompt(http, prompt, body_bytes)
        reservation = self._picker.schedule(request)
        if reservation:
            self._reserved[request_id] = reservation
            return reservation.route
        waiting = asyncio.create_task(self._wait(request_id, request))
        self._queued[request_id] = waiting
        return _route_unless_released(waiting)

    def observe(self, request_id: int, event: ResponseEvent) -> None:
        self._picker.observe(self._reserved[request_id], event)

    def release(self, request_id: int, outcome: Outcome) -> None:
        if waiting := self._queued.pop(request_id, None):
            waiting.cancel()
        if reservation := self._reserved.pop(request_id, None):
            self._picker.release(reservation, outcome)

    def release_all(self) -> None:
        for request_id in [*self._queued, *self._reserved]:
            self.release(request_id, Outcome.ABORTED)

    async def _wait(self, request_id: int, request: TokenizedRequest) -> Route:
        try:
            reservation = await self._flow_control.wait(request)
        finally:
            self._queued.pop(request_id, None)
        self._reserved[request_id] = reservation
        return reservation.route


async def _route_unless_released(waiting: asyncio.Task[Route]) -> Route:
    """Every call must be answered, even one whose client has left, or the worker would keep its record for ever."""
    await asyncio.wait([waiting])
    if waiting.cancelled():
        raise RefusedError(499, "client-left", "The client left while the request was queued.")
    return waiting.result()


class WorkerEngines:
    """The endpoints that one worker reads.

    Each gets an id that is never used again, so a message that crosses the endpoint's removal is dropped, and cannot be
    taken for one about a new endpoint in the same slot.
    """

    def __init__(self, link: PoolLink) -> None:
        self._link = link
        self._next_id = itertools.count()
        self._endpoints: dict[int, Endpoint] = {}
        self.ids: dict[Endpoint, int] = {}

    def add(self, endpoint: Endpoint, source: EventSource | None, progress: Progress) -> None:
        endpoint_id = next(self._next_id)
        self.ids[endpoint] = endpoint_id
        self._endpoints[endpoint_id] = endpoint
        self._link.notify("add_endpoint", endpoint_id, endpoint.spec, endpoint.info, source, progress)

    def remove(self, endpoint: Endpoint) -> None:
        endpoint_id = self.ids.pop(endpoint)
        del self._endpoints[endpoint_id]
        self._link.notify("remove_endpoint", endpoint_id)

    def request_snapshot(self, endpoint: Endpoint) -> None:
        self._link.notify("request_snapshot", self.ids[endpoint])

    def by_id(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Turn a method that takes an endpoint into a handler that takes its id."""

        def handler(endpoint_id: int, *arguments: Any) -> Any:
            endpoint = self._endpoints.get(endpoint_id)
            return method(endpoint, *arguments) if endpoint else None

        return handler


@dataclass(frozen=True, slots=True)
class RouterServices:
    """The parts of one pool that workers call."""

    picker: Picker
    pool: Pool
    flow_control: FlowControl
    reservations: Reservations
    events: EventRecorder
    scrapes: EngineRecorder
    models: Models
    metrics: Metrics
    checks: Checks
    view: Callable[[], PoolView]


class WorkerShare:
    """All that one worker holds of one pool."""

    def __init__(self, name: str, link: PoolLink, services: RouterServices) -> None:
        self._services = services
        self._requests = WorkerRequests(services.picker, services.flow_control)
        self._checks = ScopedChecks(services.checks, name)
        self.link = link
        self.engines = WorkerEngines(link)

    def handlers(self) -> Handlers:
        services = self._services
        engines = self.engines
        return {
            "pick": self._requests.pick,
            "observe": self._requests.observe,
            "release": self._requests.release,
            "stores_response": lambda response_id: services.reservations.storing(response_id) is not None,
            **{name: engines.by_id(getattr(services.scrapes, name)) for name in _SCRAPE_CALLS},
            **{name: engines.by_id(getattr(services.events, name)) for name in _EVENT_CALLS},
            "apply": engines.by_id(_without_waiting(services.events.apply)),
            "choose_source": engines.by_id(_without_waiting(services.events.choose_source)),
            "record_source": self._record_source,
            "offer_sample": self._offer_sample,
            "record_metric": services.metrics.record,
            "report_check": self._checks.report,
        }

    def release(self) -> None:
        """The worker has ended."""
        self._requests.release_all()
        self._checks.close()
        for endpoint in self.engines.ids:
            self._services.events.reading_stopped(endpoint)

    def _record_source(self, model_key: str, *arguments: Any) -> None:
        if model := self._services.models.get(model_key):
            model.sources.record(*arguments)

    def _offer_sample(self, model_key: str, *arguments: Any) -> None:
        if model := self._services.models.get(model_key):
            model.offer_sample(*arguments)


def _without_waiting(method: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
    """Run a method that is async only for the worker's sake. In a task, it would run after later messages."""

    def handler(*arguments: Any) -> Any:
        try:
            method(*arguments).send(None)
        except StopIteration as finished:
            return finished.value
        raise RuntimeError(f"{method.__name__} must not await")

    return handler
