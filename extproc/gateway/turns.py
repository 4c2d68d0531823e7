"""Lets only a few large request bodies be read at a time. The others wait in the gateway.

`exchange.Buffer` counts a chunk once we have it, which is too late to bound memory: gRPC gathers a whole message for
each pending read, and one message may be the whole body. A stream that is not being read takes only its HTTP/2 window.
So a stream takes a *turn* before it reads a large body, and keeps it until the body has been sent back.

Two rules keep requests from blocking each other:

- A smaller body goes before a larger one that came a little earlier. A body that has waited long enough goes first.
- A slow client would keep its turn for its whole upload. So when streams are waiting and few turns have ended lately,
  the old turns expire. Their streams go on reading, and only the buffer limits them.
"""

import asyncio
import heapq
import itertools
import time
from dataclasses import dataclass, field

_YIELD_SECONDS_PER_BYTE = 1 / 2**20  # For each MiB of its size, a body lets smaller ones pass it for a second.
_REVIEW_SECONDS = 0.25
_PROGRESS_SHARE = 0.25  # No turn expires in a review if this share of the capacity was returned since the last one.


@dataclass(slots=True, eq=False)
class Turn:
    """One stream's right to read a large body."""

    size: int
    min_seconds: float  # It cannot expire before it has been held for this long.
    started: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    """Hands out turns while their sizes fit in `capacity` bytes. However large the bodies are, two fit."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._free = capacity
        self._running: dict[Turn, float] = {}  # The value is the time from which the turn may expire.
        self._waiting: list[tuple[float, int, Turn]] = []  # This is a heap.
        self._tie_breaker = itertools.count()
        self._returned_bytes = 0
        self._review_timer: asyncio.TimerHandle | None = None

    def request(self, size: int, min_seconds: float) -> Turn:
        """Join the queue. The caller waits for `Turn.started`, and must call `end` whether or not it has started."""
        turn = Turn(min(size, self._capacity // 2), min_seconds)
        rank = time.monotonic() + size * _YIELD_SECONDS_PER_BYTE
        heapq.heappush(self._waiting, (rank, next(self._tie_breaker), turn))
        self._start_those_that_fit()
        return turn

    def is_running(self, turn: Turn) -> bool:
        return turn in self._running

    def extend(self, turn: Turn, seconds: float) -> None:
        """Keep a running turn from expiring for this long."""
        if turn in self._running:
            self._running[turn] = time.monotonic() + seconds

    def end(self, turn: Turn) -> None:
        """Return a turn, or leave the queue. Calling this again does nothing."""
        turn.started.set()
        if self._running.pop(turn, None) is not None:
            self._free += turn.size
            self._returned_bytes += turn.size
        self._start_those_that_fit()

    def _start_those_that_fit(self) -> None:
        while self._waiting:
            _, _, turn = self._waiting[0]
            # A turn that is already marked as started has left the queue.
            if not turn.started.is_set():
                if turn.size > self._free:
                    break
                self._free -= turn.size
                self._running[turn] = time.monotonic() + turn.min_seconds
                turn.started.set()
            heapq.heappop(self._waiting)
        if self._waiting and not self._review_timer:
            self._returned_bytes = 0
            self._review_timer = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review)

    def _review(self) -> None:
        self._review_timer = None
        if self._returned_bytes < _PROGRESS_SHARE * self._capacity:
            now = time.monotonic()
            for turn in [turn for turn, expiry in self._running.items() if expiry <= now]:
                del self._running[turn]
                self._free += turn.size
        self._start_those_that_fit()
