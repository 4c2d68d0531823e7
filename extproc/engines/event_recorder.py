"""Applies the subscribers' KV events to the index, and knows how far each endpoint's index has got."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from extproc.engines.info import ReportedPorts
from extproc.engines.ports import EventPorts, EventSource
from extproc.engines.recovery import SnapshotSource
from extproc.engines.sinks import Progress, Readers
from extproc.index.events import Event, EventsLost
from extproc.index.snapshot import Position, Snapshot
from extproc.load.caches import CacheView
from extproc.types import Endpoint, EventStatus


class EventRecorder:
    """The only writer of `Endpoint.events`. It also starts and stops the reading of each endpoint."""

    # Both of these write to this class, so they are built after it, and set before any endpoint is added.
    readers: Readers
    snapshots: SnapshotSource | None = None

    def __init__(self, caches: CacheView, ports: EventPorts) -> None:
        self._caches = caches
        self._ports = ports
        self._progress: dict[Endpoint, Progress] = {}
        self._progressed = asyncio.Event()

    def add(self, endpoint: Endpoint) -> None:
        start = Position(started=None, sequence=None, stamp=None, since=0)
        self._progress[endpoint] = Progress(start, exact=True, loaded=not self.snapshots, status=EventStatus())
        self.start_reading(endpoint)

    def start_reading(self, endpoint: Endpoint) -> None:
        """Have the endpoint read from where its index is. This is called again if the worker that read it has died."""
        # If the endpoint names its event port, subscribing need not wait for the engine to answer over HTTP.
        source = self._ports.choose(endpoint) if endpoint.spec.events_port and not endpoint.spec.shares_port else None
        self.readers.add(endpoint, source, self._progress[endpoint])

    def reading_stopped(self, endpoint: Endpoint) -> None:
        progress = self._progress[endpoint]
        self.record_progress(endpoint, replace(progress, status=replace(progress.status, connected=False)))

    def remove(self, endpoint: Endpoint) -> None:
        self.readers.remove(endpoint)
        self._ports.remove(endpoint)
        del self._progress[endpoint]
        self._progressed.set()

    async def choose_source(self, endpoint: Endpoint, reported: ReportedPorts | None) -> EventSource | None:
        self._ports.set_reported(endpoint, reported)
        return self._ports.choose(endpoint)

    async def apply(self, endpoint: Endpoint, events: Sequence[Event], progress: Progress) -> None:
        try:
            self._caches.apply(endpoint, events)
        except Exception:
            self._caches.apply(endpoint, [EventsLost()])
            raise
        finally:
            self.record_progress(endpoint, progress)

    def record_progress(self, endpoint: Endpoint, progress: Progress) -> None:
        self._progress[endpoint] = progress
        endpoint.events = progress.status
        self._progressed.set()

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        return await self.snapshots.load(endpoint) if self.snapshots else None

    async def load_fresh(self, endpoint: Endpoint) -> Snapshot | None:
        return await self.snapshots.load_fresh(endpoint) if self.snapshots else None

    def restore(self, endpoint: Endpoint, snapshot: Snapshot) -> None:
        assert self.snapshots
        self.snapshots.restore(endpoint, snapshot)
        # The index has left its old position, and the subscriber has yet to report the new one.
        self._progress[endpoint] = replace(self._progress[endpoint], exact=False)

    def merge_history(self, endpoint: Endpoint, snapshot: Snapshot, blocks_too: bool) -> None:
        assert self.snapshots
        self.snapshots.merge_history(endpoint, snapshot, blocks_too)

    def request_snapshot(self, endpoint: Endpoint) -> None:
        self.readers.request_snapshot(endpoint)

    def sequence(self, endpoint: Endpoint) -> int | None:
        return self._progress[endpoint].position.sequence

    def position(self, endpoint: Endpoint) -> Position | None:
        """How far the index has got. It is None while the index is being loaded or is in the middle of a batch."""
        progress = self._progress[endpoint]
        return progress.position if progress.loaded and progress.exact else None

    def all_loaded(self) -> bool:
        return all(progress.loaded for progress in self._progress.values())

    async def wait_for(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait for something that an engine's events or connection may bring about. Returns whether it came."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._progressed.clear()
                    await self._progressed.wait()
        return bool(condition())
