"""Lets requests that arrive together be picked one straight after another.

grpcio accepts one call in a pass of the event loop, so each pick would run alone, between gRPC's reads and writes.
Those push the picker's code and data out of the CPU's caches, and a pick then costs up to twice as much. So a request
whose body is complete waits for those that have just been accepted and are still being read. A request that comes
alone does not wait.
"""

import asyncio
import time

_MAX_WAIT_SECONDS = 0.008


class PickBatcher:
    """Knows which streams are still reading their request, and holds back the others' picks until they have."""

    def __init__(self) -> None:
        self._reading: dict[object, float] = {}  # When each stream was accepted, oldest first.
        self._started = asyncio.Event()  # Each batch has an event of its own.
        self._timer: asyncio.TimerHandle | None = None  # This is set while a batch waits.

    def add(self, stream: object) -> None:
        self._reading[stream] = time.monotonic()

    def discard(self, stream: object) -> None:
        """The stream has read its request, or has ended."""
        if self._reading.pop(stream, None) is not None and self._timer and not self._more_are_coming():
            self._start_batch()

    async def wait(self) -> None:
        """Returns when the caller's batch starts, which is never in this pass of the event loop."""
        if not self._more_are_coming():
            await asyncio.sleep(0)
            return
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_MAX_WAIT_SECONDS, self._start_batch)
        await self._started.wait()

    def _more_are_coming(self) -> bool:
        """A stream that was accepted longer ago has a slow client or a large body, and nobody waits for it."""
        return bool(self._reading) and time.monotonic() - next(reversed(self._reading.values())) < _MAX_WAIT_SECONDS

    def _start_batch(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._started.set()
        self._started = asyncio.Event()
