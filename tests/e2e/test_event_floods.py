"""Engines that publish more than a replica can apply, and pools that need more files than it may open."""

import asyncio
import resource
import shlex
from pathlib import Path

import pytest

from tests.support import until
from tests.support.command import ANY_PORT_FLAGS, KVPICK, run, serve, worker_pids
from tests.support.fleets import ids, payload, removed, stored
from tests.support.rig import COMPLETIONS, completion
from tests.support.scripted import ScriptedEngine


def memory(replica, field):
    pages = [Path(f"/proc/{pid}/status").read_text() for pid in (replica.process.pid, *worker_pids(replica))]
    return sum(int(page.partition(f"{field}:")[2].split()[0]) for page in pages) * 1024


async def cached(replica, prompt):
    return sum(row["cached_tokens"] for row in (await replica.explain(COMPLETIONS, completion(prompt)))["endpoints"])


@pytest.mark.parametrize("blocks", [1000, 60_000])
async def test_twelve_engines_that_each_flood_60_mb_stay_within_one_budget(rig, blocks):
    engines = [await rig.enter_async_context(ScriptedEngine()) for _ in range(13)]
    *flooding, quiet = engines
    replica = await serve(rig, *(f"--endpoint={engine.spec()}" for engine in engines), quiet=True)
    for engine in engines:
        await engine.subscribed()
        await engine.publish()
    await replica.settled(*engines)
    before = memory(replica, "VmRSS")

    hashes = list(range(2**40, 2**40 + blocks))
    batch = payload(stored(list(range(10**5, 10**5 + 16 * blocks)), hashes), removed(hashes))
    for _ in range(60_000_000 // len(batch) + 1):
        for engine in flooding:
            await engine.send(batch)
        await quiet.publish(stored(prompt := ids(17)))
        await asyncio.sleep(0)

    async def caught_up():
        for engine in flooding:
            await engine.publish()
        rows = await replica.endpoints()
        return all(rows[engine.address]["sequence"] >= last[engine] for engine in engines)

    last = {engine: engine.sequence for engine in engines}
    await until(caught_up, 120)
    growth = memory(replica, "VmHWM") - before
    print(f"grew by {growth / 2**20:.0f} MiB")
    assert growth < 400 * 2**20
    assert await cached(replica, prompt) == 16
    assert (await replica.endpoints())[quiet.address]["blocks"] == quiet.sequence


@pytest.mark.parametrize("workers", [0])
@pytest.mark.parametrize(("replay_buffer", "result", "tokens"), [(0, "lost", [0, 0]), (100, "replayed", [16, 16])])
async def test_a_dropped_message_is_a_gap_even_if_none_follows_it(rig, monkeypatch, replay_buffer, result, tokens):
    engine = await rig.enter_async_context(ScriptedEngine(replay_buffer=replay_buffer))
    replica = await rig.picker([], endpoint=(engine.spec(),))
    await engine.subscribed()
    await engine.publish(stored(first := ids(17)))
    await replica.settled(engine)
    await until(lambda: not replica.served.events.readers._budget.live)
    monkeypatch.setattr("extproc.engines.budget.Account.admit_live", lambda *_: False)
    await engine.publish(stored(second := ids(17)))
    await until(lambda: replica.metric(f'kvpick_event_gaps_total{{result="{result}"}}'))
    assert [await cached(replica, first), await cached(replica, second)] == tokens


@pytest.mark.parametrize("workers", [0])
async def test_replays_larger_than_their_budget_take_turns_and_lose_nothing(rig, monkeypatch):
    monkeypatch.setattr("extproc.engines.budget.REPLAY_BYTES", 5000)
    monkeypatch.setattr("extproc.engines.budget._ALL_REPLAYS_BYTES", 5000)
    engines = [await rig.enter_async_context(ScriptedEngine(replay_buffer=100)) for _ in range(4)]
    for engine in engines * 30:
        await engine.publish(stored(ids(16)))
    replica = await rig.picker([], endpoint=tuple(engine.spec() for engine in engines))
    await replica.settled(*engines)
    assert [row["blocks"] for row in (await replica.endpoints()).values()] == [30] * 4
    await until(lambda: not replica.served.events.readers._budget.replayed)


@pytest.mark.parametrize("workers", [0])
async def test_events_that_the_kernel_holds_back_all_come_even_across_a_restart(rig, monkeypatch):
    monkeypatch.setattr("extproc.engines.sockets.event_seconds", lambda _: 0.2)
    engine = await rig.enter_async_context(ScriptedEngine())
    replica = await rig.picker([], endpoint=(engine.spec(),))
    (connection,) = replica.served.events.readers._connections.values()
    mark = connection.subscriber._subscription._mark

    async def held():
        await engine.publish(stored(ids(16)))
        return mark.holding

    for _ in range(2):
        await engine.subscribed()
        await until(held)
        await engine.publish(stored(ids(16)))
        await replica.settled(engine)
        assert (await replica.endpoints())[engine.address]["blocks"] == engine.sequence + 1
        engine.restart()


def limited(option, files):
    return ["sh", "-c", f'ulimit {option} {files} && exec {shlex.join(KVPICK)} "$@"', "sh"]


def specs(engine, count):
    """Endpoints of which only the first answers. The others have its ports on loopback addresses that it ignores."""
    return [engine.spec().replace("127.0.0.1", f"127.0.0.{number + 1}") for number in range(count)]


async def test_200_endpoints_start_under_a_soft_limit_of_1024_files(rig, monkeypatch):
    engine = await rig.enter_async_context(ScriptedEngine())
    monkeypatch.setattr("tests.support.command.KVPICK", limited("-Sn", 1024))
    replica = await serve(rig, *(f"--endpoint={spec}" for spec in specs(engine, 200)[::-1]), quiet=True)
    await engine.subscribed()
    assert len(await replica.endpoints()) == 200
    for pid in (replica.process.pid, *worker_pids(replica)):
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        assert soft == hard > 1024


@pytest.mark.parametrize("workers", [0])
async def test_a_hard_limit_that_is_too_low_stops_start_up_and_names_the_need(rig):
    engine = await rig.enter_async_context(ScriptedEngine())
    flags = [*ANY_PORT_FLAGS, "--bind-address=127.0.0.1", *(f"--endpoint={spec}" for spec in specs(engine, 200))]
    status, _, errors = await run(*limited("-n", 1024), "serve", *flags)
    assert status == 1
    assert "needs 1728 open files, and the limit is 1024" in errors
    assert "Traceback" not in errors


async def test_a_pool_that_outgrows_the_hard_limit_fails_a_check_until_it_shrinks(rig, monkeypatch, tmp_path):
    engine = await rig.enter_async_context(ScriptedEngine())
    real, *others = specs(engine, 200)
    file = tmp_path / "endpoints"

    def write(lines):
        (tmp_path / "next").write_text("\n".join(lines))
        (tmp_path / "next").replace(file)

    async def fails():
        return (await replica.failing()).get("open-files")

    async def passes():
        return not await fails()

    write(others[:10])
    monkeypatch.setattr("tests.support.command.KVPICK", limited("-n", 512))
    replica = await serve(rig, f"--endpoints-file={file}", quiet=True)
    write([*others, real])
    assert "and the limit is 512" in await until(fails)
    assert len(await replica.endpoints()) == 200
    write([*others[:10], real])
    await engine.subscribed()
    await until(passes)
    assert not [line for line in replica.log if "exception" in line]
