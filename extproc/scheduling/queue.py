"""The order in which held requests are offered a place, and which is dropped when there are too many.

By priority; then the tenant that has been served least; then the longest wait for each uncached token, which favours
short work. Those that are overdue go before that, oldest first, so that long work is not starved.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")
_REQUEST_TOKENS = 512  # What a request costs beyond its prompt.
_HEAD_START_SECONDS = 10.0  # Counted as waited. Without it, short work that has just come ranks behind everything.


@dataclass(slots=True, eq=False)
class Waiter(Generic[T]):
    item: T
    priority: int
    tenant: str
    size: int
    # A tenant is charged for the whole prompt. By uncached tokens a flood would get more than its share, since the
    # longest queue always has a cached request to offer.
    tokens: int
    uncached: float
    since: float


@dataclass(slots=True)
class _Tenant(Generic[T]):
    served: float
    waiters: dict[Waiter[T], None] = field(default_factory=dict)


class Queue(Generic[T]):
    def __init__(self, max_requests: int, max_bytes: int, overdue_seconds: float) -> None:
        self._max_requests, self._max_bytes, self._overdue_seconds = max_requests, max_bytes, overdue_seconds
        self._bands: dict[int, dict[str, _Tenant[T]]] = {}
        self._all: dict[Waiter[T], None] = {}
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Waiter[T]]:
        return iter(list(self._all))

    @property
    def top_priority(self) -> int | None:
        return max(self._bands, default=None)

    def add(self, waiter: Waiter[T]) -> list[Waiter[T]]:
        """Returns those dropped to make room, which may include the newcomer."""
        band = self._bands.setdefault(waiter.priority, {})
        if waiter.tenant not in band:
            # Being idle earns no credit.
            band[waiter.tenant] = _Tenant(min((tenant.served for tenant in band.values()), default=0.0))
        band[waiter.tenant].waiters[waiter] = self._all[waiter] = None
        self.bytes += waiter.size
        dropped = []
        while len(self._all) > self._max_requests or self.bytes > self._max_bytes:
            # The newest of the greediest tenant, so that a flood cannot take the others' places.
            tenants = self._bands[min(self._bands)].values()
            by_bytes = self.bytes > self._max_bytes
            greediest = max(tenants, key=lambda t: sum(w.size for w in t.waiters) if by_bytes else len(t.waiters))
            dropped.append(next(reversed(greediest.waiters)))
            self.remove(dropped[-1])
        return dropped

    def remove(self, waiter: Waiter[T], served: bool = False) -> None:
        if waiter not in self._all:
            return
        band = self._bands[waiter.priority]
        tenant = band[waiter.tenant]
        del self._all[waiter], tenant.waiters[waiter]
        self.bytes -= waiter.size
        tenant.served += served * (waiter.tokens + _REQUEST_TOKENS)
        if not tenant.waiters:
            del band[waiter.tenant]
        if not band:
            del self._bands[waiter.priority]

    def front(self, now: float, count: int) -> list[Waiter[T]]:
        """The first `count`, in the order in which they would be served."""

        def rank(waiter: Waiter[T]) -> tuple[bool, float]:
            if (wait := now - waiter.since) >= self._overdue_seconds:
                return False, -wait
            return True, -(wait + _HEAD_START_SECONDS) / waiter.uncached

        ranked: list[Waiter[T]] = []
        for priority in sorted(self._bands, reverse=True):
            turns = []
            for tenant in heapq.nsmallest(count, self._bands[priority].values(), key=lambda t: t.served):
                served = tenant.served
                for waiter in sorted(tenant.waiters, key=rank)[:count]:
                    turns.append((served, waiter))
                    served += waiter.tokens + _REQUEST_TOKENS
            ranked += [waiter for _, waiter in sorted(turns, key=lambda turn: turn[0])]
            if len(ranked) >= count:
                break
        return ranked[:count]
