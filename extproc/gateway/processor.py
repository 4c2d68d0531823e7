"""The thin loop between one gRPC stream, its exchange and the picker."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError

from extproc.gateway.exchange import Buffer, Exchange, FirstChunk, Responded, Rules, Usage
from extproc.gateway.leaks import freed
from extproc.gateway.outbox import Outbox
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse
from extproc.picker import Picker
from extproc.scheduling.reservations import Pick
from extproc.telemetry import logs
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.traces import Traces
from extproc.types import RefusedError, Request

log = structlog.get_logger()
_RESET_SECONDS = 0.05
_ENDED_DURING_A_WRITE = (grpc.aio.InternalError, asyncio.InvalidStateError)


@dataclass(frozen=True, slots=True)
class Processor:
    picker: Picker
    rules: Rules
    buffer: Buffer
    metrics: Metrics
    traces: Traces | None

    def handler(self) -> Any:
        process = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    async def _process(self, _: AsyncIterator[Any], context: Any) -> None:
        # grpcio leaks native memory for each read or write that is cancelled, and a gateway cancels most streams.
        # So the stream runs in a task of its own, where such a read just ends.
        stream = _Stream(self, context)
        running = asyncio.create_task(stream.run())
        try:
            await asyncio.shield(running)
            # Envoy resets a stream just after closing it, and a status that fails to be sent leaks as well.
            await asyncio.sleep(_RESET_SECONDS)
        except asyncio.CancelledError:
            stream.cancelled = True
            if stream.picking:
                stream.picking.cancel()
            # grpcio releases the call when this handler ends, and any later read or write leaks.
            await asyncio.wait([running])
            raise
        except DecodeError:
            log.warning("closing a stream whose message is not an ext-proc request")
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is not an ext-proc ProcessingRequest.")


class _Stream:
    def __init__(self, processor: Processor, context: Any) -> None:
        self._processor, self._context = processor, context
        self._exchange = Exchange(processor.rules, processor.buffer)
        self._outbox = Outbox(lambda reply: freed(context.write(reply)))
        self._body_timer: asyncio.TimerHandle | None = None
        self._giving_up: asyncio.Task[None] | None = None
        self._pick: Pick | None = None
        self.picking: asyncio.Task[Any] | None = None
        self.cancelled = False

    async def run(self) -> None:
        exchange, loop = self._exchange, asyncio.get_running_loop()
        body_deadline = loop.time() + self._processor.rules.body_seconds
        try:
            # We never close first: in duplex mode that silently drops chunks already on their way to us.
            while (message := await self._context.read()) is not grpc.aio.EOF and not self.cancelled:
                if self._giving_up:
                    await self._giving_up
                await self._act(exchange.receive(message))
                if not (self._pick or self._body_timer) and exchange.collecting:
                    self._body_timer = loop.call_at(body_deadline, self._give_up)
            if self._giving_up:
                await self._giving_up
            if not self.cancelled:
                await self._outbox.flush()
        except _ENDED_DURING_A_WRITE:
            pass
        finally:
            for pending in (self._body_timer, self._giving_up):
                if pending:
                    pending.cancel()
            self._outbox.close()
            exchange.release()
            if self._pick:
                self._pick.finish(exchange.outcome)
            if exchange.refused:
                self._processor.metrics.refusals.labels(exchange.refused.reason).inc()

    def _give_up(self) -> None:
        """A read cannot be cancelled and made again, so a late body is routed beside the read that waits for it."""

        async def route(steps: list[Any]) -> None:
            with contextlib.suppress(*_ENDED_DURING_A_WRITE):
                await self._act(steps)

        if self._exchange.collecting:
            self._giving_up = asyncio.create_task(route(self._exchange.give_up("slow-body")))

    async def _act(self, steps: list[Any]) -> None:
        for step in steps:
            if isinstance(step, bytes):
                await self._outbox.echo(step)
            elif isinstance(step, ProcessingResponse):
                await self._outbox.send(step)
            elif isinstance(step, Request):
                replies = await self._answer(step)
                while replies:
                    await self._outbox.send(replies.pop(0))
            elif self._pick and isinstance(step, Responded):
                self._pick.responded(step.status, step.served_by)
            elif self._pick and isinstance(step, FirstChunk):
                self._pick.first_token()
            elif self._pick and isinstance(step, Usage):
                self._pick.reported(step.cached_tokens)

    async def _answer(self, request: Request) -> list[Any]:
        logs.about_request(request.headers.get("x-request-id", ""))
        # Envoy names its own span in the call's metadata. The request's headers may still name only the client's.
        traces = self._processor.traces
        span = traces and traces.start(dict(self._context.invocation_metadata()), request.headers)
        facts: dict[str, str | int] = {"refusal": "client-left"}
        self.picking = asyncio.current_task()
        try:
            self._pick = await self._processor.picker.pick(request)
            facts = self._pick.route.summary()
            return self._exchange.route(self._pick.route)
        except RefusedError as error:
            facts = {"refusal": error.reason}
            return self._exchange.refuse(error)
        finally:
            self.picking = None
            log.debug("pick", **facts)
            if span:
                span.set_attributes({f"kvpick.{name}": value for name, value in facts.items()})
                span.end()
