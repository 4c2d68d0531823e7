"""The line between reading engines and recording what they say.

Reading (`manager`, `subscriber`, `scraper`) holds the sockets and does the decoding. Recording (`recorder`,
`event_recorder`) writes to the index and the load. In one process they call each other directly. With workers, reading
runs in a worker and recording in the router, so every argument here apart from the endpoint is plain data.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from extproc.engines.gauges import Gauges
from extproc.engines.info import ReportedPorts
from extproc.engines.ports import EventSource
from extproc.engines.recovery import SnapshotSource
from extproc.index.events import Event
from extproc.index.snapshot import Position
from extproc.types import Endpoint, EngineError, EngineInfo, EventStatus


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a subscriber has got. A new subscriber can go on from it."""

    position: Position
    exact: bool  # Whether the index is exactly at `position`, and not in the middle of a batch.
    loaded: bool  # Whether the stored snapshot has been tried, or there is none to try.
    status: EventStatus


class EventSink(SnapshotSource, Protocol):
    """What a subscriber writes to. `EventRecorder` implements it."""

    async def choose_source(self, endpoint: Endpoint, reported: ReportedPorts | None) -> EventSource | None:
        """Where to read the endpoint's events. `reported` is None if the engine has not just named its ports."""

    async def apply(self, endpoint: Endpoint, events: Sequence[Event], progress: Progress) -> None:
        """Apply events that bring the index to `progress`. Waiting for this keeps a flood from piling up."""

    def record_progress(self, endpoint: Endpoint, progress: Progress) -> None: ...


class ScrapeSink(Protocol):
    """What a scraper writes to. `EngineRecorder` implements it."""

    def record_info(self, endpoint: Endpoint, info: EngineInfo) -> None: ...

    def record_api_key(self, endpoint: Endpoint, refused: bool) -> None: ...

    def record_gauges(self, endpoint: Endpoint, gauges: Gauges) -> None: ...

    def record_started(self, endpoint: Endpoint) -> None:
        """The engine has answered for the first time, so it may get requests."""

    def record_failure(self, endpoint: Endpoint, error: EngineError, answers: bool) -> None:
        """A scrape failed. `answers` means that the engine still answers something over HTTP."""


class Readers(Protocol):
    """Whatever reads the engines: an `EngineManager` in this process, or the workers."""

    def add(self, endpoint: Endpoint, source: EventSource | None, progress: Progress) -> None: ...

    def remove(self, endpoint: Endpoint) -> None: ...

    def request_snapshot(self, endpoint: Endpoint) -> None: ...

    def read_models(self) -> None:
        """Ask every engine for its models now."""
