"""The thin loop between one gRPC stream, its exchange and the picker."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from extproc.gateway.exchange import Exchange, FirstChunk, Responded, Rules, Usage
from extproc.gateway.outbox import Outbox
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse
from extproc.pick import Pick
from extproc.picker import Picker
from extproc.telemetry.metrics import Metrics
from extproc.values import RefusedError, Request


class Processor:
    def __init__(self, picker: Picker, rules: Rules, metrics: Metrics) -> None:
        self._picker, self._rules, self._metrics = picker, rules, metrics

    def handler(self) -> Any:
        process = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        return grpc.method_handlers_generic_handler(SERVICE, {"Process": process})

    async def _process(self, _: AsyncIterator[Any], context: Any) -> None:
        exchange, outbox = Exchange(self._rules), Outbox(context.write)
        pick: Pick | None = None
        try:
            # We never close first: in duplex mode that silently drops chunks already on their way to us.
            while (message := await context.read()) is not grpc.aio.EOF:
                for step in exchange.receive(message):
                    if isinstance(step, bytes):
                        await outbox.echo(step)
                    elif isinstance(step, ProcessingResponse):
                        await outbox.send(step)
                    elif isinstance(step, Request):
                        try:
                            pick = await self._picker.pick(step)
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
            await outbox.flush()
        finally:
            outbox.close()
            if pick:
                pick.finish(exchange.outcome)
            if exchange.refused:
                self._metrics.refusals.labels(exchange.refused.reason).inc()
