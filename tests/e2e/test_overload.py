"""More requests or bytes than a replica can take: precision is lost, memory stays bounded, and no request fails."""

import asyncio
import os
import signal
import time

import pytest

from extproc.gateway import server
from tests.support import ROOT, until
from tests.support.command import serve, worker_pids
from tests.support.flood import (
    Flood,
    Sink,
    default_circuit_breakers,
    embeddings,
    image_chat,
    peak_growth,
    scheduling_policies,
)
from tests.support.rig import CHAT, DUPLEX, chat, text

MIB = 2**20
SHED = 'kvpick_fallbacks_total{reason="overload"}'
# This takes about 10 ms, which is too little to be moved off the event loop, and far more than the rest of a pick.
SLOW_TEMPLATE = "{% for a in range(250) %}{% for b in range(250) %}{% endfor %}{% endfor %}{{ messages[0].content }}"


async def start(rig, *flags, request=DUPLEX):
    sink = await rig.enter_async_context(Sink())
    picker = await serve(rig, f"--endpoint={sink.address},events=1", f"--tokenizer={rig.model}", *flags)
    await picker.ready()
    front = await rig.front(picker, request=request, edit=default_circuit_breakers)
    return picker, rig.enter_context(Flood(front))


def statuses(results):
    return {status for status, _ in results}


async def counted(picker, series, count):
    """A worker's counts reach the router a moment after its reply reaches the gateway."""

    async def reached():
        return await picker.metric(series) == count

    await until(reached)


async def test_requests_that_queue_are_routed_on_load_and_the_wait_is_shown(rig, tmp_path):
    (tmp_path / "template").write_text(SLOW_TEMPLATE)
    picker, flood = await start(rig, f"--chat-template={tmp_path / 'template'}")
    body = image_chat(10)
    assert statuses(await flood.burst(CHAT, body, 900)) == {200}
    await counted(picker, "kvpick_pick_wait_seconds_count", 900)
    assert await picker.metric(SHED) > 100
    assert await picker.metric('kvpick_pick_wait_seconds_bucket{le="0.1"}') < 600
    assert "overload" in await picker.failing()
    assert os.SCHED_BATCH in scheduling_policies(picker.process.pid)

    await flood.send(CHAT, body)  # This one may still be judged by the router's wait during the burst.
    exact = await picker.metric('kvpick_requests_total{token_source="local"}')
    await flood.send(CHAT, body)
    await counted(picker, 'kvpick_requests_total{token_source="local"}', exact + 1)


async def test_a_burst_during_a_pause_is_tokenized_exactly(rig):
    picker, flood = await start(rig)
    await flood.burst(CHAT, image_chat(10), 20)
    os.kill(picker.process.pid, signal.SIGSTOP)
    sending = asyncio.create_task(flood.burst(CHAT, image_chat(20_000), 40))
    await asyncio.sleep(0.7)  # This is the length of the pause, and no wait for a result.
    os.kill(picker.process.pid, signal.SIGCONT)
    assert statuses(await sending) == {200}
    await counted(picker, 'kvpick_requests_total{token_source="local"}', 60)
    assert "overload" not in await picker.failing()


async def test_a_slow_upload_is_not_counted_as_waiting(rig):
    _, picker, front = await rig.pool(1)
    body = image_chat(200_000)

    async def upload():
        yield body[:100_000]
        await asyncio.sleep(2.2)  # The upload outlasts the deadline for tokenizing.
        yield body[100_000:]

    await front.send(CHAT, upload())
    await counted(picker, 'kvpick_pick_wait_seconds_bucket{le="1.0"}', 1)
    assert await picker.metric('kvpick_requests_total{token_source="local"}') == 1


