"""Follows one engine's events into the index: the loop around its subscription and its `EventOrder`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import zmq

from extproc.engines import sockets
from extproc.engines.order import EventOrder
from extproc.engines.ports import Source
from extproc.fleet import Fleet
from extproc.index.events import Batch, Lost, decode
from extproc.telemetry.metrics import Metrics
from extproc.values import Endpoint

# Small enough steps that a flood of events, or a long replay, never holds up a pick for long.
_STEP_BYTES = 256 * 1024
_STEP_EVENTS = 512
_LOOP_SHARE = 0.25
_LONGEST_REST = 0.1


class Follower:
    def __init__(
        self,
        endpoint: Endpoint,
        fleet: Fleet,
        context: "zmq.Context[Any]",
        metrics: Metrics,
        check_run: Callable[[], Awaitable[None]],
    ) -> None:
        self._endpoint, self._fleet, self._context, self._metrics = endpoint, fleet, context, metrics
        self._check_run = check_run
        self.order = EventOrder()
        self.subscription: sockets.Subscription | None = None
        self._source: Source | None = None
        self._checked = 0  # The connection that we last checked the engine's run for.
        self._restarts = 0
        self._news = asyncio.Event()

    def listen(self, source: Source | None) -> None:
        previous, self._source = self._source, source
        if source == previous:
            return
        if not (source and previous and source.events == previous.events):
            if previous and self.order.sequence is not None:
                self.order.restart()  # What came from the old address may have been another engine's.
            self.close()
            if source:
                self.subscription = sockets.Subscription(self._context, source.events, self._news.set)
        self._checked = 0
        self._news.set()

    def running_since(self, started: float) -> None:
        self.order.running_since(started)
        if self.order.ready:
            self._news.set()

    def close(self) -> None:
        if self.subscription:
            self.subscription.close()
            self.subscription, self._endpoint.facts.publishes = None, False

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            began = time.thread_time()
            await self._step()
            if not self._news.is_set():
                # A step costs much the same for one event as for a hundred, so under load let events gather.
                fair_rest = (time.thread_time() - began) * len(self._fleet.pool) / _LOOP_SHARE
                await asyncio.sleep(min(fair_rest, _LONGEST_REST))

    async def _step(self) -> None:
        if not (subscription := self.subscription):
            await self._release()
            return
        self._endpoint.facts.publishes = subscription.connected
        if self._checked != subscription.connections:
            # The engine may have restarted, or gone on without us, while we were not connected.
            self._checked = subscription.connections
            await self._check_run()
            await self._replay()
        for frames in subscription.take(_STEP_BYTES):
            if len(frames) == 3 and len(frames[1]) == 8:
                self.order.live(int.from_bytes(frames[1]), self._decode(frames[2]))
            else:
                self._metrics.event_errors.inc()
        await self._release()
        while self.order.gap:
            await self._fill_gap()

    async def _fill_gap(self) -> None:
        joining = self.order.sequence is None
        await self._replay()
        lost = self.order.gap is not None
        self.order.skip_gap()
        await self._release()
        if not joining:
            self._metrics.gaps.labels("lost" if lost else "replayed").inc()

    async def _replay(self) -> None:
        while self._source and self._source.replay:
            start, restarts = self.order.sequence or 0, self.order.restarts
            payloads, whole = await sockets.replay(self._context, self._source.replay, start)
            if not payloads and not whole:
                return
            batches = []
            for sequence, payload in payloads:
                batches.append((sequence, self._decode(payload)))
                if len(batches) % 32 == 0:
                    await asyncio.sleep(0)
            same_run = restarts == self.order.restarts and self.order.replayed(start, batches)
            await self._release()
            if same_run and (whole or (self.order.sequence or 0) <= start):
                return

    async def _release(self) -> None:
        while self.order.ready:
            if self._restarts != self.order.restarts:
                self._restarts = self.order.restarts
                self._metrics.restarts.inc()
            events, batches = self.order.release(_STEP_EVENTS)
            try:
                self._fleet.apply(self._endpoint, events)
            except Exception:
                self._fleet.apply(self._endpoint, [Lost()])
                raise
            self._metrics.batches.inc(batches)
            await asyncio.sleep(0)

    def _decode(self, payload: bytes) -> Batch:
        batch = decode(payload)
        if batch.errors:
            self._metrics.event_errors.inc(batch.errors)
        return batch
