"""The shipped picker as a router: only its sockets and timers are replaced."""

import random
from functools import partial

import numpy as np

from benchmarks.fleet.engine import KV_TOKENS, Flight, Run
from benchmarks.fleet.router import Router
from benchmarks.fleet.timeline import Timeline
from extproc.fleet import Fleet
from extproc.index.events import BlockRemoved, BlockStored, Event
from extproc.index.prefix_index import Index
from extproc.picker import Picker
from extproc.replication.load import SharedBookings
from extproc.replication.messages import PeerMessage
from extproc.scheduling.flow_control import PUMP_SECONDS
from extproc.scheduling.reservations import Pick
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.types import EndpointSpec, Outcome, Prompt, RefusedError, Request, Tokens

OBJECTIVES = {"high": 1}
_SHARING_LAG = 0.010


class Kvpick(Router):
    def __init__(
        self, engines: int, block_size: int, timeline: Timeline, rng: random.Random, hold: bool, replicas: int = 1
    ) -> None:
        super().__init__(engines, block_size, timeline, rng)
        self.replicas = [_Replica(f"replica-{number}", self, Settings(hold=hold)) for number in range(replicas)]
        self._picks: dict[Flight, Pick] = {}

    def route(self, flight: Flight) -> None:
        call, replica = flight.call, self.rng.choice(self.replicas)
        tokens = np.pad(self._tokens(call.blocks), (0, call.length - len(call.blocks) * self.block_size))
        request, picker = Request("/v1/completions", headers=call.headers), replica.picker
        job = picker.job(request, Prompt("given", [tokens], call.length))
        try:
            pick = picker.place(job)
        except RefusedError as refusal:
            self._resolve(flight, refusal)
            return
        if pick:
            self._resolve(flight, pick)
        else:
            picker.admission.hold(job, partial(self._resolve, flight))
            replica.start_pumping()

    def first_token(self, flight: Flight) -> None:
        self._picks[flight].responded(200, None)
        self._picks[flight].first_token()

    def ended(self, flight: Flight) -> None:
        super().ended(flight)
        self._picks.pop(flight).finish(Outcome.DONE)

    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None:
        events: list[Event] = [BlockRemoved(removed)]
        events += [BlockStored(blocks, parent, self._tokens(blocks), self.block_size) for parent, blocks in stored]
        for replica in self.replicas:
            replica.fleet.apply(replica.endpoints[engine], events)

    def _resolve(self, flight: Flight, result: Pick | RefusedError) -> None:
        if isinstance(result, RefusedError):
            flight.refused = True
            self.settled += 1
        else:
            self._picks[flight] = result
            self.engines[result.booking.endpoint.slot].submit(flight)

    def _tokens(self, blocks: list[int]) -> Tokens:
        return np.array(blocks, np.uint32).repeat(self.block_size)


class _Replica:
    def __init__(self, name: str, router: Kvpick, settings: Settings) -> None:
        self._name, self._router, self._timeline = name, router, router.timeline
        clock, size, metrics = router.timeline, router.block_size, Metrics()
        fleet = self.fleet = Fleet(Index(b"a simulated fleet", clock), clock, random.Random(router.rng.random()))
        fleet.peers.clock, fleet.policies.objectives = clock, OBJECTIVES
        _, self.endpoints = fleet.update(
            EndpointSpec(f"engine-{number}", 8000) for number in range(len(router.engines))
        )
        for endpoint in self.endpoints:
            endpoint.facts.publishes = True
            fleet.describe(endpoint, size, KV_TOKENS // size)
        self.picker = Picker(settings, fleet, TokenizerService(TokenizerState(None), None, metrics, Checks()), metrics)
        self.bookings = SharedBookings(name, fleet, self._wake)
        self._pumping = self._sending = False
        clock.after(router.rng.random(), self._each_second)

    def start_pumping(self) -> None:
        if not self._pumping:
            self._pump()

    def _pump(self) -> None:
        self.picker.admission.pump()
        self._pumping = bool(self.picker.admission.queue)
        if self._pumping:
            self._timeline.after(PUMP_SECONDS, self._pump)

    def _each_second(self) -> None:
        for endpoint, engine in zip(self.endpoints, self._router.engines, strict=True):
            self.fleet.observe(endpoint, *engine.gauges)
        self.fleet.maintain()
        self._send(heartbeat=True)
        self._timeline.after(1, self._each_second)

    def _wake(self) -> None:
        if not self._sending and len(self._router.replicas) > 1:
            self._sending = True
            self._timeline.after(0, self._send)

    def _send(self, heartbeat: bool = False) -> None:
        self._sending, news = False, PeerMessage(self._name, self._timeline.now)
        self.bookings.fill(news, heartbeat)
        for other in self._router.replicas:
            if other is not self:
                self._timeline.after(_SHARING_LAG, other.bookings.hear, news)
