"""Reads one engine's KV events and applies them to the index, in steps that never hold up the event loop for long."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import zmq

from extproc.engines import sockets
from extproc.engines.ports import EventSource
from extproc.engines.recovery import Recovery, SnapshotSource
from extproc.engines.sequencer import Sequencer
from extproc.index.decoding import SMALL_BYTES, decode
from extproc.index.events import STEP_BLOCKS, Batch, EventsLost
from extproc.index.snapshot import Position
from extproc.load.caches import CacheView
from extproc.scheduling.pool import Pool
from extproc.telemetry.metrics import Metrics
from extproc.types import Clock, Endpoint

_STEP_BYTES = 256 * 1024
_MESSAGE_COST_BYTES = 256  # Even an empty message takes as long to decode as this many bytes.
# A request needs dozens of turns of the event loop. Without a pause, it would wait for one of our steps in each.
_PAUSE_BETWEEN_STEPS = 0.005
# A step costs about the same for one event as for a hundred. So subscribers sleep between steps, long enough that
# together they use this share of the event loop, and let the events gather meanwhile.
_LOOP_SHARE = 0.1
_LONGEST_SLEEP = 0.25

ReadStartTime = Callable[[], Awaitable[None]]  # This scrapes the engine, which leads to `set_start_time`.


class Subscriber:
    """Owns one endpoint's subscription, sequencer and recovery. It is the only writer of `Endpoint.events`."""

    def __init__(
        self,
        endpoint: Endpoint,
        pool: Pool,
        caches: CacheView,
        context: "zmq.Context[Any]",
        snapshots: SnapshotSource | None,
        metrics: Metrics,
        clock: Clock = time.monotonic,
    ) -> None:
        self._endpoint = endpoint
        self._pool = pool
        self._caches = caches
        self._context = context
        self._metrics = metrics
        self._clock = clock
        self.sequencer = Sequencer()
        self._recovery = Recovery(endpoint, self.sequencer, self._replay, self.apply, snapshots)
        self._source: EventSource | None = None
        self._subscription: sockets.Subscription | None = None
        self._wake = asyncio.Event()
        self._stepped = asyncio.Event()
        self._snapshot_wanted = False
        self._connections_checked = 0  # The connection count when we last checked for a restart and missed batches.
        self._restarts_checked = 0  # The restart count when we last read the engine's start time.
        self._restarts_counted = 0  # The restart count when we last updated the metric.
        self._bytes_since_yield = 0
        self.loaded = asyncio.Event()  # It is set once we have tried to load the stored snapshot.
        if snapshots is None:
            self.loaded.set()

    @property
    def position(self) -> Position | None:
        """How far the index has got. It is None while the index is being loaded or is in the middle of a batch."""
        return self.sequencer.position if self.loaded.is_set() and not self.sequencer.between_positions else None

    def listen(self, source: EventSource | None) -> None:
        """Subscribe to this source, unless we already do."""
        previous = self._source
        self._source = source
        self._endpoint.events.address = source.events if source else None
        if source == previous and self.loaded.is_set():
            return
        if (source and source.events) != (previous and previous.events):
            if previous and self.sequencer.has_batches:
                self.sequencer.restart()  # The events from the old address may have been another engine's.
            self._unsubscribe()
            if source:
                self._subscription = sockets.Subscription(self._context, source.events, self._wake.set)
        self._connections_checked = 0
        self._wake.set()

    def set_start_time(self, started: float) -> None:
        self.sequencer.set_start_time(started)
        if self.sequencer.ready:
            self._wake.set()

    def request_snapshot(self) -> None:
        self._snapshot_wanted = True
        self._wake.set()

    def close(self) -> None:
        self._unsubscribe()
        self.loaded.set()  # Nobody should go on waiting for an endpoint that has left.

    async def wait_for(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait for something that this engine's events or connection may bring about. Returns whether it came."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._stepped.clear()
                    await self._stepped.wait()
        return bool(condition())

    async def run(self, read_start_time: ReadStartTime) -> None:
        self._wake.set()  # If this loop is restarted after an error, the socket does not signal its unread messages.
        while True:
            await self._wake.wait()
            self._wake.clear()
            began = time.thread_time()
            await self._step(read_start_time)
            self._stepped.set()
            if not (self._subscription and self._subscription.behind):
                spent = time.thread_time() - began
                await asyncio.sleep(min(spent * len(self._pool) / _LOOP_SHARE, _LONGEST_SLEEP))

    async def decode(self, payload: bytes) -> Batch:
        self._bytes_since_yield += len(payload) + _MESSAGE_COST_BYTES
        if self._bytes_since_yield > SMALL_BYTES:
            self._bytes_since_yield = 0
            await asyncio.sleep(0)
        batch = decode(payload) if len(payload) <= SMALL_BYTES else await asyncio.to_thread(decode, payload)
        if batch.errors:
            self._count_undecodable(batch.errors)
        return batch

    async def apply(self) -> None:
        """Apply every event that the sequencer can release."""
        while self.sequencer.ready:
            if self._restarts_counted != self.sequencer.restarts:
                self._restarts_counted = self.sequencer.restarts
                self._metrics.restarts.inc()
            events, batches = self.sequencer.release(STEP_BLOCKS)
            try:
                self._caches.apply(self._endpoint, events)
            except Exception:
                self._caches.apply(self._endpoint, [EventsLost()])
                raise
            self._metrics.batches.inc(batches)
            await asyncio.sleep(_PAUSE_BETWEEN_STEPS if self.sequencer.ready else 0)

    async def _step(self, read_start_time: ReadStartTime) -> None:
        status = self._endpoint.events
        if self._snapshot_wanted or not self.loaded.is_set():
            self._snapshot_wanted = False
            await read_start_time()
            await self._recovery.load_snapshot()
            self.loaded.set()

        if subscription := self._subscription:
            status.connected = subscription.connected
            if self._connections_checked != subscription.connections:
                # While we were not connected, the engine may have restarted or published batches.
                self._connections_checked = subscription.connections
                await read_start_time()
                await self._recovery.catch_up()
            await self._read_live(subscription)
            if self._restarts_checked != self.sequencer.restarts:
                self._restarts_checked = self.sequencer.restarts
                if self.sequencer.started is None:
                    # If the engine restarted again before the next scrape, that scrape would put the later start time
                    # on this epoch's blocks. So it is read now.
                    await read_start_time()

        await self.apply()
        while self.sequencer.gap:
            # Missing the batches from before we first subscribed is normal, and is not counted as a gap.
            first_subscription = self.sequencer.sequence is None
            result = await self._recovery.fill_gap()
            if not first_subscription:
                self._metrics.gaps.labels(result).inc()
                if result == "lost":
                    status.lost_at = self._clock()
        status.complete = self.sequencer.position.since == 0

    async def _read_live(self, subscription: sockets.Subscription) -> None:
        """A message has three frames: a topic, an 8-byte sequence number and the batch."""
        oldest_stamp = None
        for frames in subscription.take(_STEP_BYTES):
            if len(frames) != 3 or len(frames[1]) != 8:
                self._count_undecodable(1)
                continue
            batch = await self.decode(frames[2])
            if subscription is not self._subscription:
                break  # The address changed while we were decoding.
            self.sequencer.add_live(int.from_bytes(frames[1]), batch)
            oldest_stamp = oldest_stamp or batch.stamp
        if oldest_stamp and (lag := time.time() - oldest_stamp) >= 0:
            self._metrics.event_lag.observe(lag)

    async def _replay(self, start: int) -> tuple[list[tuple[int, Batch]], bool]:
        if not self._source or not self._source.replay:
            return [], False
        payloads, finished = await sockets.replay(self._context, self._source.replay, start)
        return [(sequence, await self.decode(payload)) for sequence, payload in payloads], finished

    def _count_undecodable(self, events: int) -> None:
        self._metrics.event_errors.inc(events)
        self._endpoint.events.undecodable += events
        self._endpoint.events.undecodable_at = self._clock()

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._subscription.close()
            self._subscription = None
            self._endpoint.events.connected = False
