"""The shipped picker as a routing policy. Only its sockets and timers are replaced."""

import random
from functools import partial

import numpy as np

from extproc.index.events import BlockRemoved, BlockStored, Event
from extproc.picker import Picker, build_picker
from extproc.replay.engine import Flight, Run
from extproc.replay.router import Fleet, Router
from extproc.replay.timeline import Timeline
from extproc.replication.load import SharedLoad
from extproc.replication.messages import PeerMessage
from extproc.scheduling.flow_control import DISPATCH_SECONDS
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import (
    EndpointSpec,
    EventStatus,
    FirstToken,
    Outcome,
    Prompt,
    RefusedError,
    Request,
    Reservation,
    ResponseStarted,
    Tokens,
)

_OBJECTIVES = (("high", 1),)
_IDLE_ROUNDS = 2
_REPLICATION_LAG = 0.010


class Kvpick(Router):
    def __init__(
        self, fleet: Fleet, timeline: Timeline, rng: random.Random, hold: bool = False, replicas: int = 1
    ) -> None:
        super().__init__(fleet, timeline, rng)
        settings = Settings(hold=hold, objective=_OBJECTIVES)
        self.replicas = [_Replica(f"replica-{number}", self, settings) for number in range(replicas)]
        self._reservations: dict[Flight, tuple[Picker, Reservation]] = {}

    @property
    def in_flight(self) -> int:
        return len(self._reservations)

    def route(self, flight: Flight) -> None:
        call = flight.call
        for each in self.replicas:
            each.wake()
        replica = self.rng.choice(self.replicas)
        picker = replica.parts.picker
        tokens = self._tokens([*call.blocks, 0])[: call.length]
        http = Request("/v1/completions", headers=call.headers)
        request = picker.with_prompt(http, Prompt("given", [tokens], call.length))
        resolve = partial(self._resolve, flight, replica)
        try:
            reservation = picker.schedule(request)
        except RefusedError as refusal:
            resolve(refusal)
            return
        if reservation:
            resolve(reservation)
        else:
            replica.parts.flow_control.enqueue(request, resolve)
            replica.start_dispatching()

    def first_token(self, flight: Flight) -> None:
        if self.fleet.first_token:
            picker, reservation = self._reservations[flight]
            picker.observe(reservation, FirstToken())

    def ended(self, flight: Flight) -> None:
        super().ended(flight)
        picker, reservation = self._reservations.pop(flight)
        picker.release(reservation, Outcome.DONE if self.fleet.first_token else Outcome.UNSEEN)

    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None:
        events: list[Event] = [BlockRemoved(removed)]
        events += [BlockStored(blocks, parent, self._tokens(blocks), self.block_size) for parent, blocks in stored]
        for replica in self.replicas:
            replica.parts.caches.apply(replica.parts.pool[engine], events)

    def _resolve(self, flight: Flight, replica: "_Replica", result: Reservation | RefusedError) -> None:
        if isinstance(result, RefusedError):
            flight.refused = True
            self.on_settled(flight)
        else:
            self._reservations[flight] = (replica.parts.picker, result)
            replica.parts.picker.observe(
                result, ResponseStarted(200, None)
            )  # An engine sends a stream's headers at once.
            self.engines[replica.slots[result.route.addresses[0]]].submit(flight)

    def _tokens(self, blocks: list[int]) -> Tokens:
        return np.array(blocks, np.uint32).repeat(self.block_size)


async def _never_tokenize(_: Request) -> Prompt:
    raise AssertionError("a simulated request comes with its token ids")


class _Replica:
    def __init__(self, name: str, router: Kvpick, settings: Settings) -> None:
        self._router = router
        self._timeline = router.timeline
        clock = router.timeline
        rng = random.Random(router.rng.random())
        parts = build_picker(settings, b"a simulated fleet", _never_tokenize, Metrics(), clock, clock, rng)
        self.parts = parts
        parts.pool.update(EndpointSpec(f"engine-{number}", 8000) for number in range(len(router.engines)))
        self.slots = {endpoint.address: endpoint.slot for endpoint in parts.pool}
        for endpoint in parts.pool:
            endpoint.events = EventStatus(connected=True)
            parts.caches.set_size(
                endpoint, router.block_size, max(router.fleet.model.cache_tokens // router.block_size, 1)
            )
        self.load = SharedLoad(name, parts.pool, parts.index, parts.tracker, parts.sessions, parts.peers, clock)
        self.load.on_change = self._send_soon
        self._dispatching = False
        self._sending = False
        self._idle_rounds = 0
        clock.after(router.rng.random(), self._each_second)

    def start_dispatching(self) -> None:
        if not self._dispatching:
            self._dispatch()

    def _dispatch(self) -> None:
        self.parts.flow_control.dispatch(self.parts.picker.schedule)
        self._dispatching = bool(self.parts.flow_control.queue)
        if self._dispatching:
            self._timeline.after(DISPATCH_SECONDS, self._dispatch)

    def _each_second(self) -> None:
        for endpoint, engine in zip(self.parts.pool, self._router.engines, strict=True):
            self.parts.capacity.observe(endpoint, *engine.gauges)
        self.parts.maintain()
        self._send(heartbeat=True)
        # A trace may have days between two requests, and an idle pool needs no scrapes.
        is_idle = not self._router.in_flight and not self.parts.flow_control.queue
        self._idle_rounds = self._idle_rounds + 1 if is_idle else 0
        if self._idle_rounds < _IDLE_ROUNDS:
            self._timeline.after(1, self._each_second)

    def wake(self) -> None:
        if self._idle_rounds >= _IDLE_ROUNDS:
            self._idle_rounds = 0
            self._each_second()

    def _send_soon(self) -> None:
        if not self._sending and len(self._router.replicas) > 1:
            self._sending = True
            self._timeline.after(0, self._send)

    def _send(self, heartbeat: bool = False) -> None:
        self._sending = False
        message = PeerMessage(self.load.name, self._timeline.now)
        self.load.fill(message, heartbeat)
        for other in self._router.replicas:
            if other is not self:
                self._timeline.after(_REPLICATION_LAG, other.load.receive, message)
