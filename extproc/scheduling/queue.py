"""The requests that wait at the picker: the order in which they are tried, and which is dropped if there are too many.

1. A higher priority goes first.
2. Within a priority, the tenant that has been served the fewest tokens goes first.
3. Within a tenant, overdue requests go first, oldest first, so that long prompts are not starved.
4. The rest are ranked by the time waited divided by the uncached tokens, highest first, which favours short work.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.types import Endpoint, Overlap, RefusedError, Reservation

Resolve = Callable[[Reservation | RefusedError], None]

_TOKENS_PER_REQUEST = 512  # A tenant is charged this much for each request, on top of its prompt.
_HEAD_START_SECONDS = 10.0  # This is added to every wait, or a short request that has just come would rank last.


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request that waits for room on an endpoint."""

    request: TokenizedRequest
    resolve: Resolve  # This is called once, when the request leaves the queue.
    size: int  # The bytes of its body.
    queued_at: float
    deadline: float
    # Flow control keeps what it learned in the last attempt to schedule the request, to make the next one cheaper.
    overlap: Overlap | None = None
    overlap_at: float = -math.inf
    waits_for: Endpoint | None = None
    attempted_at: float = -math.inf
    has_room_since: float = math.inf  # This is set only while it has room but yields to another replica's request.

    @property
    def charge(self) -> int:
        """Cached tokens count too, or a flooding tenant, which always has a cached request, would get extra turns."""
        return self.request.prompt.length + _TOKENS_PER_REQUEST

    def remember(self, choice: Choice, now: float) -> None:
        """Keep the result of an attempt. If we held no overlap, the choice was made with a fresh index lookup."""
        if self.overlap is None:
            self.overlap_at = now
        self.overlap = choice.overlap
        self.waits_for = choice.endpoint
        self.attempted_at = now


@dataclass(slots=True)
class _Tenant:
    served: float  # The sum of the charges of its requests that have left the queue for an endpoint.
    waiting: dict[QueuedRequest, None] = field(default_factory=dict)


class RequestQueue:
    """Holds queued requests by priority and tenant, within a limit on their number and on their bytes."""

    def __init__(self, max_requests: int, max_bytes: int, overdue_seconds: float) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._overdue_seconds = overdue_seconds
        self._by_priority: dict[int, dict[str, _Tenant]] = {}
        self._all: dict[QueuedRequest, None] = {}
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[QueuedRequest]:
        return iter(list(self._all))

    @property
    def top_priority(self) -> int | None:
        return max(self._by_priority, default=None)

    def add(self, queued: QueuedRequest) -> list[QueuedRequest]:
        """Returns the requests that were dropped to stay within the limits, which may include this one."""
        if self._could_never_fit(queued):
            return [queued]
        name = queued.request.tenant
        tenants = self._by_priority.setdefault(queued.request.priority, {})
        if name not in tenants:
            # A new tenant starts level with the least served one, so that having been idle earns it no extra turns.
            tenants[name] = _Tenant(min((tenant.served for tenant in tenants.values()), default=0.0))
        tenants[name].waiting[queued] = None
        self._all[queued] = None
        self.bytes += queued.size
        dropped = []
        while len(self._all) > self._max_requests or self.bytes > self._max_bytes:
            dropped.append(self._next_to_drop())
            self.remove(dropped[-1])
        return dropped

    def remove(self, queued: QueuedRequest, served: bool = False) -> None:
        if queued not in self._all:
            return
        request = queued.request
        tenants = self._by_priority[request.priority]
        tenant = tenants[request.tenant]
        del self._all[queued]
        del tenant.waiting[queued]
        self.bytes -= queued.size
        if served:
            tenant.served += queued.charge
        if not tenant.waiting:
            del tenants[request.tenant]
        if not tenants:
            del self._by_priority[request.priority]

    def is_ahead(self, queued: QueuedRequest) -> bool:
        """Whether its tenant has been served more than one such request beyond another tenant that is waiting."""
        tenants = self._by_priority[queued.request.priority]
        return tenants[queued.request.tenant].served - min(each.served for each in tenants.values()) > queued.charge

    def front(self, now: float, count: int) -> list[QueuedRequest]:
        """The first `count` requests, in the order in which they would be served."""

        def rank(queued: QueuedRequest) -> tuple[bool, float]:
            wait = now - queued.queued_at
            if wait >= self._overdue_seconds:
                return False, -wait
            return True, -(wait + _HEAD_START_SECONDS) / queued.request.uncached

        ranked: list[QueuedRequest] = []
        for priority in sorted(self._by_priority, reverse=True):
            # Each request is placed by what its tenant will have been served when its turn comes.
            turns = []
            for tenant in heapq.nsmallest(count, self._by_priority[priority].values(), key=lambda each: each.served):
                served = tenant.served
                for queued in sorted(tenant.waiting, key=rank)[:count]:
                    turns.append((served, queued))
                    served += queued.charge
            ranked += [queued for _, queued in sorted(turns, key=lambda turn: turn[0])]
            if len(ranked) >= count:
                break
        return ranked[:count]

    def _could_never_fit(self, queued: QueuedRequest) -> bool:
        """Whether it would be dropped even after every request that it may displace, which are then spared."""
        if self.bytes + queued.size <= self._max_bytes:
            return False
        new = queued.request
        staying = (
            each.size
            for each in self._all
            if each.request.priority > new.priority
            or (each.request.priority, each.request.tenant) == (new.priority, new.tenant)
        )
        return sum(staying) + queued.size > self._max_bytes

    def _next_to_drop(self) -> QueuedRequest:
        """The newest request of the largest tenant at the lowest priority, so that a flood displaces only itself."""
        too_many_bytes = self.bytes > self._max_bytes

        def share(tenant: _Tenant) -> int:
            return sum(queued.size for queued in tenant.waiting) if too_many_bytes else len(tenant.waiting)

        largest = max(self._by_priority[min(self._by_priority)].values(), key=share)
        return next(reversed(largest.waiting))
