"""Follows one engine's events: the loop around its subscription, which decides when to replay or load a snapshot."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import zmq
from msgspec.structs import replace

from extproc.engines import sockets
from extproc.engines.ports import Source
from extproc.engines.recovery import Recovery, SnapshotSource
from extproc.fleet import Fleet
from extproc.index.snapshot import Position
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint

_STEP_BYTES = 256 * 1024  # Small enough that a flood of events never holds up a pick for long.
_LOOP_SHARE = 0.1
_LONGEST_REST = 0.25
_ASKS, _ASK_AGAIN_SECONDS = 3, 0.1  # A peer may itself be a few batches behind when we first ask.


class Subscriber:
    def __init__(
        self,
        endpoint: Endpoint,
        fleet: Fleet,
        context: "zmq.Context[Any]",
        metrics: Metrics,
        snapshots: SnapshotSource | None,
        check_run: Callable[[], Awaitable[None]],
    ) -> None:
        self._endpoint, self._fleet, self._context, self._metrics = endpoint, fleet, context, metrics
        self._snapshots, self._check_run = snapshots, check_run
        self._feed = Recovery(endpoint, fleet, context, metrics)
        self.order = self._feed.order
        self.loaded = snapshots is None
        self._source: Source | None = None
        self._subscription: sockets.Subscription | None = None
        self._checked = 0  # The connection that we last checked the engine's run for.
        self._dated = 0  # Likewise, the restart.
        self._seeking = False
        self._news = asyncio.Event()

    @property
    def position(self) -> Position | None:
        if not self.loaded or self.order.unsettled:
            return None
        return replace(self.order.position, anchors=len(self._fleet.index[self._endpoint].blocks.anchors.ancestors))

    def listen(self, source: Source | None) -> None:
        previous, self._source = self._source, source
        self._endpoint.facts.events_address = source.events if source else None
        if source == previous and self.loaded:
            return
        if (source and source.events) != (previous and previous.events):
            if previous and self.order.begun:
                self.order.restart()  # What came from the old address may have been another engine's.
            self.close()
            if source:
                self._subscription = sockets.Subscription(self._context, source.events, self._news.set)
        self._feed.replay_address, self._checked = source.replay if source else None, 0
        self._news.set()

    def running_since(self, started: float) -> None:
        self.order.running_since(started)
        if self.order.ready:
            self._news.set()

    def seek_snapshot(self) -> None:
        self._seeking = True
        self._news.set()

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()
            self._subscription, self._endpoint.facts.publishes = None, False

    async def run(self) -> None:
        self._news.set()  # After an error, the socket gives no new sign until what waits there has been taken.
        while True:
            await self._news.wait()
            self._news.clear()
            began = time.thread_time()
            await self._step()
            if not (self._subscription and self._subscription.behind):
                # A step costs much the same for one event as for a hundred, so under load let events gather.
                fair_rest = (time.thread_time() - began) * len(self._fleet.pool) / _LOOP_SHARE
                await asyncio.sleep(min(fair_rest, _LONGEST_REST))

    async def _step(self) -> None:
        if self._seeking or not self.loaded:
            self._seeking = False
            await self._check_run()
            await self._load_snapshot()
            self.loaded = True
        if subscription := self._subscription:
            self._endpoint.facts.publishes = subscription.connected
            if self._checked != subscription.connections:
                # The engine may have restarted, or gone on without us, while we were not connected.
                self._checked = subscription.connections
                await self._check_run()
                await self._feed.replay()
            sent = None
            for frames in subscription.take(_STEP_BYTES):
                if len(frames) == 3 and len(frames[1]) == 8:
                    batch = await self._feed.decode(frames[2])
                    if subscription is not self._subscription:  # The address changed meanwhile.
                        break
                    self.order.live(int.from_bytes(frames[1]), batch)
                    sent = sent or batch.stamp
                else:
                    self._feed.garbled(1)
            if sent and (lag := time.time() - sent) >= 0:
                self._metrics.event_lag.observe(lag)
            if self._dated != self.order.restarts:
                self._dated = self.order.restarts
                if self.order.started is None:
                    # Learn now which run this is. A later answer might name the next, and vouch for these blocks.
                    await self._check_run()
        await self._feed.release()
        while self.order.gap:
            joining = self.order.sequence is None
            result = await self._fill_gap()
            if not joining:
                self._metrics.gaps.labels(result).inc()
                if result == "lost":
                    self._endpoint.facts.lost_at = self._fleet.clock()
        self._endpoint.facts.whole = self.order.position.since == 0

    async def _fill_gap(self) -> str:
        await self._feed.replay()
        if not self.order.gap:
            return "replayed"
        for attempt in range(_ASKS if self._snapshots else 0):
            assert self._snapshots
            await asyncio.sleep(attempt * _ASK_AGAIN_SECONDS)
            snapshot = await self._snapshots.load_fresh(self._endpoint)
            await self._feed.adopt(snapshot, vouched=True)
            if not self.order.gap:
                return "snapshot"
            if snapshot is None:
                break
        self.order.skip_gap()
        await self._feed.release()
        return "lost"

    async def _load_snapshot(self) -> None:
        if self._snapshots and not await self._feed.adopt(await self._snapshots.load(self._endpoint)):
            await self._feed.adopt(await self._snapshots.load_fresh(self._endpoint), vouched=True)
