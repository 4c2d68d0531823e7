"""A write that fails on a real gRPC stream must not leak, as measured by the C allocator."""

import asyncio
import ctypes
import gc
import queue
from types import SimpleNamespace

import grpc

from extproc.gateway.exchange import Buffer, Rules
from extproc.gateway.processor import Processor
from extproc.gateway.wire import ProcessingRequest
from tests.support.fleets import Bench

WRITES = 600


class Mallinfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_int), ("after", ctypes.c_int * 2))


def native_bytes():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Mallinfo
    return mallinfo().in_use


def open_and_cancel_streams(channel):
    for _ in range(WRITES):
        requests = queue.Queue()
        call = channel.stream_stream("/Test/Leave")(iter(requests.get, None))
        assert next(call) == b"first"
        call.cancel()
        requests.put(None)


async def test_a_write_to_a_client_that_left_fails_and_has_its_buffers_freed():
    ended = asyncio.Queue()
    bench = Bench(1)
    processor = Processor(bench.picker, Rules(1), Buffer(1), bench.metrics, None)

    async def handle(_, context):
        async def read():
            """Each request comes once the client has left, so the reply to it fails."""
            await context.read()
            return ProcessingRequest(request_headers={"end_of_stream": True})

        late_context = SimpleNamespace(read=read, write=lambda reply: context.write(reply.SerializeToString()))
        try:
            await context.write(b"first")
            await processor._process(None, late_context)
        finally:
            ended.put_nowait(None)

    async def bytes_after_round(channel):
        await asyncio.to_thread(open_and_cancel_streams, channel)
        for _ in range(WRITES):
            await asyncio.wait_for(ended.get(), 30)
        return native_bytes()

    methods = {"Leave": grpc.stream_stream_rpc_method_handler(handle)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            warm, first, second = [await bytes_after_round(channel) for _ in range(3)]
    finally:
        await server.stop(0)
    # The smaller growth is used because a leak shows in every round, while an allocator's pool grows in only some.
    # Each stream leaks 130 to 260 bytes without `free_on_failure`, and under 10 with it.
    assert min(first - warm, second - first) < 50 * WRITES