async def test_time_in_flow_control_is_not_counted_as_waiting(rig, tmp_path):
    (engine,) = await rig.engines(1)
    listed = tmp_path / "endpoints"
    listed.write_text("# There is none yet.")
    picker = await rig.picker([], hold_for_endpoints=True, endpoints_file=listed)
    sending = asyncio.create_task((await rig.front(picker)).send(CHAT, chat(text(20))))
    await until(lambda: picker.metric("kvpick_held_requests"))
    await asyncio.sleep(1.1)  # This is the time that it is held.
    listed.write_text(f"{engine.address},events=1")
    assert (await sending).status == 200
    await counted(picker, 'kvpick_pick_wait_seconds_bucket{le="1.0"}', 1)


async def test_large_batches_cost_the_event_loop_little(rig):
    picker, flood = await start(rig)

    async def seconds_to_choose(count):
        before = await picker.metric('kvpick_pick_stage_seconds_sum{stage="choice"}')
        assert (await flood.send("/v1/embeddings", embeddings(count)))[0] == 200
        return await picker.metric('kvpick_pick_stage_seconds_sum{stage="choice"}') - before

    small, large = [min([await seconds_to_choose(count) for _ in range(8)]) for count in (64, 1000)]
    assert large < 4 * small
    assert statuses(await flood.burst("/v1/embeddings", embeddings(1000), 200)) == {200}


@pytest.mark.parametrize(
    ("count", "size", "mode"), [(60, 5 * MIB, DUPLEX), (15, 20_000_000, DUPLEX), (45, 7_000_000, "BUFFERED")]
)
async def test_a_burst_of_large_bodies_is_never_all_in_memory(rig, count, size, mode):
    picker, flood = await start(rig, "--max-buffered-bytes=16MiB", request=mode)
    await flood.burst(CHAT, image_chat(1000), 8)
    with peak_growth(picker.process.pid) as growth:
        assert statuses(await flood.burst(CHAT, image_chat(size), count)) == {200}
    assert growth() < 0.9 * count * size


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])
async def test_stalled_uploads_block_no_other_request(rig, mode):
    picker, flood = await start(rig, "--max-buffered-bytes=16MiB", "--message-timeout=10s", request=mode)
    stalled = [asyncio.create_task(flood.send(CHAT, b"{" * 1000, declared=8 * MIB)) for _ in range(4)]
    rig.callback(asyncio.gather(*stalled, return_exceptions=True).cancel)
    async with asyncio.timeout(20):
        for size in (1000, 200_000, 8 * MIB):
            assert (await flood.send(CHAT, image_chat(size)))[0] == 200
    assert not any(each.done() for each in stalled)
    assert await picker.metric(SHED) == 0


async def test_a_gateway_that_vanishes_has_its_load_released_and_a_quiet_one_does_not(rig, workers, tmp_path):
    # The server's pings are made ten times as frequent, in the router and in any workers.
    (tmp_path / "sitecustomize.py").write_text(
        "from extproc.gateway import server\n"
        "server._PING_OPTIONS[:] = [(name, value // 10) for name, value in server._PING_OPTIONS]\n"
    )
    options = dict(server._PING_OPTIONS)
    assert options["grpc.keepalive_time_ms"] + options["grpc.keepalive_timeout_ms"] < 50_000
    sink = await rig.enter_async_context(Sink())
    sink.answering.clear()
    flags = [f"--endpoint={sink.address},events=1", f"--tokenizer={rig.model}"]
    picker = await serve(rig, *flags, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    await picker.ready()
    assert len(worker_pids(picker)) == workers
    front = await rig.front(picker)
    sending = asyncio.create_task(rig.enter_context(Flood(front)).burst(CHAT, image_chat(10), 20))
    rig.callback(sending.cancel)
    await until(lambda: sink.requests == 20)

    # The streams stay silent for several pings. With workers, the gateway is also told to leave their connections.
    quiet_until = time.monotonic() + 4
    await until(lambda: time.monotonic() > quiet_until)
    assert await picker.metric("kvpick_requests_in_flight") == 20

    os.kill(front.pid, signal.SIGSTOP)
    rig.callback(os.kill, front.pid, signal.SIGCONT)
    await counted(picker, "kvpick_requests_in_flight", 0)
