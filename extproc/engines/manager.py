"""Starts and stops the connections to the engines that this process reads."""

import asyncio
from collections.abc import Sized
from dataclasses import dataclass

from extproc.engines import sockets
from extproc.engines.budget import EventBudget
from extproc.engines.client import EngineClient
from extproc.engines.open_files import open_files_problem
from extproc.engines.ports import EventSource
from extproc.engines.schedule import ReadSchedule
from extproc.engines.scraper import Scraper
from extproc.engines.sinks import EventSink, Progress, ScrapeSink
from extproc.engines.subscriber import Subscriber
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running
from extproc.types import Endpoint

_STOP_SECONDS = 2.0


@dataclass(slots=True)
class _Connection:
    subscriber: Subscriber
    scraper: Scraper
    tasks: list[asyncio.Task[None]]
    reading_models: asyncio.Task[bool] | None = None


class EngineManager:
    """Runs a `Subscriber` and a `Scraper` for each endpoint. They share one ZeroMQ context and one HTTP client.

    `pool` is the whole pool, of which a worker reads only a share. Its size sets the pace of the reading.

    An endpoint for which there are not enough open files waits until another leaves. Meanwhile it still gets requests,
    and is routed by history.
    """

    def __init__(
        self,
        pool: Sized,
        client: EngineClient,
        events: EventSink,
        scrapes: ScrapeSink,
        metrics: Metrics,
        checks: Checks,
    ) -> None:
        self._pool = pool
        self._client = client
        self._events = events
        self._scrapes = scrapes
        self._metrics = metrics
        self._checks = checks
        self._context = sockets.new_context()
        self._connections: dict[Endpoint, _Connection] = {}
        self._budget = EventBudget(pool, self._connections)
        self._waiting: dict[Endpoint, tuple[EventSource | None, Progress]] = {}
        self._stopping: set[asyncio.Task[object]] = set()  # These tasks are cancelled, and have not ended yet.
        self._closed = False

    def add(self, endpoint: Endpoint, source: EventSource | None, progress: Progress) -> None:
        if self._closed:
            return  # Discovery may report a pod while `close` waits.
        self._waiting[endpoint] = (source, progress)
        self._connect_waiting()

    def remove(self, endpoint: Endpoint) -> None:
        self._waiting.pop(endpoint, None)
        self._checks.report("open-files", None, endpoint.id)
        if connection := self._connections.pop(endpoint, None):
            for task in filter(None, [*connection.tasks, connection.reading_models]):
                task.cancel()
                self._stopping.add(task)
                task.add_done_callback(self._stopping.discard)
            connection.subscriber.close()
        self._connect_waiting()

    def request_snapshot(self, endpoint: Endpoint) -> None:
        if connection := self._connections.get(endpoint):
            connection.subscriber.request_snapshot()

    def read_models(self) -> None:
        for connection in self._connections.values():
            if not connection.reading_models or connection.reading_models.done():
                connection.reading_models = asyncio.create_task(connection.scraper.read_models())

    async def close(self) -> None:
        self._closed = True
        self._waiting.clear()
        for endpoint in list(self._connections):
            self.remove(endpoint)
        if self._stopping:
            # A task that is in a replay must take its socket out of the event loop before the socket is destroyed.
            await asyncio.wait(self._stopping, timeout=_STOP_SECONDS)
        self._context.destroy(0)

    def _connect_waiting(self) -> None:
        while self._waiting and not open_files_problem(len(self._connections) + 1):
            endpoint = next(iter(self._waiting))
            self._connect(endpoint, *self._waiting.pop(endpoint))
            self._checks.report("open-files", None, endpoint.id)
        problem = open_files_problem(len(self._connections) + len(self._waiting))
        for endpoint in self._waiting:
            # We cannot ask it, and our own limit must not take it out of service.
            self._scrapes.record_started(endpoint)
            self._checks.report("open-files", f"Its events and metrics are not read. {problem}", endpoint.id)

    def _connect(self, endpoint: Endpoint, source: EventSource | None, progress: Progress) -> None:
        subscriber = Subscriber(endpoint, progress, self._budget, self._events, self._context, self._metrics)
        schedule = ReadSchedule(self._connections)
        scraper = Scraper(endpoint, self._pool, schedule, self._client, self._scrapes, self._events, subscriber)
        if source:
            subscriber.listen(source)
        tasks = [keep_running(lambda: subscriber.run(scraper.scrape), "events"), keep_running(scraper.run, "scrape")]
        self._connections[endpoint] = _Connection(subscriber, scraper, tasks)
