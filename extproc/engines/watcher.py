"""Keeps up with one engine: follows its events, and asks it regularly what it serves and how it is doing."""

import asyncio
import contextlib
from typing import Any

import zmq

from extproc.engines import gauges
from extproc.engines.client import EngineClient, EngineError
from extproc.engines.feed import SnapshotSource
from extproc.engines.follower import Follower
from extproc.engines.ports import EventPorts
from extproc.fleet import Fleet
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running
from extproc.values import Endpoint

_SCRAPE_SECONDS = 1.0
_SCRAPES_PER_SURVEY = 10


class Watcher:
    def __init__(
        self,
        endpoint: Endpoint,
        ports: EventPorts,
        fleet: Fleet,
        client: EngineClient,
        context: "zmq.Context[Any]",
        metrics: Metrics,
        snapshots: SnapshotSource | None,
    ) -> None:
        self._endpoint, self._ports, self._fleet, self._client = endpoint, ports, fleet, client
        self.follower = Follower(endpoint, fleet, context, metrics, snapshots, self._scrape)
        self._refused = False
        if endpoint.member.events_port:
            self._listen()
        self._tasks = [keep_running(self.follower.run, "events"), keep_running(self._poll, "scrape")]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.follower.close()
        self._ports.forget(self._endpoint)

    async def _poll(self) -> None:
        due = 0
        while True:
            due -= 1
            if due < 0 and await self._survey():
                due = _SCRAPES_PER_SURVEY
            self._listen()
            await self._scrape()
            await asyncio.sleep(_SCRAPE_SECONDS)

    async def _scrape(self) -> None:
        try:
            page = await self._client.fetch(self._endpoint, "/metrics")
        except EngineError as error:
            # Only a refusal shows that the engine is down. Other trouble may lie between it and us alone.
            if error.refused:
                self._refused = True
                self._fleet.failures.failed(self._endpoint)
            return
        if self._refused:
            self._refused = False
            self._fleet.failures.forget(self._endpoint)
        seen = gauges.parse(page.decode(errors="replace"))
        if seen.started is not None:
            self.follower.running_since(seen.started)
        if seen.block_size and seen.blocks:
            self._fleet.describe(self._endpoint, seen.block_size, seen.blocks)

    async def _survey(self) -> bool:
        """Ask what changes rarely. Returns whether the engine answered at all."""
        try:
            self._read_models(await self._client.json(self._endpoint, "/v1/models"))
        except EngineError as error:
            if error.status is None:
                return False
        with contextlib.suppress(EngineError):
            self._ports.reported(self._endpoint, await self._client.json(self._endpoint, "/kv_event_sources"))
        return True

    def _read_models(self, reply: Any) -> None:
        with contextlib.suppress(TypeError, LookupError, AttributeError):
            facts, cards = self._endpoint.facts, reply["data"]
            facts.adapters = frozenset(str(card["id"]) for card in cards if card.get("parent"))
            models = frozenset(str(card["id"]) for card in cards if not card.get("parent"))
            if models != facts.models:
                facts.models = models
                self._fleet.models_changed()

    def _listen(self) -> None:
        self.follower.listen(self._ports.choose(self._endpoint))
