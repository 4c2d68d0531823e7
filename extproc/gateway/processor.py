"""Runs each ext-proc gRPC stream: reads its messages, feeds them to an `Exchange`, and acts on the events.

The protocol is in `exchange`. This module adds the I/O, the calls to the picker, and the clean-up.

Its shape comes from one fact: grpcio leaks native memory whenever a read or write is cancelled (see `leaks`), and a
gateway ends most streams by cancelling them. So no read or write is ever cancelled here:

- A stream runs in a task of its own, shielded from the cancellation of its gRPC handler. When the gateway cancels, the
  pending read returns EOF, and the task ends by itself.
- That task is cancelled only while it waits for the picker, which may have queued the request.
- The timeout on a slow request body is a timer beside the pending read, not a timeout around it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
import structlog
from google.protobuf.message import DecodeError

from extproc.gateway.exchange import Buffer, Event, Exchange, ResponseChunk, Rules
from extproc.gateway.leaks import free_on_failure
from extproc.gateway.outbox import Outbox
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse
from extproc.telemetry import logs
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.traces import Traces
from extproc.types import Outcome, RefusedError, Request, Reservation, ResponseEvent

log = structlog.get_logger()

_WAIT_FOR_RESET_SECONDS = 0.05
# grpcio raises one of these from a write to a stream that has ended.
_STREAM_ENDED_ERRORS = (grpc.aio.InternalError, asyncio.InvalidStateError)


class PicksEndpoints(Protocol):
    """The `Picker`, or in a worker its stand-in, which calls the one in the router."""

    async def pick(self, http: Request) -> Reservation: ...

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None: ...

    def release(self, reservation: Reservation, outcome: Outcome) -> None: ...


@dataclass(frozen=True, slots=True)
class Processor:
    """The ExternalProcessor gRPC service. It holds what all streams share."""

    picker: PicksEndpoints
    rules: Rules
    buffer: Buffer
    metrics: Metrics
    traces: Traces | None

    def handler(self) -> Any:
        """The handler to register with a gRPC server."""
        process = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    async def _process(self, _: AsyncIterator[Any], context: Any) -> None:
        stream = _Stream(self, context)
        task = asyncio.create_task(stream.run())
        try:
            await asyncio.shield(task)
            # Envoy resets a stream just after it closes its side. If we returned at once, grpcio's write of the final
            # status would race with that reset, and would leak when it lost. So we wait for the reset to cancel us.
            await asyncio.sleep(_WAIT_FOR_RESET_SECONDS)
        except asyncio.CancelledError:
            stream.cancel()
            # grpcio releases the call when this handler ends, and any later read or write leaks.
            await asyncio.wait([task])
            raise
        except DecodeError:
            log.warning("closing a stream whose message is not an ext-proc request")
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is not an ext-proc ProcessingRequest.")


class _Stream:
    """One gRPC stream, which carries one HTTP request. However it ends, its reservation is released exactly once."""

    def __init__(self, processor: Processor, context: Any) -> None:
        self._processor = processor
        self._context = context
        self._exchange = Exchange(processor.rules, processor.buffer)
        self._outbox = Outbox(lambda reply: free_on_failure(context.write(reply)))
        self._reservation: Reservation | None = None
        self._body_timer: asyncio.TimerHandle | None = None
        self._slow_body_task: asyncio.Task[None] | None = None  # Routes the request once that timer has fired.
        self._picking_task: asyncio.Task[Any] | None = None  # The task that is waiting for the picker, if any.
        self._cancelled = False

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
            self._clean_up()

    def cancel(self) -> None:
        """Make `run` end soon, without cancelling a read or a write."""
        self._cancelled = True
        if self._picking_task:
            self._picking_task.cancel()

    async def _read_until_closed(self) -> None:
        """We never close first, because in duplex mode that silently drops the chunks already on their way to us."""
        exchange = self._exchange
        loop = asyncio.get_running_loop()
        body_deadline = loop.time() + self._processor.rules.body_timeout
        while True:
            message = await self._context.read()
            if message is grpc.aio.EOF or self._cancelled:
                return
            if self._slow_body_task:
                # The destination and the start of the body must be sent before the reply to this message.
                await self._slow_body_task
            await self._handle(exchange.receive(message))
            if self._reservation is None and self._body_timer is None and exchange.collecting:
                self._body_timer = loop.call_at(body_deadline, self._on_body_timeout)

    async def _handle(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, ResponseChunk):
                await self._outbox.echo(event)
            elif isinstance(event, ProcessingResponse):
                await self._outbox.send(event)
            elif isinstance(event, Request):
                replies = await self._pick(event)
                # The replies hold a copy of the body, so each is dropped as soon as it has been sent.
                while replies:
                    await self._outbox.send(replies.pop(0))
            elif self._reservation is not None:
                self._processor.picker.observe(self._reservation, event)

    async def _pick(self, request: Request) -> list[ProcessingResponse]:
        """Ask the picker, and return the replies that route or refuse the request."""
        logs.bind_request_id(request.headers.get("x-request-id", ""))
        span = None
        if self._processor.traces:
            # Envoy names its own span in the gRPC metadata. The request's headers may name only the client's span.
            span = self._processor.traces.start(dict(self._context.invocation_metadata()), request.headers)

        # This summary stands if the pick is cancelled.
        summary: dict[str, str | int] = {"refusal": "client-left"}
        self._picking_task = asyncio.current_task()
        try:
            self._reservation = await self._processor.picker.pick(request)
            summary = self._reservation.route.summary()
            return self._exchange.route(self._reservation.route)
        except RefusedError as error:
            summary = {"refusal": error.reason}
            return self._exchange.refuse(error)
        finally:
            self._picking_task = None
            log.debug("pick", **summary)
            if span:
                span.set_attributes({f"kvpick.{name}": value for name, value in summary.items()})
                span.end()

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
        self._outbox.close()
        self._exchange.release()
        if self._reservation is not None:
            self._processor.picker.release(self._reservation, self._exchange.outcome)
        if self._exchange.refusal:
            self._processor.metrics.refusals.labels(self._exchange.refusal.reason).inc()
