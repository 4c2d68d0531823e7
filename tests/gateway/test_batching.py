"""Requests that arrive together are picked together, and nobody waits long for another."""

import asyncio

import pytest

from extproc.gateway import batching
from extproc.gateway.batching import PickBatcher
from tests.support import until
from tests.support.calls import Call


@pytest.fixture
def patient(monkeypatch):
    """Only the other streams can end a wait, however slow the machine is."""
    monkeypatch.setattr(batching, "_MAX_WAIT_SECONDS", 600)


async def passes(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


async def start(call):
    call.send(request_headers={"headers": {"headers": [{"key": ":path", "value": "/v1/completions"}]}})
    await until(lambda: call.drained)


def finish(call):
    call.send(request_body={"body": b"{}", "end_of_stream": True})


async def end(*calls):
    for call in calls:
        call.cancel()
    await asyncio.wait([call.task for call in calls])


async def test_a_request_that_comes_alone_is_picked_at_once(patient):
    call = Call()
    await start(call)
    finish(call)
    await passes()
    assert call.bench.load(0)[0] == 1
    await end(call)


async def test_every_request_of_a_batch_is_picked_before_the_first_reply_is_written(patient):
    first = Call()
    second = Call(beside=first)
    picked_at_each_write = []

    async def write(_):
        picked_at_each_write.append(first.bench.load(0)[0])

    first.write = second.write = write
    for call in (first, second):
        await start(call)
    finish(first)
    await passes()
    assert first.bench.load(0)[0] == 0
    finish(second)
    await until(lambda: len(picked_at_each_write) == 4)
    assert picked_at_each_write == [2] * 4
    await end(first, second)


async def test_a_stream_that_ends_before_its_body_does_is_no_longer_waited_for(patient):
    waiting = Call()
    leaving = Call(beside=waiting)
    for call in (waiting, leaving):
        await start(call)
    finish(waiting)
    await end(leaving)
    await until(lambda: waiting.bench.load(0)[0] == 1, 5)
    await end(waiting)


async def test_a_gateway_that_times_our_reply_waits_for_no_batch(patient):
    buffered = Call(request_mode=2, pick_timeout=600)
    other = Call(beside=buffered)
    for call in (buffered, other):
        await start(call)
    finish(buffered)
    await until(lambda: buffered.bench.load(0)[0] == 1, 5)
    await end(buffered, other)


@pytest.mark.parametrize("moment", range(8))
async def test_a_client_that_leaves_at_any_moment_of_a_batch_leaves_no_load_and_holds_up_nobody(patient, moment):
    leaving = Call()
    staying = Call(beside=leaving)
    for call in (leaving, staying):
        await start(call)
    finish(leaving)
    await passes()
    finish(staying)
    await passes(moment)
    await end(leaving)
    await passes()
    assert staying.bench.load(0)[0] == 1
    await end(staying)
    assert staying.bench.load(0) == [0, 0, 0]


async def test_a_slow_upload_holds_up_one_batch_briefly_and_later_ones_not_at_all():
    batcher = PickBatcher()
    batcher.add("slow")
    await asyncio.wait_for(batcher.wait(), 5)
    await until(lambda: not batcher._more_are_coming(), 5)
    later = asyncio.create_task(batcher.wait())
    await passes(2)
    assert later.done()
