"""The loop around one gRPC stream, with queues in place of the stream."""

import asyncio
import tracemalloc

import grpc
import pytest

from tests.support import until
from tests.support.calls import BUFFER_BYTES, Call


@pytest.mark.parametrize("routed", [True, False])
async def test_a_cancelled_stream_frees_all_that_it_held_and_stays_cancelled(routed):
    others = asyncio.all_tasks()
    call = Call()
    call.send(request_headers={})
    call.send(request_body={"body": bytes(1000), "end_of_stream": routed})
    await until(lambda: call.bench.load(0)[0] if routed else call.buffer.free < BUFFER_BYTES)
    call.cancel()
    await until(lambda: asyncio.all_tasks() <= others, 5)
    assert call.task.cancelled()
    assert (call.bench.load(0), call.buffer.free) == ([0, 0, 0], BUFFER_BYTES)


async def test_a_client_that_leaves_while_its_slow_body_is_routed_has_its_write_waited_for():
    """grpcio leaks a write that is cancelled, or made after the handler has ended."""
    others = asyncio.all_tasks()
    call = Call(body_timeout=0)
    writing = asyncio.Future()

    async def write(_):
        await writing

    call.write = write
    call.send(request_headers={})
    call.send(request_body={"body": b"{"})
    await until(lambda: call.bench.load(0)[0])
    call.cancel()
    await until(lambda: call.drained)
    assert not call.task.done()
    writing.set_exception(grpc.aio.InternalError())
    await until(lambda: asyncio.all_tasks() <= others, 5)
    assert call.bench.load(0) == [0, 0, 0]


async def test_a_huge_response_goes_back_in_small_pieces_and_none_is_kept():
    call = Call()
    chunk = 5 * 2**20
    call.send(request_headers={"end_of_stream": True})
    tracemalloc.start()
    try:
        for _ in range(9):
            call.send(response_body={"body": bytes(chunk)})
        call.send(response_body={"body": b"."})
        await until(lambda: sum(call.sizes) == 9 * chunk + 1)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        call.cancel()
    assert max(call.sizes) < 64_000
    assert held < chunk
