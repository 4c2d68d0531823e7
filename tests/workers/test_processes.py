"""What only a replica with workers has: several processes that live, die and share one port."""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
from pathlib import Path

import pytest

from extproc.settings import Settings, SettingsError
from extproc.workers.supervisor import worker_count
from tests.support import until
from tests.support.command import serve, worker_pids
from tests.support.redis import start_redis
from tests.support.rig import COMPLETIONS, completion, spec, text


@pytest.fixture
def workers():
    return 2


def state_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "gone"


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def clients_of(pid, port):
    """The client ports of the connections to `port` that this process holds."""
    inodes = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            inodes.add(str(descriptor.readlink()))
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/net/{name}").read_text().splitlines()[1:]]
    ours = [row for row in rows if f"socket:[{row[9]}]" in inodes and int(row[1][-4:], 16) == port]
    return {int(row[2][-4:], 16) for row in ours} - {0}


async def replaced(picker, restarts):
    async def check():
        done = await picker.metric("kvpick_worker_restarts_total") == restarts
        return done and (await picker.state())["workers"] == picker.app.settings.workers

    await until(check, 90)


@pytest.mark.parametrize(("cores", "count"), [(1, 0), (2, 1), (8, 7), (96, 16)])
def test_auto_leaves_one_core_for_the_router(monkeypatch, cores, count):
    monkeypatch.setattr("extproc.workers.supervisor.usable_cores", lambda: cores)
    assert worker_count(Settings(workers="auto")) == count


async def test_one_connection_at_a_time_comes_to_use_every_worker_and_no_request_fails(rig):
    _, picker, front = await rig.pool(1)
    used = set()

    async def all_used():
        assert (await front.send(COMPLETIONS, completion(text(20)))).status == 200
        used.update(pid for pid in picker.app.workers.pids() if clients_of(pid, picker.grpc_port))
        return len(used) == 2

    await until(all_used)


async def test_workers_show_one_certificate_and_one_process_in_the_metrics(rig):
    picker = await rig.picker(await rig.engines(1))
    address = ("127.0.0.1", picker.grpc_port)
    context = ssl.create_default_context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])

    def certificate():
        with context.wrap_socket(socket.create_connection(address)) as connection:
            return connection.getpeercert(binary_form=True)

    assert len({await asyncio.to_thread(certificate) for _ in range(20)}) == 1
    ticks = sum(map(cpu_ticks, [os.getpid(), *picker.app.workers.pids()]))
    assert await picker.metric("process_cpu_seconds_total") >= ticks / os.sysconf("SC_CLK_TCK") - 0.01
    assert await picker.metric("kvpick_workers") == 2


async def test_a_second_replica_cannot_take_a_share_of_the_port(rig):
    engines = await rig.engines(1)
    first = await rig.picker(engines)
    with pytest.raises(SettingsError, match=r"in use.*--grpc-port"):
        await rig.picker(engines, grpc_port=first.grpc_port)


async def test_dead_workers_have_their_requests_released_and_are_replaced_with_no_event_lost(rig):
    engines = await rig.engines(2, num_blocks=128)
    picker = await rig.picker(engines, hold=True)
    front = await rig.front(picker)
    for engine in engines:
        engine.gate.clear()
    sent = [asyncio.create_task(front.send(COMPLETIONS, completion([10 + n] * 1900))) for n in range(3)]

    async def two_run_and_one_waits():
        return (await picker.state())["held"] == 1 and all(engine.running for engine in engines)

    await until(two_run_and_one_waits)
    pids = picker.app.workers.pids()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)  # Otherwise one could outlive the other, and route the queued request.
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    await until(lambda: not picker.app.workers.serving)
    state = await picker.state()
    assert (state["ready"], state["held"], [each["in_flight"] for each in state["endpoints"]]) == (False, 0, [0, 0])
    assert "signal 9" in (await until(picker.failing))["workers"]
    assert {reply.status for reply in await asyncio.gather(*sent)} == {500}

    prompts = [[20 + n] * 161 for n in range(2)]
    for engine, prompt in zip(engines, prompts, strict=True):
        engine.gate.set()
        await rig.direct(engine).send(COMPLETIONS, completion(prompt))
    await replaced(picker, 2)
    await picker.ready()
    await picker.settled(*engines)
    for engine, prompt in zip(engines, prompts, strict=True):
        reply = await front.send(COMPLETIONS, completion(prompt))
        assert (reply.engine, reply.cached) == (engine.address, 160)
    assert await picker.metric("kvpick_engine_restarts_total") == 0
    assert await picker.failing_after_next_check() == {}


async def test_a_replacement_keeps_the_index_of_an_engine_that_cannot_replay(rig):
    (engine,), picker, front = await rig.pool(1, replay_port=None)
    body = completion(text(200))
    await front.send(COMPLETIONS, body)
    await picker.settled(engine)
    before = await picker.holds(COMPLETIONS, body)
    os.kill(picker.app.workers.pids()[0], signal.SIGKILL)
    await replaced(picker, 1)
    await picker.listening(engine)
    await front.send(COMPLETIONS, completion(text(200)))
    await picker.settled(engine)
    assert before[engine.address] > 100
    assert await picker.holds(COMPLETIONS, body) == before
    assert await picker.metric("kvpick_event_gaps_total") == 0


async def test_a_worker_that_hangs_is_replaced(rig, monkeypatch):
    picker = await rig.picker(await rig.engines(1), workers=1)
    (pid,) = picker.app.workers.pids()
    os.kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr("extproc.workers.supervisor._MAX_MISSED_HEARTBEATS", 2)
        await until(lambda: state_of(pid) == "gone")
    await replaced(picker, 1)


async def test_a_signal_to_a_worker_is_ignored_and_no_worker_outlives_the_router(rig):
    (engine,) = await rig.engines(1)
    picker = await serve(rig, f"--endpoint={spec(engine)}", f"--tokenizer={rig.model}")
    front = await rig.front(picker)
    pids = worker_pids(picker)
    assert len(pids) == 2
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGINT)
    assert (await front.send(COMPLETIONS, completion("Hi"))).status == 200
    assert worker_pids(picker) == pids
    os.kill(pids[0], signal.SIGSTOP)  # A stopped worker cannot notice that its link has closed.
    picker.process.kill()
    await until(lambda: {state_of(pid) for pid in pids} <= {"gone", "Z"})


async def test_a_replica_with_workers_starts_warm_from_the_snapshot_of_another(rig, tmp_path):
    redis = await start_redis(rig, tmp_path)
    engines = await rig.engines(2, replay_port=None)
    first = await rig.picker(engines, **redis.settings)
    front = await rig.front(first)
    bodies = [completion(text(200)) for _ in range(4)]
    for body in bodies:
        await front.send(COMPLETIONS, body)
    await first.settled(*engines)
    second = await rig.picker(engines, **redis.settings)
    await second.settled(*engines)
    for body in bodies:
        held = await second.holds(COMPLETIONS, body)
        assert held == await first.holds(COMPLETIONS, body)
        assert max(held.values()) > 100
    assert await second.metric("kvpick_snapshots_loaded_total") >= 2
