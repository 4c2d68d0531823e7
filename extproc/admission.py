"""Whether a request goes now, waits at the picker, or is turned away.

A held request is placed late, when more is known: it goes once the endpoint that is then cheapest can begin it.
Nothing here awaits, so benchmarks drive it in virtual time: call `pump` every few milliseconds while any are held.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from extproc.pick import Pick
from extproc.placement import Placement
from extproc.routing.job import Choice, Job
from extproc.routing.queue import Queue, Waiter
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.values import Overlap, RefusedError

PUMP_SECONDS = 0.005
_LOOKAHEAD = 16
_OVERLAP_SECONDS = 0.25
_AMPLE = 0.5  # Below this pressure there is room for several, so replicas need not take turns.
# Each replica releases in the first part of a slice of its own. In the rest, its bookings reach the others.
_SLICE_SECONDS, _OPEN_SECONDS = 0.022, 0.008
_RETRY_AFTER = 1

Resolve = Callable[[Pick | RefusedError], None]


@dataclass(slots=True)
class Held:
    job: Job
    resolve: Resolve
    deadline: float
    overlap: Overlap | None = None
    overlap_at: float = -math.inf


class Admission:
    def __init__(
        self, settings: Settings, placement: Placement, book: Callable[[Choice], Pick], metrics: Metrics
    ) -> None:
        self._settings, self._book, self._metrics = settings, book, metrics
        self._placement, self._fleet = placement, placement.fleet
        self.queue: Queue[Held] = Queue(settings.hold_max_requests, settings.hold_max_bytes)
        self.closed = False  # At shutdown nothing more is held.
        self._expire_at = math.inf
        self._looked: object = None

    def admit(self, job: Job) -> Pick | None:
        """The pick, or None if the job must `hold`. Raises RefusedError."""
        fleet = self._fleet
        if not (choice := self._placement.choose(job)):
            if self._settings.hold_for_endpoints and not len(fleet.pool) and not self.closed and job.priority >= 0:
                return None
            raise _no_endpoint()
        if job.priority < 0 and self._placement.saturation(choice.costs.slots) >= 1:
            raise _too_many("rejected-saturated", "The pool is saturated, and this request's priority is negative.")
        if self._settings.hold and not self.closed:
            pressure, ahead = self._placement.pressure(choice), [self.queue.top_priority, fleet.peers.top_priority]
            if pressure >= 1 or (pressure >= _AMPLE and any(top is not None and top >= job.priority for top in ahead)):
                return None
        return self._book(choice)

    def hold(self, job: Job, resolve: Resolve) -> Waiter[Held]:
        now, request = self._fleet.clock(), job.request
        limit = min(self._settings.hold_timeout, math.inf if request.patience is None else request.patience)
        choice = self._placement.choose(job)
        uncached = choice.uncached if choice else job.prompt.length
        waiter = Waiter(Held(job, resolve, now + limit), job.priority, job.tenant, len(request.body), uncached, now)
        self._expire_at, self._looked = min(self._expire_at, now + limit), None
        for dropped in self.queue.add(waiter):
            reason = "rejected-saturated" if dropped is waiter else "evicted"
            dropped.item.resolve(_too_many(reason, "The pool is saturated, and the picker's queue is full."))
        self._announce()
        return waiter

    def withdraw(self, waiter: Waiter[Held]) -> None:
        self.queue.remove(waiter)
        self._announce()

    def pump(self) -> None:
        fleet, now = self._fleet, self._fleet.clock()
        if now >= self._expire_at or self.closed:
            self._expire(now)
        rank, holders = fleet.peers.turn
        into_slice = fleet.peers.clock() % (holders * _SLICE_SECONDS) - rank * _SLICE_SECONDS
        our_turn = holders == 1 or 0 <= into_slice < _OPEN_SECONDS
        # Looking is dear, so it waits for a change; prefill that we only estimate changes with time alone.
        state = (fleet.ledger.revision, our_turn, fleet.peers.top_priority, int(now / _OVERLAP_SECONDS))
        if state != self._looked and self.queue:
            self._looked = state
            while self._release_one(now, our_turn):
                pass
        self._announce()

    def _release_one(self, now: float, our_turn: bool) -> bool:
        fleet, holding, peers_top = self._fleet, self._settings.hold, self._fleet.peers.top_priority
        if not len(fleet.pool) or (holding and self._least_pressure() >= (1 if our_turn else _AMPLE)):
            return False
        claimed = set()
        for waiter in self.queue.front(now, _LOOKAHEAD):
            limit = 1 if our_turn and (peers_top is None or waiter.priority >= peers_top) else _AMPLE
            choice = self._choose(waiter, now, _OVERLAP_SECONDS * holding)
            if choice and holding and choice.endpoint not in claimed and self._placement.pressure(choice) < limit:
                choice = self._choose(waiter, now)
            if (
                choice is None
                or not holding
                or (choice.endpoint not in claimed and self._placement.pressure(choice) < limit)
            ):
                self._release(waiter, choice, now)
                return True
            claimed.add(choice.endpoint)  # Or smaller requests would for ever take the room that it is waiting for.
        return False

    def _least_pressure(self) -> float:
        return float(self._placement.load().pressure()[self._fleet.pool.within(None)].min())

    def _choose(self, waiter: Waiter[Held], now: float, max_age: float = 0) -> Choice | None:
        held, fleet = waiter.item, self._fleet
        stale = held.overlap_at <= max(now - max_age, fleet.changed_at)
        if choice := self._placement.choose(held.job, None if stale else held.overlap):
            held.overlap, waiter.uncached = choice.overlap, choice.uncached
            held.overlap_at = now if stale else held.overlap_at
        return choice

    def _release(self, waiter: Waiter[Held], choice: Choice | None, now: float) -> None:
        self.queue.remove(waiter, served=True)
        self._metrics.hold_seconds.observe(now - waiter.since)
        waiter.item.resolve(self._book(choice) if choice else _no_endpoint())

    def _expire(self, now: float) -> None:
        for waiter in self.queue:
            held = waiter.item
            if now < held.deadline and not self.closed:
                continue
            if now >= waiter.since + self._settings.hold_timeout and len(self._fleet.pool):
                self.queue.remove(waiter)
                held.resolve(_too_many("rejected-ttl-expired", "The pool stayed saturated for too long."))
            else:
                # The gateway will wait no longer, or we are leaving. An engine's queue is better than a refusal.
                self._release(waiter, self._placement.choose(held.job), now)
        self._expire_at = min((waiter.item.deadline for waiter in self.queue), default=math.inf)

    def _announce(self) -> None:
        self._fleet.peers.announce(self.queue.top_priority)


def _no_endpoint() -> RefusedError:
    return RefusedError(503, "rejected-no-endpoints", "No endpoint of the pool is ready for this request.")


def _too_many(reason: str, message: str) -> RefusedError:
    return RefusedError(429, reason, message, _RETRY_AFTER)
