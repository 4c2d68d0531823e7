"""Runs each ext-proc gRPC stream: reads its messages, feeds them to an `Exchange`, and acts on the events.

The protocol is in `exchange`. This module adds the I/O, the calls to the picker, and the clean-up.

Its shape comes from one fact: grpcio leaks native memory whenever a read or write is cancelled (see `leaks`), and a
gateway ends most streams by cancelling them. So no read or write is ever cancelled here:

- A stream runs in a task of its own, apart from the cancellation of its gRPC handler. When the gateway cancels, the
  pending read returns EOF, and the task ends by itself.
- That task is cancelled only while it waits for the picker, which may have queued the request.
- The timeout on a slow request body is a timer beside the pending read, not a timeout around it.

A stream also adds up the time that its request waits for us, which leaves out the client's upload. `Backlog` decides
from that whether the request skips tokenizing.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import grpc
import structlog
from google.protobuf.message import DecodeError

from extproc.gateway.batching import PickBatcher
from extproc.gateway.exchange import SMALL_BODY_BYTES, Buffer, Event, Exchange, ResponseChunk, Rules
from extproc.gateway.leaks import free_on_failure
from extproc.gateway.outbox import Outbox
from extproc.gateway.turns import Turn, Turns
from extproc.gateway.waits import AcceptQueue, RouterWait
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse
from extproc.telemetry import logs
from extproc.telemetry.backlog import Backlog
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.traces import Traces
from extproc.types import AnsweredError, Outcome, RefusedError, Request, Reservation, ResponseEvent, Route

log = structlog.get_logger()

_WAIT_FOR_RESET_SECONDS = 0.05
# grpcio raises one of these from a write to a stream that has ended.
_STREAM_ENDED_ERRORS = (grpc.aio.InternalError, asyncio.InvalidStateError)

# A body that is being read exists in several copies, so only this share of the buffer is read at a time.
_TURNS_SHARE_OF_BUFFER = 0.25
_DUPLEX_TURN_SECONDS = 0.25
_BUFFERED_TURN_SECONDS = 1.0  # This is longer because we see nothing of a buffered body until its upload has ended.
_PICKING_TURN_SECONDS = 2.0  # This is enough to tokenize a body and send it back, but flow control may take longer.
_FAST_CHUNK_BYTES = 2**20  # A chunk this large shows that the client is not slow.
_UNKNOWN_BODY_BYTES = 4 * 2**20  # A body of unknown length takes a turn of this size.
# A gateway with Envoy's default limits buffers no more than this, and waits for our reply only briefly.
_QUICK_BODY_BYTES = 2**20
_MAX_TURN_WAIT_SECONDS = 1.0  # A request that waited longer for its turn is not tokenized, so that the queue moves.


class PicksEndpoints(Protocol):
    """The `Picker`, or in a worker its stand-in, which calls the one in the router."""

    async def pick(self, http: Request) -> Reservation: ...

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None: ...

    def release(self, reservation: Reservation, outcome: Outcome) -> None: ...


@dataclass(slots=True)
class Processor:
    """The ExternalProcessor gRPC service. It holds what all streams share."""

    picker: PicksEndpoints
    rules: Rules
    buffer: Buffer
    metrics: Metrics
    traces: Traces | None
    backlog: Backlog = field(default_factory=lambda: Backlog(Checks()))
    accept_queue: AcceptQueue = field(default_factory=AcceptQueue)
    pool_metrics: Mapping[str, Metrics] = field(default_factory=dict)  # The front port counts in each pool's.
    router_wait: RouterWait = field(default_factory=RouterWait)
    batcher: PickBatcher = field(default_factory=PickBatcher)
    turns: Turns = field(init=False)
    _streams: set["_Stream"] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.turns = Turns(int(_TURNS_SHARE_OF_BUFFER * self.buffer.free))

    def handler(self) -> Any:
        """The handler to register with a gRPC server."""
        process = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    def leave_streams(self) -> None:
        """End with OK each stream that the gateway can finish alone. Cancelling it would cut the response."""
        for stream in self._streams:
            stream.leave_if_harmless()

    async def _process(self, _: AsyncIterator[Any], context: Any) -> None:
        stream = _Stream(self, context)
        task = asyncio.create_task(stream.run())
        self._streams.add(stream)
        try:
            await stream.ended.wait()
            if not task.done():
                return
            task.result()
            if not stream.gateway_waits_for_close:
                # Envoy resets a stream just after it closes its side. If we returned at once, grpcio's write of the
                # final status would race with that reset, and would leak when it lost. So we wait to be cancelled.
                await asyncio.sleep(_WAIT_FOR_RESET_SECONDS)
        except asyncio.CancelledError:
            stream.cancel()
            # grpcio releases the call when this handler ends, and any later read or write leaks.
            await stream.ended.wait()
            raise
        except DecodeError:
            log.warning("closing a stream whose message is not an ext-proc request")
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is not an ext-proc ProcessingRequest.")
        finally:
            self._streams.discard(stream)


class _Stream:
    """One gRPC stream, which carries one HTTP request. However it ends, its reservation is released exactly once."""

    def __init__(self, processor: Processor, context: Any) -> None:
        self._processor = processor
        self._context = context
        self._metrics = processor.metrics
        self._exchange = Exchange(processor.rules, processor.buffer)
        self._outbox = Outbox(lambda reply: free_on_failure(context.write(reply)))
        self._reservation: Reservation | None = None
        self._body_timer: asyncio.TimerHandle | None = None
        self._slow_body_task: asyncio.Task[None] | None = None  # Routes the request once that timer has fired.
        self._picking_task: asyncio.Task[Any] | None = None  # The task that is waiting for the picker, if any.
        self._cancelled = False
        self._began = time.monotonic()
        self._turn: Turn | None = None
        self._turn_wait = 0.0
        self._accept_wait = processor.accept_queue.accepted()
        processor.batcher.add(self)
        self._routed = False  # Whether the destination and the whole body have been sent back.
        self.ended = asyncio.Event()

    @property
    def gateway_waits_for_close(self) -> bool:
        return self._exchange.gateway_waits_for_close

    async def run(self) -> None:
        try:
            await self._read_until_closed()
            if self._slow_body_task:
                await self._slow_body_task
            if not self._cancelled:
                await self._outbox.flush()
        except _STREAM_ENDED_ERRORS:
            pass
        finally:
            self.ended.set()
            self._clean_up()

    def leave_if_harmless(self) -> None:
        if self._routed and self._exchange.can_leave:
            self.ended.set()

    def cancel(self) -> None:
        """Make `run` end soon, without cancelling a read or a write."""
        self._cancelled = True
        self._end_turn()
        if self._picking_task:
            self._picking_task.cancel()

    async def _read_until_closed(self) -> None:
        """We never close first, because in duplex mode that silently drops the chunks already on their way to us."""
        exchange = self._exchange
        while True:
            message = await self._context.read()
            if message is grpc.aio.EOF or self._cancelled:
                return
            if self._slow_body_task:
                # The destination and the start of the body must be sent before the reply to this message.
                await self._slow_body_task
            received_before = exchange.received_bytes
            events = exchange.receive(message)
            # Each of these may hold a whole body, which must not stay in memory while we wait.
            del message
            await self._handle(events)
            del events
            if not self._routed:
                await self._prepare_to_read(exchange.received_bytes - received_before)
                self._routed = self._reservation is not None and exchange.body_to_come == 0

    async def _prepare_to_read(self, last_chunk_bytes: int) -> None:
        """Between the request's messages, take or return a turn, and start the timer on the body."""
        exchange = self._exchange
        if exchange.body_to_come == 0 or self._cancelled:
            self._end_turn()
            return
        if size := self._turn_needed(last_chunk_bytes):
            await self._wait_for_turn(size)
        elif self._turn and last_chunk_bytes >= _FAST_CHUNK_BYTES:
            self._processor.turns.extend(self._turn, _DUPLEX_TURN_SECONDS)
        if self._body_timer is None and exchange.collecting:
            elapsed = time.monotonic() - self._began - self._turn_wait
            delay = self._processor.rules.body_timeout - elapsed
            self._body_timer = asyncio.get_running_loop().call_later(delay, self._on_body_timeout)

    def _turn_needed(self, last_chunk_bytes: int) -> int:
        """The size of the turn to take before reading more of the body, or 0 for none."""
        exchange = self._exchange
        # A stream whose turn has expired is slow. It needs another only when its chunks become large.
        if self._turn and (last_chunk_bytes <= SMALL_BODY_BYTES or self._processor.turns.is_running(self._turn)):
            return 0
        size = exchange.body_to_come
        if size is None:
            may_be_small = exchange.duplex and exchange.received_bytes <= SMALL_BODY_BYTES
            return 0 if may_be_small else _UNKNOWN_BODY_BYTES
        return size if size > SMALL_BODY_BYTES else 0

    async def _wait_for_turn(self, size: int) -> None:
        exchange = self._exchange
        turns = self._processor.turns
        self._turn = turns.request(size, _DUPLEX_TURN_SECONDS if exchange.duplex else _BUFFERED_TURN_SECONDS)
        if self._turn.started.is_set():
            return
        # A buffering gateway fails the request if we are late, so a body that may be small is then read without a turn.
        impatient = not exchange.duplex and (exchange.body_to_come or 0) <= _QUICK_BODY_BYTES
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._processor.rules.pick_timeout / 2 if impatient else None):
                await self._turn.started.wait()
        except TimeoutError:
            self._end_turn()
        self._turn_wait += time.monotonic() - began

    def _end_turn(self) -> None:
        if self._turn:
            self._processor.turns.end(self._turn)
            self._turn = None

    async def _handle(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, ResponseChunk):
                await self._outbox.echo(event)
            elif isinstance(event, ProcessingResponse):
                await self._outbox.send(event)
            elif isinstance(event, Request):
                for reply in await self._pick(event):
                    await self._outbox.send(reply)
            elif self._reservation is not None:
                self._processor.picker.observe(self._reservation, event)

    async def _pick(self, request: Request) -> Iterable[ProcessingResponse]:
        """Ask the picker, and return the replies that route or refuse the request."""
        logs.bind_request_id(request.headers.get("x-request-id", ""))
        span = None
        if self._processor.traces:
            # Envoy names its own span in the gRPC metadata. The request's headers may name only the client's span.
            span = self._processor.traces.start(dict(self._context.invocation_metadata()), request.headers)

        # This summary stands if the pick is cancelled.
        summary: dict[str, str | int] = {"refusal": "client-left"}
        self._picking_task = asyncio.current_task()
        if self._turn:
            self._processor.turns.extend(self._turn, _PICKING_TURN_SECONDS)
        try:
            await self._note_waits(request)
            began = time.monotonic()
            self._reservation = await self._processor.picker.pick(request)
            self._record_wait(request, self._reservation.route, began)
            summary = self._reservation.route.summary()
            if self._exchange.duplex:
                await asyncio.sleep(0)  # The rest of the batch is picked before any reply is written.
            return self._exchange.route(self._reservation.route)
        except RefusedError as error:
            self._metrics = self._processor.pool_metrics.get(request.pool, self._metrics)
            summary = {"refusal": error.reason}
            return self._exchange.refuse(error)
        except AnsweredError as answered:
            summary = {"answered": "models"}
            return self._exchange.answer(answered.body)
        finally:
            self._picking_task = None
            log.debug("pick", **summary)
            if span:
                span.set_attributes({f"kvpick.{name}": value for name, value in summary.items()})
                span.end()

    async def _note_waits(self, request: Request) -> None:
        """Tell the request how long it has waited, and whether that leaves time to tokenize it."""
        processor = self._processor
        # Many bodies may end in one pass of the event loop. Each notes the time before any of them is picked.
        complete_at = time.monotonic()
        processor.batcher.discard(self)
        # Outside duplex mode the gateway times our reply, so the request does not wait for others.
        await (processor.batcher.wait() if self._exchange.duplex else asyncio.sleep(0))
        now = time.monotonic()
        loop_wait = now - complete_at
        request.waited = self._accept_wait + self._turn_wait + loop_wait
        # The wait for a turn is left out here, because slow clients can cause it.
        request.overloaded = processor.backlog.sheds(
            self._accept_wait + loop_wait + processor.router_wait.expected(now)
        )
        if self._turn_wait > _MAX_TURN_WAIT_SECONDS:
            request.skip_reason = request.skip_reason or "buffer-full"
        if request.timeout is not None:
            # The gateway times each message by itself, and the wait to be accepted delayed only the headers.
            request.timeout -= self._turn_wait + loop_wait

    def _record_wait(self, request: Request, route: Route, pick_began: float) -> None:
        now = time.monotonic()
        routed_at = now - route.held_seconds
        metrics = self._processor.pool_metrics.get(request.pool, self._metrics)
        metrics.pick_wait_seconds.observe(request.waited + max(routed_at - pick_began, 0))
        self._processor.router_wait.record(routed_at - (request.tokenized_at or pick_began), now)

    def _on_body_timeout(self) -> None:
        """Route the request on load. That takes a second task, because the first is waiting in a read."""
        if self._exchange.collecting:
            events = self._exchange.give_up("slow-body")
            self._slow_body_task = asyncio.create_task(self._route_slow_body(events))

    async def _route_slow_body(self, events: list[Event]) -> None:
        with contextlib.suppress(*_STREAM_ENDED_ERRORS):
            await self._handle(events)

    def _clean_up(self) -> None:
        if self._body_timer:
            self._body_timer.cancel()
        if self._slow_body_task:
            self._slow_body_task.cancel()
        self._processor.batcher.discard(self)
        self._end_turn()
        self._outbox.close()
        self._exchange.release()
        if self._reservation is not None:
            for event in self._exchange.close(self._cancelled):
                self._processor.picker.observe(self._reservation, event)
            self._processor.picker.release(self._reservation, self._exchange.outcome)
        if self._exchange.refusal:
            self._metrics.refusals.labels(self._exchange.refusal.reason).inc()
