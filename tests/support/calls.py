"""An ext-proc call with queues in place of its gRPC stream."""

import asyncio

import grpc

from extproc.gateway.exchange import Buffer, Rules
from extproc.gateway.processor import Processor
from extproc.gateway.wire import ProcessingRequest
from tests.support.fleets import Bench

BUFFER_BYTES = 2**20


class Call:
    """Runs the processor's handler, and stands in for the gRPC context that it is given."""

    def __init__(self, beside=None, **rules):
        """`beside` is another call, whose processor this one shares."""
        self.bench = beside.bench if beside else Bench(1)
        self.buffer = beside.buffer if beside else Buffer(BUFFER_BYTES)
        self.sizes = []
        self._inbox = asyncio.Queue()
        self.read = self._inbox.get
        parts = (self.bench.picker, Rules(BUFFER_BYTES, **rules), self.buffer, self.bench.metrics, None)
        self.processor = beside.processor if beside else Processor(*parts)
        self.task = asyncio.create_task(self.processor._process(None, self))

    @property
    def drained(self):
        return self._inbox.empty()

    def send(self, **fields):
        self._inbox.put_nowait(ProcessingRequest(**fields))

    def cancel(self):
        """Do as grpcio does: cancel the handler, and give EOF to the pending read."""
        self.task.cancel()
        self._inbox.put_nowait(grpc.aio.EOF)

    async def write(self, reply):
        if reply.HasField("response_body"):
            self.sizes.append(len(reply.response_body.response.body_mutation.streamed_response.body))
