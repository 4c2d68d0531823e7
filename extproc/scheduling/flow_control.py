"""Flow control: whether a request goes to its endpoint now, waits at the picker, or is refused.

By default nothing waits. The one rule is load shedding: a request with a negative priority gets 429 while the pool is
saturated.

With `--hold`, a request waits if its cheapest endpoint cannot begin it. An engine's own queue is first come, first
served, and a request in it can no longer move. At the picker it can be ordered by priority and tenant, and it goes to
whichever endpoint is cheapest when there is room.

A queued request is routed by the same `Picker.schedule` as a new one. `dispatch` calls that for the requests at the
front of the queue, and `schedule` calls `admits` in turn. Four rules apply only to queued requests:

- A request that waits for an endpoint *claims* it for the rest of the scan. Otherwise smaller requests behind it would
  take the room for ever. Requests for other endpoints still pass it.
- A tenant that has got ahead of another in that way must leave some room on every endpoint. Otherwise it would take
  the room at one replica that the other tenant waits for at a second replica.
- Replicas have separate queues but share the load. So they dispatch in alternating time slices, or they would all fill
  the same free room before they heard of each other's reservations.
- A request yields to a higher priority that is queued at another replica, until that replica has had its time slice.

`dispatch` and `admits` never await, so a simulation can call them in virtual time.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeGuard

from extproc.load.tracker import LoadTracker
from extproc.scheduling.journal import Journal
from extproc.scheduling.pool import Pool
from extproc.scheduling.queue import QueuedRequest, RequestQueue, Resolve
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.scheduling.reservations import Reservations
from extproc.scheduling.saturation import SaturationDetector
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import Clock, Endpoint, Outcome, RefusedError, Reservation

DISPATCH_SECONDS = 0.005

# These limits keep a long queue from holding up the event loop.
_MAX_ROUTED_PER_DISPATCH = 8
_MAX_REQUESTS_PER_SCAN = 256
_MAX_ATTEMPTS_PER_SCAN = 16

_CHOICE_SECONDS = 1.0  # For this long after an attempt, we assume that a request still waits for the same endpoint.
_OVERLAP_SECONDS = 0.25  # For this long, an index lookup is reused to decide that a request must go on waiting.
_AMPLE_ROOM = 0.5  # Below this pressure there is room for everyone, so a request need not yield to queued ones.
_FULL_WHEN_AHEAD = 0.9  # This is close to 1, so a tenant that waits for one endpoint cannot keep the others idle.

# A replica dispatches in the first part of its time slice. In the rest, its reservations reach the other replicas.
_SLICE_SECONDS = 0.022
_SLICE_OPEN_SECONDS = 0.008


@dataclass(slots=True)
class Attempt:
    """One attempt to schedule a queued request. `Picker.schedule` hands it to `FlowControl.admits`."""

    queued: QueuedRequest
    now: float
    claimed: set[Endpoint] = field(default_factory=set)  # The endpoints that requests ahead of this one wait for.
    has_room_since: float = math.inf  # The start of the run of scans, up to this one, that found room for it.
    forced: bool = False  # The request cannot wait any longer, so it goes whether or not there is room.
    needs_fresh_lookup: bool = False  # `admits` sets this if it found room, but by an index lookup that was reused.


Schedule = Callable[[TokenizedRequest, Attempt], Reservation | None]


class PeerQueues:
    """The highest priority that is queued at each replica. Replication sends ours and fills in theirs."""

    def __init__(self, wall_clock: Clock) -> None:
        self._wall_clock = wall_clock  # Time slices need a clock that all replicas have in common.
        self._theirs: dict[str, int] = {}
        self.name = ""
        self.own: int | None = None
        self.on_change: Callable[[], None] = lambda: None

    @property
    def top_priority(self) -> int | None:
        """The highest priority that is queued at any other replica."""
        return max(self._theirs.values(), default=None)

    @property
    def round_seconds(self) -> float:
        """The time in which every replica with a queue gets one slice."""
        return (len(self._theirs) + 1) * _SLICE_SECONDS

    def is_our_slice(self) -> bool:
        position = sum(name < self.name for name in self._theirs)
        into_slice = self._wall_clock() % self.round_seconds - position * _SLICE_SECONDS
        return not self._theirs or 0 <= into_slice < _SLICE_OPEN_SECONDS

    def set_own(self, priority: int | None) -> None:
        if priority != self.own:
            self.own = priority
            self.on_change()

    def set_peer(self, name: str, priority: int | None) -> None:
        if priority is None:
            self._theirs.pop(name, None)
        else:
            self._theirs[name] = priority


class FlowControl:
    """Admits, queues or refuses each request, and retries the queued ones as load changes."""

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        tracker: LoadTracker,
        saturation: SaturationDetector,
        reservations: Reservations,
        peers: PeerQueues,
        journal: Journal,
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._tracker = tracker
        self._saturation = saturation
        self._reservations = reservations
        self._peers = peers
        self._journal = journal
        self._metrics = metrics
        self._clock = clock
        self.queue = RequestQueue(settings.hold_max_requests, settings.hold_max_bytes, settings.hold_timeout / 2)
        self._draining = False
        self._next_deadline = math.inf
        self._scanned_state: object = None
        self._has_requests = asyncio.Event()

    def admits(self, choice: Choice | None, request: TokenizedRequest, attempt: Attempt | None) -> TypeGuard[Choice]:
        """Whether the choice may be reserved now. If not, the request must wait. Raises RefusedError."""
        if choice is None:
            scaled_to_zero = self._settings.hold_for_endpoints and not len(self._pool)
            if scaled_to_zero and not attempt and not self._draining and request.priority >= 0:
                return False
            raise _no_endpoints()
        request.uncached = choice.uncached
        return self._admits_queued(choice, attempt) if attempt else self._admits_new(choice)

    async def wait(self, request: TokenizedRequest) -> Reservation:
        """Queue the request until it is routed. Raises RefusedError."""
        results: asyncio.Queue[Reservation | RefusedError] = asyncio.Queue()
        queued = self.enqueue(request, results.put_nowait)
        try:
            result = await results.get()
        except asyncio.CancelledError:
            self.queue.remove(queued)
            self._peers.set_own(self.queue.top_priority)
            # The request may have been routed between its client leaving and this task running again.
            if not results.empty() and isinstance(late := results.get_nowait(), Reservation):
                self._reservations.release(late, Outcome.ABORTED)
            else:
                self._journal.refused(request, None, "client-left", self._clock() - queued.queued_at)
            raise
        if isinstance(result, RefusedError):
            self._journal.refused(request, result.status, result.reason, self._clock() - queued.queued_at)
            raise result
        return result

    def enqueue(self, request: TokenizedRequest, resolve: Resolve) -> QueuedRequest:
        now = self._clock()
        timeout = self._settings.hold_timeout
        if request.http.timeout is not None:
            timeout = min(timeout, request.http.timeout)
        queued = QueuedRequest(request, resolve, request.body_bytes, queued_at=now, deadline=now + timeout)
        self._next_deadline = min(self._next_deadline, queued.deadline)
        self._scanned_state = None
        for dropped in self.queue.add(queued):
            reason = "rejected-saturated" if dropped is queued else "evicted"
            refusal = _too_many_requests(reason, "The pool is saturated, and the picker's queue is full.")
            dropped.resolve(refusal if len(self._pool) else _no_endpoints())
        self._peers.set_own(self.queue.top_priority)
        self._has_requests.set()
        return queued

    def drain(self) -> None:
        """Queue nothing more, and send the queued requests to their endpoints at the next dispatch."""
        self._draining = True

    async def run(self, schedule: Schedule) -> None:
        while True:
            await self._has_requests.wait()
            self.dispatch(schedule)
            if not self.queue:
                self._has_requests.clear()
            await asyncio.sleep(DISPATCH_SECONDS)

    def dispatch(self, schedule: Schedule) -> None:
        """Route the queued requests that can go now. Call this every `DISPATCH_SECONDS` while any are queued."""
        now = self._clock()
        if now >= self._next_deadline or self._draining:
            self._expire(schedule, now)
        our_slice = not self._settings.hold or self._peers.is_our_slice()
        # Scanning the queue is expensive. Rescan when load changes, and every 250 ms because estimated prefill decays.
        state = (self._tracker.revision, self._peers.top_priority, int(now / _OVERLAP_SECONDS))
        if our_slice and self.queue and state != self._scanned_state:
            self._scanned_state = state
            if all(self._dispatch_one(schedule, now) for _ in range(_MAX_ROUTED_PER_DISPATCH)):
                self._scanned_state = None  # More requests may be able to go, so the next dispatch scans again.
        self._peers.set_own(self.queue.top_priority)

    def _admits_new(self, choice: Choice) -> bool:
        request = choice.request
        if request.priority < 0:
            stages = filter(None, (choice, choice.prefill))
            if any(self._saturation.mean(stage.costs.slots) >= 1 for stage in stages):
                message = "The pool is saturated, and this request's priority is negative."
                raise _too_many_requests("rejected-saturated", message)
        if not self._settings.hold or self._draining or request.prompt.fallback == "other-path":
            return True
        queued_priorities = (self.queue.top_priority, self._peers.top_priority)
        must_yield = any(top is not None and top >= request.priority for top in queued_priorities)
        return self._saturation.pressure(choice) < (_AMPLE_ROOM if must_yield else 1)

    def _admits_queued(self, choice: Choice, attempt: Attempt) -> bool:
        """Apply the rules for queued requests. A refusal also records why, for this scan and the next."""
        if attempt.forced or not self._settings.hold:
            return True
        queued = attempt.queued
        queued.remember(choice, attempt.now)

        peers_top = self._peers.top_priority
        outranked = peers_top is not None and queued.request.priority < peers_top
        max_pressure = 1.0
        if outranked:
            max_pressure = _AMPLE_ROOM
        elif self.queue.is_ahead(queued):
            max_pressure = _FULL_WHEN_AHEAD
        if choice.endpoint in attempt.claimed or self._saturation.pressure(choice) >= max_pressure:
            attempt.claimed.add(choice.endpoint)
            return False
        if queued.overlap_at != attempt.now:
            attempt.needs_fresh_lookup = True  # The cache may have changed since, and a reservation must be exact.
            return False
        if outranked and attempt.now - attempt.has_room_since < self._peers.round_seconds:
            # The replica with the higher priority has not yet had a time slice in which to take this room.
            queued.has_room_since = attempt.has_room_since
            return False
        return True

    def _dispatch_one(self, schedule: Schedule, now: float) -> bool:
        """Scan the queue from the front until one request leaves it. Returns whether one did."""
        if not len(self._pool) or (self._settings.hold and self._saturation.lowest_pressure() >= 1):
            return False
        claimed: set[Endpoint] = set()
        attempts = 0
        for queued in self.queue.front(now, _MAX_REQUESTS_PER_SCAN):
            has_room_since = min(queued.has_room_since, now)
            queued.has_room_since = math.inf  # It stays unset unless this scan finds room for the request too.
            # Skipping these costs no attempt, so many requests for one full endpoint cannot hide those behind them.
            if queued.waits_for in claimed and now - queued.attempted_at < _CHOICE_SECONDS:
                continue
            if self._attempt(schedule, Attempt(queued, now, claimed, has_room_since)):
                return True
            attempts += 1
            if attempts == _MAX_ATTEMPTS_PER_SCAN:
                break
        return False

    def _attempt(self, schedule: Schedule, attempt: Attempt) -> bool:
        """Returns whether the request left the queue."""
        queued = attempt.queued
        if attempt.forced or queued.overlap_at <= max(attempt.now - _OVERLAP_SECONDS, self._pool.changed_at):
            queued.overlap = None
        result: Reservation | RefusedError | None
        try:
            result = schedule(queued.request, attempt)
            if attempt.needs_fresh_lookup:
                queued.overlap = None
                result = schedule(queued.request, attempt)
        except RefusedError as refusal:
            result = refusal
        if result is None:
            return False
        self.queue.remove(queued, served=True)
        self._metrics.hold_seconds.observe(attempt.now - queued.queued_at)
        if isinstance(result, Reservation):
            result.route.held_seconds = attempt.now - queued.queued_at
        queued.resolve(result)
        return True

    def _expire(self, schedule: Schedule, now: float) -> None:
        for queued in self.queue:
            if now < queued.deadline and not self._draining:
                continue
            if now >= queued.queued_at + self._settings.hold_timeout and len(self._pool):
                self.queue.remove(queued)
                queued.resolve(_too_many_requests("rejected-ttl-expired", "The pool stayed saturated for too long."))
            else:
                # The gateway will wait no longer, or we are shutting down. An engine's queue is better than a refusal.
                self._attempt(schedule, Attempt(queued, now, forced=True))
        self._next_deadline = min((queued.deadline for queued in self.queue), default=math.inf)


def _no_endpoints() -> RefusedError:
    return RefusedError(503, "rejected-no-endpoints", "No endpoint of the pool is ready for this request.")


def _too_many_requests(reason: str, message: str) -> RefusedError:
    return RefusedError(429, reason, message, retry_after=1)
