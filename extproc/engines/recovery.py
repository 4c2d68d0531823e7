"""Feeds one endpoint's index from its live batches, the engine's replay buffer, and other replicas' snapshots."""

import asyncio
import time
from typing import Any, Protocol

import zmq

from extproc.engines import sockets
from extproc.engines.sequencer import Sequencer
from extproc.fleet import Fleet
from extproc.index.decoding import decode
from extproc.index.events import Batch, EventsLost
from extproc.index.runs import STEP_BLOCKS
from extproc.index.snapshot import Snapshot
from extproc.index.unpacking import SMALL_BYTES
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint

_MESSAGE_BYTES = 256  # Even an empty message costs as much to decode as this many bytes.
_REST_SECONDS = 0.005  # A request takes dozens of turns of the loop, and would otherwise wait for a step in each.


class SnapshotSource(Protocol):
    async def load(self, endpoint: Endpoint) -> Snapshot | None: ...

    async def load_fresh(self, endpoint: Endpoint) -> Snapshot | None:
        """One that a running replica has just vouched for."""


class Recovery:
    def __init__(self, endpoint: Endpoint, fleet: Fleet, context: "zmq.Context[Any]", metrics: Metrics) -> None:
        self._endpoint, self._fleet, self._context, self._metrics = endpoint, fleet, context, metrics
        self.order = Sequencer()
        self.replay_address: str | None = None
        self._restarts = 0
        self._unrested = 0  # Bytes decoded since `decode` last gave the event loop a turn.

    async def decode(self, payload: bytes) -> Batch:
        self._unrested += len(payload) + _MESSAGE_BYTES
        if self._unrested > SMALL_BYTES:
            self._unrested = 0
            await asyncio.sleep(0)
        batch = decode(payload) if len(payload) <= SMALL_BYTES else await asyncio.to_thread(decode, payload)
        if batch.errors:
            self.garbled(batch.errors)
        return batch

    def garbled(self, events: int) -> None:
        self._metrics.event_errors.inc(events)
        self._endpoint.facts.garbled += events
        self._endpoint.facts.garbled_at = self._fleet.clock()

    async def release(self) -> None:
        while self.order.ready:
            if self._restarts != self.order.restarts:
                self._restarts = self.order.restarts
                self._metrics.restarts.inc()
            events, batches = self.order.release(STEP_BLOCKS)
            try:
                self._fleet.apply(self._endpoint, events)
            except Exception:
                self._fleet.apply(self._endpoint, [EventsLost()])
                raise
            self._metrics.batches.inc(batches)
            await asyncio.sleep(_REST_SECONDS if self.order.ready else 0)

    async def replay(self) -> None:
        while True:
            start, restarts = self.order.sequence or 0, self.order.restarts
            batches, whole = await self._ask(start)
            if not batches and not whole:
                return
            same_run = restarts == self.order.restarts and self.order.replayed(start, batches)
            await self.release()
            if same_run and (whole or (self.order.sequence or 0) <= start):
                return

    async def adopt(self, snapshot: Snapshot | None, vouched: bool = False) -> bool:
        """Put a snapshot in the place of what we know, if it is of this run and leaves us no worse off.

        Returns whether we are then sure to be up to date: a replay went on from it, or it was vouched for.
        """
        if snapshot is None:
            return False
        at, restarts = snapshot.position, self.order.restarts
        batches, whole = await self._ask(at.sequence) if at.sequence is not None else ([], False)
        await self.release()
        ours, reached = self.order.position, bool(batches) and batches[0][0] == at.sequence
        bridged = reached and batches[0][1].stamp == at.stamp
        dated = ours.started is not None and at.started is not None
        other_run = (dated and ours.started != at.started) or (reached and not bridged) or (whole and not batches)
        if other_run or restarts != self.order.restarts:
            return False
        trusted = dated or bridged or vouched
        if not (trusted and (bridged or at.reach >= ours.reach) and at.sequence is not None):
            if ours.sequence is None or (dated and at.since < ours.since):
                # Blocks of this run that we cannot bridge to are still a better guess than none.
                self._fleet.merge_history(self._endpoint, snapshot, time.time(), blocks_too=dated)
            return vouched and at.sequence is None
        if at.since > ours.since and not self.order.gap and at.reach <= ours.reach:
            return False
        self._fleet.restore(self._endpoint, snapshot, time.time())
        self._metrics.snapshots.inc()
        self.order.resume(at, batches)
        await self.release()
        return bridged or vouched

    async def _ask(self, start: int) -> tuple[list[tuple[int, Batch]], bool]:
        if not self.replay_address:
            return [], False
        payloads, whole = await sockets.replay(self._context, self.replay_address, start)
        return [(sequence, await self.decode(payload)) for sequence, payload in payloads], whole
