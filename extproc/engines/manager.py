"""Starts and stops the connections to the engines that this process reads."""

import asyncio
from collections.abc import Sized
from dataclasses import dataclass

from extproc.engines import sockets
from extproc.engines.client import EngineClient
from extproc.engines.ports import EventSource
from extproc.engines.scraper import Scraper
from extproc.engines.sinks import EventSink, Progress, ScrapeSink
from extproc.engines.subscriber import Subscriber
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running
from extproc.types import Endpoint


@dataclass(frozen=True, slots=True)
class _Connection:
    subscriber: Subscriber
    tasks: list[asyncio.Task[None]]


class EngineManager:
    """Runs a `Subscriber` and a `Scraper` for each endpoint. They share one ZeroMQ context and one HTTP client.

    `pool` is the whole pool, of which a worker reads only a share. Its size sets the pace of the reading.
    """

    def __init__(
        self, pool: Sized, client: EngineClient, events: EventSink, scrapes: ScrapeSink, metrics: Metrics
    ) -> None:
        self._pool = pool
        self._client = client
        self._events = events
        self._scrapes = scrapes
        self._metrics = metrics
        self._context = sockets.new_context()
        self._connections: dict[Endpoint, _Connection] = {}

    def add(self, endpoint: Endpoint, source: EventSource | None, progress: Progress) -> None:
        subscriber = Subscriber(endpoint, progress, self._pool, self._events, self._context, self._metrics)
        scraper = Scraper(endpoint, self._client, self._scrapes, self._events, subscriber)
        if source:
            subscriber.listen(source)
        tasks = [keep_running(lambda: subscriber.run(scraper.scrape), "events"), keep_running(scraper.run, "scrape")]
        self._connections[endpoint] = _Connection(subscriber, tasks)

    def remove(self, endpoint: Endpoint) -> None:
        connection = self._connections.pop(endpoint)
        for task in connection.tasks:
            task.cancel()
        connection.subscriber.close()

    def request_snapshot(self, endpoint: Endpoint) -> None:
        self._connections[endpoint].subscriber.request_snapshot()

    def close(self) -> None:
        for endpoint in list(self._connections):
            self.remove(endpoint)
        self._context.destroy(0)
