"""Reads one engine's KV events and passes them on in order, in steps that never hold up the event loop for long."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sized
from dataclasses import replace
from typing import Any

import zmq

from extproc.engines import sockets
from extproc.engines.ports import EventSource
from extproc.engines.recovery import Recovery
from extproc.engines.sequencer import Sequencer
from extproc.engines.sinks import EventSink, Progress
from extproc.index.decoding import SMALL_BYTES, decode
from extproc.index.events import STEP_BLOCKS, Batch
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
    """Owns one endpoint's subscription, sequencer and recovery, and reports its progress to the sink."""

    def __init__(
        self,
        endpoint: Endpoint,
        progress: Progress,
        pool: Sized,
        sink: EventSink,
        context: "zmq.Context[Any]",
        metrics: Metrics,
        clock: Clock = time.monotonic,
    ) -> None:
        self._endpoint = endpoint
        self._pool = pool
        self._sink = sink
        self._context = context
        self._metrics = metrics
        self._clock = clock
        self.sequencer = Sequencer()
        if progress.exact:
            self.sequencer.resume(progress.position, [])
            self.sequencer.started = progress.position.started
        else:
            self.sequencer.restart()  # Our predecessor died in the middle of a batch, so the index is built again.
        self._recovery = Recovery(endpoint, self.sequencer, self._replay, self.apply, sink)
        self._reported = progress
        self._status = progress.status
        self._loaded = progress.loaded
        self._source: EventSource | None = None
        self._subscription: sockets.Subscription | None = None
        self._wake = asyncio.Event()
        self._snapshot_wanted = False
        self._connections_checked = 0  # The connection count when we last checked for a restart and missed batches.
        self._restarts_checked = 0  # The restart count when we last read the engine's start time.
        self._restarts_counted = self.sequencer.restarts  # The restart count when we last updated the metric.
        self._bytes_since_yield = 0

    def listen(self, source: EventSource | None) -> None:
        """Subscribe to this source, unless we already do."""
        previous = self._source
        self._source = source
        if source == previous and self._loaded:
            return
        self._status = replace(self._status, address=source.events if source else None)
        if (source and source.events) != (previous and previous.events):
            if previous and self.sequencer.has_batches:
                self.sequencer.restart()  # The events from the old address may have been another engine's.
            self._unsubscribe()
            if source:
                self._subscription = sockets.Subscription(self._context, source.events, self._wake.set)
        self._connections_checked = 0
        self._report_progress()
        self._wake.set()

    def set_start_time(self, started: float) -> None:
        self.sequencer.set_start_time(started)
        self._report_progress()
        if self.sequencer.ready:
            self._wake.set()

    def request_snapshot(self) -> None:
        self._snapshot_wanted = True
        self._wake.set()

    def close(self) -> None:
        self._unsubscribe()

    async def run(self, read_start_time: ReadStartTime) -> None:
        self._wake.set()  # If this loop is restarted after an error, the socket does not signal its unread messages.
        while True:
            await self._wake.wait()
            self._wake.clear()
            began = time.thread_time()
            await self._step(read_start_time)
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
            self._metrics.batches.inc(batches)
            self._reported = self._progress()
            await self._sink.apply(self._endpoint, events, self._reported)
            await asyncio.sleep(_PAUSE_BETWEEN_STEPS if self.sequencer.ready else 0)
        self._report_progress()

    async def _step(self, read_start_time: ReadStartTime) -> None:
        if self._snapshot_wanted or not self._loaded:
            self._snapshot_wanted = False
            await read_start_time()
            await self._recovery.load_snapshot()
            self._loaded = True
            self._report_progress(always=True)

        if subscription := self._subscription:
            if self._status.connected != subscription.connected:
                self._status = replace(self._status, connected=subscription.connected)
                self._report_progress()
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
            self._report_progress(always=True)
            if not first_subscription:
                self._metrics.gaps.labels(result).inc()
                if result == "lost":
                    self._status = replace(self._status, lost_at=self._clock())
        self._report_progress()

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
        total = self._status.undecodable + events
        self._status = replace(self._status, undecodable=total, undecodable_at=self._clock())

    def _progress(self) -> Progress:
        position = self.sequencer.position
        if self._status.complete != (position.since == 0):
            self._status = replace(self._status, complete=position.since == 0)
        return Progress(position, not self.sequencer.between_positions, self._loaded, self._status)

    def _report_progress(self, always: bool = False) -> None:
        """After restoring a snapshot the sink waits for a report, even if the position is the same as before."""
        progress = self._progress()
        if always or progress != self._reported:
            self._reported = progress
            self._sink.record_progress(self._endpoint, progress)

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._subscription.close()
            self._subscription = None
            self._status = replace(self._status, connected=False)
