"""Keeps up with one engine: follows its events, and asks it regularly what it serves and how it is doing."""

import asyncio
from typing import Any

import zmq

from extproc.engines import gauges
from extproc.engines import info as survey
from extproc.engines.client import EngineClient, EngineError
from extproc.engines.ports import EventPorts
from extproc.engines.recovery import SnapshotSource
from extproc.engines.subscriber import Subscriber
from extproc.fleet import Fleet
from extproc.scheduling import adapters
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.ratio import RecentRatio
from extproc.telemetry.tasks import keep_running
from extproc.types import Endpoint

_USUAL_PAGE = 2**18  # A larger one may take long enough to parse that it would hold up the event loop.
_SCRAPE_SECONDS = 1.0
_SCRAPES_PER_SURVEY = 10
_SCRAPES_IN_HIT_RATE = 30
_SCRAPES_UNTIL_FROZEN = 10


class Scraper:
    def __init__(
        self,
        endpoint: Endpoint,
        ports: EventPorts,
        fleet: Fleet,
        client: EngineClient,
        context: "zmq.Context[Any]",
        metrics: Metrics,
        checks: Checks,
        snapshots: SnapshotSource | None,
    ) -> None:
        self._endpoint, self._ports, self._fleet, self._client = endpoint, ports, fleet, client
        self.follower = Subscriber(endpoint, fleet, context, metrics, snapshots, self._scrape)
        self._metrics, self._checks = metrics, checks
        self._gauges = gauges.Gauges()
        self._hits = RecentRatio(_SCRAPES_IN_HIT_RATE)
        self._refused = False
        self._unchanged = 0  # Equal readings in a row, with no request of ours there.
        if endpoint.spec.events_port:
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
            self._fleet.sleeps(self._endpoint, False)
            return
        if self._refused:
            self._refused = False
            self._fleet.failures.forget(self._endpoint)
        text = page.decode(errors="replace")
        seen = gauges.parse(text) if len(text) <= _USUAL_PAGE else await asyncio.to_thread(gauges.parse, text)
        before, facts = self._gauges, self._endpoint.facts
        self._gauges, facts.prefix_caching = seen, seen.prefix_caching
        if seen.started is not None:
            self.follower.running_since(seen.started)
        if seen.block_size and seen.blocks:
            self._fleet.describe(self._endpoint, seen.block_size, seen.blocks)
        self._fleet.sleeps(self._endpoint, seen.asleep, seen.emptied)
        self._unchanged = self._unchanged + 1 if seen == before and not self._fleet.ledger[self._endpoint].peak else 0
        if self._unchanged >= _SCRAPES_UNTIL_FROZEN:
            # Gauges can freeze when every request is cancelled, and only a new request would refresh them.
            self._fleet.observe(self._endpoint, 0, 0, None)
        elif seen.running is not None or seen.waiting is not None:
            self._fleet.observe(self._endpoint, seen.running or 0, seen.waiting or 0, seen.usage)
        facts.max_adapters, facts.active_adapters = seen.max_adapters, seen.active_adapters
        adapters.note_use(facts, *seen.active_adapters)
        if seen.queried and before.queried is not None and seen.queried > before.queried:
            queried, hit = seen.queried - before.queried, max((seen.hit or 0) - (before.hit or 0), 0)
            facts.queried += queried
            facts.hit += hit
            self._hits.add(hit, queried)
            facts.hit_rate = self._hits.value
            facts.computed = (facts.computed or 0) + max(queried - hit, 0)
            self._metrics.observed(queried, hit)

    async def _survey(self) -> bool:
        """Returns whether the engine answered at all."""
        facts, problem = self._endpoint.facts, None
        before = (facts.models, facts.adapters, facts.context)
        try:
            await survey.read_models(self._client, self._endpoint)
        except EngineError as error:
            if error.status is None:
                return False
            if error.status == 401:
                problem = "It refuses our API key, so its models are unknown. Set --engine-api-key-file."
        self._checks.report("engine-api-key", problem, self._endpoint.address)
        if before != (facts.models, facts.adapters, facts.context):
            self._fleet.models_changed()
        self._ports.reported(self._endpoint, await survey.read_ports(self._client, self._endpoint))
        return True

    def _listen(self) -> None:
        self.follower.listen(self._ports.choose(self._endpoint))
