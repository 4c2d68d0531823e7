"""Reads one engine's KV events and passes them on in order, in steps that never hold up the event loop for long."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import structlog
import zmq

from extproc.engines import sockets
from extproc.engines.budget import Account, EventBudget
from extproc.engines.ports import EventSource
from extproc.engines.recovery import Recovery
from extproc.engines.sequencer import Sequencer
from extproc.engines.sinks import EventSink, Progress
from extproc.index.decoding import SMALL_BYTES, decode_any
from extproc.index.events import STEP_BLOCKS, Batch, pack
from extproc.index.packing import decode_usual
from extproc.telemetry.metrics import Metrics
from extproc.types import Clock, Endpoint

log = structlog.get_logger()

_STEP_BYTES = 192 * 1024
_MESSAGE_COST_BYTES = 256  # Even an empty message takes as long to decode as this many bytes.
# A request needs dozens of turns of the event loop. Without a pause, it would wait for one of our steps in each.
_PAUSE_BETWEEN_STEPS = 0.005

ReadStartTime = Callable[[], Awaitable[None]]  # This scrapes the engine, which leads to `set_start_time`.


class Subscriber:
    """Owns one endpoint's subscription, sequencer and recovery, and reports its progress to the sink."""

    def __init__(
        self,
        endpoint: Endpoint,
        progress: Progress,
        budget: EventBudget,
        sink: EventSink,
        context: "zmq.Context[Any]",
        metrics: Metrics,
        clock: Clock = time.monotonic,
    ) -> None:
        self._endpoint = endpoint
        self._budget = budget
        self._account = Account(budget)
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
        self._recovery = Recovery(
            endpoint, self.sequencer, self._replay, self.apply, self._read_live, sink, budget.pool
        )
        self._reported = progress
        self._status = progress.status
        self._loaded = progress.loaded
        self._source: EventSource | None = None
        self._subscription: sockets.Subscription | None = None
        self._wake = asyncio.Event()
        self._snapshot_wanted = False
        self._dropped_any = False
        self._connections_checked = 0  # The connection count when we last checked for a restart and missed batches.
        self._restarts_checked = 0  # The restart count when we last read the engine's start time.
        self._restarts_counted = self.sequencer.restarts  # The restart count when we last updated the metric.
        self._bytes_since_yield = 0
        self._joined_batches = 0  # The sequencer counts joined batches as one, and these are the others.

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
                self._subscribe(source)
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
            async with self._budget.next_step:
                await asyncio.sleep(0)
            self._wake.clear()
            try:
                await self._step(read_start_time)
            finally:
                self._account.hold_replayed(0)
                if self._subscription:
                    self._subscription.release()

    async def decode(self, payload: bytes) -> Batch:
        self._bytes_since_yield += len(payload) + _MESSAGE_COST_BYTES
        if self._bytes_since_yield > SMALL_BYTES:
            self._bytes_since_yield = 0
            await asyncio.sleep(0)
        batch = decode_usual(payload)
        if not batch and len(payload) <= SMALL_BYTES:
            batch = decode_any(payload)
        elif not batch:
            async with self._budget.large_decode:
                batch = await asyncio.to_thread(decode_any, payload)
        if batch.errors:
            self._count_undecodable(batch.errors, batch.over_limit)
        return batch

    async def apply(self) -> None:
        """Apply every event that the sequencer can release."""
        while self.sequencer.ready:
            if self._restarts_counted != self.sequencer.restarts:
                self._restarts_counted = self.sequencer.restarts
                self._metrics.restarts.inc()
            events, batches = self.sequencer.release(STEP_BLOCKS)
            self._metrics.batches.inc(batches + self._joined_batches)
            self._joined_batches = 0
            self._reported = self._progress()
            await self._sink.apply(self._endpoint, list(pack(events)), self._reported)
            if self.sequencer.ready:
                await asyncio.sleep(_PAUSE_BETWEEN_STEPS)
        if not self.sequencer.gap:
            self._account.hold_replayed(0)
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
            await self._read_live()
            if self._restarts_checked != self.sequencer.restarts:
                self._restarts_checked = self.sequencer.restarts
                if self.sequencer.started is None:
                    # If the engine restarted again before the next scrape, that scrape would put the later start time
                    # on this epoch's blocks. So it is read now.
                    await read_start_time()

        await self.apply()
        while self.sequencer.gap:
            # Missing the batches from before we first subscribed is normal, and is not counted as a gap.
            first_subscription = self.sequencer.sequence is None and not self._dropped_any
            result = await self._recovery.fill_gap()
            if not first_subscription:
                self._metrics.gaps.labels(result).inc()
                if result == "lost":
                    self._status = replace(self._status, lost_at=self._clock())
            self._report_progress(always=True)

    async def _read_live(
        self,
    ) -> bool:
        """Returns whether any message had come."""
        if not (subscription := self._subscription):
            return False
        if subscription.malformed:
            self._count_undecodable(subscription.malformed)
            subscription.malformed = 0
        messages = subscription.take(_STEP_BYTES)
        has_messages = bool(messages)
        oldest_stamp = None
        if joined := self._decode_together(messages):
            self.sequencer.add_joined(messages[-1][0], joined)
            self._joined_batches += len(messages) - 1
            oldest_stamp = joined.first_stamp
            messages = []
        for sequence, payload in messages:
            if payload is None:
                self.sequencer.add_dropped(sequence)
                self._dropped_any = True
                continue
            batch = await self.decode(payload)
            if subscription is not self._subscription:
                break  # The address changed while we were decoding.
            self.sequencer.add_live(sequence, batch)
            oldest_stamp = oldest_stamp or batch.stamp
        if oldest_stamp and (lag := time.time() - oldest_stamp) >= 0:
            self._metrics.event_lag.observe(lag)
        return has_messages

    def _decode_together(self, messages: list[sockets.Message]) -> Batch | None:
        """Usually the messages are simply the next ones, and decoding them as one batch saves most of the work."""
        if not messages or not self.sequencer.expects(first := messages[0][0]):
            return None
        payloads = [payload for due, (sequence, payload) in enumerate(messages, first) if payload and sequence == due]
        return decode_usual(*payloads) if len(payloads) == len(messages) else None

    async def _replay(self, start: int) -> tuple[list[tuple[int, Batch]], bool]:
        if not self._source or not self._source.replay:
            return [], False
        held = self._account.replayed
        payloads, finished = await sockets.replay(
            self._context, self._source.replay, start, self._account.reserve_replay
        )
        self._account.hold_replayed(held + sum(sockets.held_bytes(payload) for _, payload in payloads))
        return [(sequence, await self.decode(payload)) for sequence, payload in payloads], finished

    def _count_undecodable(self, events: int, over_limit: bool = False) -> None:
        self._metrics.event_errors.inc(events)
        total = self._status.undecodable + events
        self._status = replace(self._status, undecodable=total, undecodable_at=self._clock(), over_limit=over_limit)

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

    def _subscribe(self, source: EventSource) -> None:
        try:
            self._subscription = sockets.Subscription(self._context, source.events, self._wake.set, self._account)
        except zmq.ZMQError as error:
            log.warning("cannot subscribe to KV events", endpoint=self._endpoint.id, error=str(error))
            self._source = None  # The scraper names the source again, and we then try again.

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._subscription.close()
            self._subscription = None
            self._status = replace(self._status, connected=False)
