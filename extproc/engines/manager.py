"""Starts and stops the connections to each engine as it joins and leaves the pool."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from extproc.engines import sockets
from extproc.engines.client import EngineClient
from extproc.engines.ports import EventPorts
from extproc.engines.recorder import EngineRecorder
from extproc.engines.recovery import SnapshotSource
from extproc.engines.scraper import Scraper
from extproc.engines.subscriber import Subscriber
from extproc.index.snapshot import Position
from extproc.load.caches import CacheView
from extproc.scheduling.pool import Pool
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running
from extproc.types import Endpoint


@dataclass(frozen=True, slots=True)
class _Connection:
    subscriber: Subscriber
    tasks: list[asyncio.Task[None]]


class EngineManager:
    """Runs a `Subscriber` and a `Scraper` for each endpoint. They share one ZeroMQ context and one HTTP client."""

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        caches: CacheView,
        client: EngineClient,
        recorder: EngineRecorder,
        metrics: Metrics,
        checks: Checks,
    ) -> None:
        self._pool = pool
        self._caches = caches
        self._client = client
        self._recorder = recorder
        self._metrics = metrics
        self._checks = checks
        self._ports = EventPorts(settings, checks)
        self._context = sockets.new_context()
        self._connections: dict[Endpoint, _Connection] = {}
        # Snapshot sync needs our positions, so it is built after this class and set here before any endpoint is added.
        self.snapshots: SnapshotSource | None = None

    def add(self, endpoint: Endpoint) -> None:
        subscriber = Subscriber(endpoint, self._pool, self._caches, self._context, self.snapshots, self._metrics)
        scraper = Scraper(endpoint, self._client, self._ports, self._recorder, subscriber, self._checks)
        if endpoint.spec.events_port:
            # The port is already known, so subscribing need not wait for the engine to answer over HTTP.
            subscriber.listen(self._ports.choose(endpoint))
        tasks = [keep_running(lambda: subscriber.run(scraper.scrape), "events"), keep_running(scraper.run, "scrape")]
        self._connections[endpoint] = _Connection(subscriber, tasks)

    def remove(self, endpoint: Endpoint) -> None:
        connection = self._connections.pop(endpoint)
        for task in connection.tasks:
            task.cancel()
        connection.subscriber.close()
        self._ports.remove(endpoint)
        self._recorder.remove(endpoint)

    def close(self) -> None:
        for endpoint in list(self._connections):
            self.remove(endpoint)
        self._context.destroy(0)

    def sequence(self, endpoint: Endpoint) -> int | None:
        return self._connections[endpoint].subscriber.sequencer.sequence

    def position(self, endpoint: Endpoint) -> Position | None:
        return self._connections[endpoint].subscriber.position

    def request_snapshot(self, endpoint: Endpoint) -> None:
        self._connections[endpoint].subscriber.request_snapshot()

    async def wait_until_loaded(self) -> None:
        """Wait until every endpoint has tried to load its stored snapshot, including any that join meanwhile."""
        while loading := [each for each in self._connections.values() if not each.subscriber.loaded.is_set()]:
            await loading[0].subscriber.loaded.wait()

    async def wait_for(self, endpoint: Endpoint, condition: Callable[[], object], seconds: float) -> bool:
        connection = self._connections.get(endpoint)
        return await connection.subscriber.wait_for(condition, seconds) if connection else False

    async def replay_answers(self, address: str) -> bool:
        """Ask a replay port for batches far in the future, to which a working one answers with its end marker."""
        _, finished = await sockets.replay(self._context, address, 2**62)
        return finished
