"""The thin loop between one gRPC stream, its exchange and the picker."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
import structlog

from extproc.gateway.exchange import Buffer, Exchange, FirstChunk, Responded, Rules, Usage
from extproc.gateway.outbox import Outbox
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse
from extproc.pick import Pick
from extproc.picker import Picker
from extproc.telemetry import logs
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.traces import Traces
from extproc.values import RefusedError, Request

log = structlog.get_logger()


class Processor:
    def __init__(self, picker: Picker, rules: Rules, buffer: Buffer, metrics: Metrics, traces: Traces | None) -> None:
        self._picker, self._rules, self._buffer, self._metrics, self._traces = picker, rules, buffer, metrics, traces

    def handler(self) -> Any:
        process = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    async def _process(self, _: AsyncIterator[Any], context: Any) -> None:
        exchange, outbox = Exchange(self._rules, self._buffer), Outbox(context.write)
        pick: Pick | None = None
        reading: asyncio.Future[Any] | None = None
        deadline = time.monotonic() + self._rules.body_seconds
        try:
            while True:
                if exchange.collecting:
                    # A read cannot be cancelled and made again, so one that is late is kept for the next round.
                    reading = asyncio.ensure_future(context.read())
                    await asyncio.wait([reading], timeout=max(deadline - time.monotonic(), 0))
                if exchange.collecting and reading and not reading.done():
                    steps = exchange.give_up("slow-body")
                elif (message := await (reading or context.read())) is grpc.aio.EOF:
                    # We never close first: in duplex mode that silently drops chunks already on their way to us.
                    return await outbox.flush()
                else:
                    reading, steps = None, exchange.receive(message)
                for step in steps:
                    if isinstance(step, bytes):
                        await outbox.echo(step)
                    elif isinstance(step, ProcessingResponse):
                        await outbox.send(step)
                    elif isinstance(step, Request):
                        try:
                            pick = await self._pick(step, context)
                            replies = exchange.route(pick.route)
                        except RefusedError as error:
                            replies = exchange.refuse(error)
                        while replies:
                            await outbox.send(replies.pop(0))
                    elif pick and isinstance(step, Responded):
                        pick.responded(step.status, step.served_by)
                    elif pick and isinstance(step, FirstChunk):
                        pick.first_token()
                    elif pick and isinstance(step, Usage):
                        pick.reported(step.cached_tokens)
        finally:
            if reading:
                reading.cancel()
            outbox.close()
            exchange.release()
            if pick:
                pick.finish(exchange.outcome)
            if exchange.refused:
                self._metrics.refusals.labels(exchange.refused.reason).inc()

    async def _pick(self, request: Request, context: Any) -> Pick:
        logs.about_request(request.headers.get("x-request-id", ""))
        # Envoy names its own span in the call's metadata. The request's headers may still name only the client's.
        span = self._traces and self._traces.start(dict(context.invocation_metadata()), request.headers)
        facts: dict[str, str | int] = {"refusal": "client-left"}
        try:
            pick = await self._picker.pick(request)
            facts = pick.route.summary()
            return pick
        except RefusedError as error:
            facts = {"refusal": error.reason}
            raise
        finally:
            log.debug("pick", **facts)
            if span:
                span.set_attributes({f"kvpick.{name}": value for name, value in facts.items()})
                span.end()
