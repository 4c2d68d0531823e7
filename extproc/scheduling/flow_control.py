"""Whether a request goes now, waits at the picker, or is turned away.

A held request is placed late, when more is known: it goes once the endpoint that is then cheapest can begin it.
Nothing here awaits, so benchmarks drive it in virtual time: call `pump` every few milliseconds while any are held.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeGuard

from extproc.placement import Placement
from extproc.scheduling.queue import Queue, Waiter
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.scheduling.reservations import Pick
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint, Overlap, RefusedError

PUMP_SECONDS = 0.005
_LOOKAHEAD, _CHOICES = 256, 16  # For one release: the most waiters to pass over, and the most to choose for.
_RELEASES = 8  # In one pump, so that a long queue does not hold up the event loop.
_CHOICE_SECONDS = 1.0
_OVERLAP_SECONDS = 0.25
_AMPLE = 0.5  # Below this pressure there is room to spare, so a request need not yield to others that are held.
# Each replica releases in the first part of a slice of its own. In the rest, its bookings reach the others.
_SLICE_SECONDS, _OPEN_SECONDS = 0.022, 0.008
_RETRY_AFTER = 1

Resolve = Callable[[Pick | RefusedError], None]


@dataclass(slots=True)
class Held:
    job: TokenizedRequest
    resolve: Resolve
    deadline: float
    overlap: Overlap | None = None
    overlap_at: float = -math.inf
    wants: Endpoint | None = None
    chosen_at: float = -math.inf
    room_since: float = math.inf


class FlowControl:
    def __init__(self, settings: Settings, placement: Placement, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._placement, self._fleet = placement, placement.fleet
        self.queue: Queue[Held] = Queue(settings.hold_max_requests, settings.hold_max_bytes, settings.hold_timeout / 2)
        self.closed = False  # At shutdown nothing more is held.
        self._expire_at = math.inf
        self._looked: object = None

    def admits(self, choice: Choice | None, job: TokenizedRequest) -> TypeGuard[Choice]:
        """Whether the choice may be booked now. If not, the job must `hold`. Raises RefusedError."""
        fleet = self._fleet
        if not choice:
            if self._settings.hold_for_endpoints and not len(fleet.pool) and not self.closed and job.priority >= 0:
                return False
            raise _no_endpoint()
        stages = filter(None, (choice, choice.prefill))
        if job.priority < 0 and any(self._placement.saturation(stage.costs.slots) >= 1 for stage in stages):
            raise _too_many("rejected-saturated", "The pool is saturated, and this request's priority is negative.")
        if self._settings.hold and not self.closed and job.prompt.fallback != "other-path":
            pressure, ahead = self._placement.pressure(choice), [self.queue.top_priority, fleet.peers.top_priority]
            if pressure >= 1 or (pressure >= _AMPLE and any(top is not None and top >= job.priority for top in ahead)):
                return False
        return True

    def book(self, choice: Choice) -> Pick:
        return Pick(choice, self._placement, self._settings, self._metrics)

    def hold(self, job: TokenizedRequest, resolve: Resolve) -> Waiter[Held]:
        now, request = self._fleet.clock(), job.request
        limit = min(self._settings.hold_timeout, math.inf if request.timeout is None else request.timeout)
        choice = self._placement.choose(job)
        held, tokens = Held(job, resolve, now + limit), job.prompt.length
        uncached = choice.uncached if choice else max(tokens, 1)
        waiter = Waiter(held, job.priority, job.tenant, len(request.body), tokens, uncached, now)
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
        our_turn = holders == 1 or not self._settings.hold or 0 <= into_slice < _OPEN_SECONDS
        # Looking is dear, so it waits for a change; prefill that we only estimate changes with time alone.
        state = (fleet.ledger.revision, fleet.peers.top_priority, int(now / _OVERLAP_SECONDS))
        if our_turn and state != self._looked and self.queue:
            self._looked = state
            if all(self._release_one(now) for _ in range(_RELEASES)):
                self._looked = None
        self._announce()

    def _release_one(self, now: float) -> bool:
        fleet, holding, peers_top = self._fleet, self._settings.hold, self._fleet.peers.top_priority
        if not len(fleet.pool) or (holding and self._least_pressure() >= 1):
            return False
        claimed: set[Endpoint] = set()
        choices = _CHOICES
        for waiter in self.queue.front(now, _LOOKAHEAD):
            held, outranked = waiter.item, holding and peers_top is not None and waiter.priority < peers_top
            room_since, held.room_since = min(held.room_since, now), math.inf
            # A line for one full endpoint must not hide those behind it, whose own endpoints may have room.
            if held.wants in claimed and now - held.chosen_at < _CHOICE_SECONDS:
                continue
            choice, goes = self._offer(waiter, now, claimed, _AMPLE if outranked else 1)
            if goes and outranked and now - room_since < fleet.peers.turn[1] * _SLICE_SECONDS:
                held.room_since = room_since  # The replica with the higher priority gets a turn at this room first.
            elif goes or not choice:
                self._release(waiter, choice, now)
                return True
            else:
                claimed.add(choice.endpoint)  # Or smaller requests would for ever take the room that it waits for.
            if not (choices := choices - 1):
                break
        return False

    def _offer(
        self, waiter: Waiter[Held], now: float, claimed: set[Endpoint], limit: float
    ) -> tuple[Choice | None, bool]:
        """The waiter's choice, and whether there is room for it there."""
        if not self._settings.hold:
            return self._choose(waiter, now), True
        for max_age in (_OVERLAP_SECONDS, 0):  # An old overlap may keep it waiting, but only a fresh one is booked.
            choice = self._choose(waiter, now, max_age)
            if not choice or choice.endpoint in claimed or self._placement.pressure(choice) >= limit:
                return choice, False
            if waiter.item.overlap_at == now:
                break
        return choice, True

    def _least_pressure(self) -> float:
        return float(self._placement.load().pressure()[self._fleet.pool.within(None)].min())

    def _choose(self, waiter: Waiter[Held], now: float, max_age: float = 0) -> Choice | None:
        held, fleet = waiter.item, self._fleet
        stale = held.overlap_at <= max(now - max_age, fleet.changed_at)
        if choice := self._placement.choose(held.job, None if stale else held.overlap):
            held.overlap, waiter.uncached = choice.overlap, choice.uncached
            held.overlap_at = now if stale else held.overlap_at
            held.wants, held.chosen_at = choice.endpoint, now
        return choice

    def _release(self, waiter: Waiter[Held], choice: Choice | None, now: float) -> None:
        self.queue.remove(waiter, served=True)
        self._metrics.hold_seconds.observe(now - waiter.since)
        waiter.item.resolve(self.book(choice) if choice else _no_endpoint())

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
