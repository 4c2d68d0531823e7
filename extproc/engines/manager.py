"""A watcher for each endpoint of the pool, and the sockets and connections that they share."""

import contextlib

from extproc.diagnostics.probe import EngineProbe
from extproc.engines import sockets
from extproc.engines.client import EngineClient
from extproc.engines.ports import EventPorts
from extproc.engines.recovery import SnapshotSource
from extproc.engines.scraper import Scraper
from extproc.fleet import Fleet
from extproc.index.snapshot import Position
from extproc.settings import Settings, SettingsError, read_file
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.remote import RemoteTokenizer
from extproc.types import Endpoint


class EngineManager:
    def __init__(self, settings: Settings, fleet: Fleet, metrics: Metrics, checks: Checks) -> None:
        self._settings, self._fleet, self._metrics, self._checks = settings, fleet, metrics, checks
        self._key = self._read_key()
        self._client = EngineClient(lambda: self._key)
        self._ports = EventPorts(settings, checks)
        self.renderer = RemoteTokenizer(fleet, self._client)
        self._context = sockets.new_context()
        self._watchers: dict[Endpoint, Scraper] = {}
        self.snapshots: SnapshotSource | None = None

    @property
    def loaded(self) -> bool:
        return all(watcher.follower.loaded for watcher in self._watchers.values())

    def add(self, endpoint: Endpoint) -> None:
        self._watchers[endpoint] = Scraper(
            endpoint, self._ports, self._fleet, self._client, self._context, self._metrics, self._checks, self.snapshots
        )

    def remove(self, endpoint: Endpoint) -> None:
        self._watchers.pop(endpoint).close()

    def sequence(self, endpoint: Endpoint) -> int | None:
        return self._watchers[endpoint].follower.order.sequence

    def position(self, endpoint: Endpoint) -> Position | None:
        return self._watchers[endpoint].follower.position

    def seek_snapshot(self, endpoint: Endpoint) -> None:
        self._watchers[endpoint].follower.seek_snapshot()

    def examination(self, endpoint: Endpoint) -> EngineProbe:
        return EngineProbe(endpoint, self._fleet, self._client, EventPorts(self._settings, Checks()), self._context)

    def maintain(self) -> None:
        with contextlib.suppress(SettingsError):  # A Secret's file is briefly absent while it rotates.
            self._key = self._read_key()

    async def close(self) -> None:
        for endpoint in list(self._watchers):
            self.remove(endpoint)
        await self._client.close()
        self._context.destroy(0)

    def _read_key(self) -> str | None:
        path = self._settings.engine_api_key_file
        key = read_file("--engine-api-key-file", path).strip() if path else None
        if key and not (key.isascii() and key.isprintable()):
            raise SettingsError(f"--engine-api-key-file {path} must hold one line: the key")
        return key
