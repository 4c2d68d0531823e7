"""Three replicas behind a real Envoy, under load, while replicas and Redis fail."""

import asyncio
import itertools
import random
import statistics
import time

import aiohttp
import pytest

from extproc.demo.chats import run_chats
from extproc.gateway.envoy_config import round_robin_config
from extproc.gateway.wire import SERVICE
from tests.support import free_port, until
from tests.support.command import serve
from tests.support.rig import CHAT, MODEL, chat, spec, text


def health_checked(config):
    """What a Service does in a cluster: only ready replicas get new requests."""
    check = {"timeout": "5s", "interval": "0.1s", "no_traffic_interval": "0.1s", "reuse_connection": False}
    check |= {"unhealthy_threshold": 1, "healthy_threshold": 1, "grpc_health_check": {"service_name": SERVICE}}
    config["static_resources"]["clusters"][0] |= {
        "health_checks": [check],
        "common_lb_config": {"healthy_panic_threshold": {}},
    }


async def hearing(replicas, count):
    async def all_hear():
        return all([(await replica.state())["replicas"] == count for replica in replicas])

    await until(all_hear)


async def in_flight(replicas, count):
    async def all_see():
        views = [await replica.endpoints() for replica in replicas]
        return all(sum(each["in_flight"] for each in view.values()) == count for view in views)

    await until(all_see)


async def processes(rig, redis, engines):
    flags = [*(f"--endpoint={spec(engine)}" for engine in engines), f"--tokenizer={rig.model}", "--drain-delay=1.5s"]

    async def start(port):
        replica = await serve(rig, *flags, grpc_port=port, env=redis.env)
        await replica.ready()
        return replica

    replicas = list(await asyncio.gather(*(start(free_port()) for _ in range(3))))
    await hearing(replicas, 3)
    return replicas, start


async def test_a_rolling_restart_loses_no_request_and_keeps_the_hit_rate(rig, redis):
    # With no replay, a new replica can know the caches only through Redis.
    engines = await rig.engines(6, replay_port=None, seconds_per_output_token=0.01)
    replicas, start = await processes(rig, redis, engines)
    front, port = await rig.front(*replicas, edit=health_checked), free_port()
    plain = await rig.envoy(round_robin_config("127.0.0.1", port, [("127.0.0.1", e.port) for e in engines]), port)
    seeds = itertools.count(1)

    def chats(client):
        return run_chats(client.url, MODEL, chats=18, turns=5, at_once=5, words=600, seed=next(seeds))

    async def roll():
        for number, old in enumerate(replicas):
            old.process.terminate()
            assert await old.process.wait() == 0
            replicas[number] = await start(old.grpc_port)

    # Even with no restart, one round's hit rate is up to five points from the mean.
    round_robin = [(await chats(plain)).hit_rate for _ in range(3)]
    calm = [(await chats(front)).hit_rate for _ in range(6)]
    rolling, runs = asyncio.create_task(roll()), []
    while not rolling.done():
        runs.append((await chats(front)).hit_rate)  # Raises if a request fails.
    await rolling
    assert statistics.fmean(calm) > statistics.fmean(round_robin) + 0.30
    assert statistics.fmean(runs) > statistics.fmean(calm) - 0.04


async def test_a_killed_replica_fails_only_its_own_streams_and_its_load_expires(rig, redis):
    engines = await rig.engines(2)
    (victim, *others), _ = await processes(rig, redis, engines)
    front = await rig.front(victim, *others, edit=health_checked)
    for engine in engines:
        engine.gate.clear()

    async def whole():
        try:
            return (await front.send(CHAT, chat(text(50), stream=True))).body.endswith(b"[DONE]\n\n")
        except aiohttp.ClientError:
            return False

    streams = asyncio.gather(*(whole() for _ in range(12)))
    await in_flight([victim, *others], 12)
    own = await victim.metric("kvpick_requests_total")
    victim.process.kill()
    killed_at = time.monotonic()
    await in_flight(others, 12 - own)
    assert time.monotonic() - killed_at < 10
    for engine in engines:
        engine.gate.set()
    assert (await streams).count(False) == own > 0
    assert all(await asyncio.gather(*(whole() for _ in range(12))))


async def restart(redis):
    await redis.kill()
    await redis.start()


FAULTS = {
    "killed": (lambda redis: redis.kill(), lambda redis: redis.start(), "cannot be reached"),
    "paused": (lambda redis: redis.pause(), lambda redis: redis.resume(), "does not answer"),
    "flushed": (lambda redis: redis.client.flushall(), None, "lost its data"),
    "restarted": (restart, None, "Redis"),
    "full": (lambda r: r.client.config_set("maxmemory", 1), lambda r: r.client.config_set("maxmemory", 0), "is full"),
}


@pytest.mark.parametrize(
    ("redis", "fault"),
    [*(("redis", fault) for fault in FAULTS), ("valkey", "paused"), ("valkey", "full")],
    indirect=["redis"],
)
async def test_no_request_fails_while_redis_does_and_the_replicas_converge(rig, redis, fault):
    engines = await rig.engines(2, seconds_per_output_token=0.005)
    (held,) = await rig.engines(1)
    replicas = [await rig.picker([*engines, held], **redis.settings) for _ in range(3)]
    front, (begin, end, words) = await rig.front(*replicas), FAULTS[fault]
    openings, statuses, running = [text(200) for _ in range(12)], set(), True

    async def stored_in_full():
        return len(await redis.client.keys()) == 3 and not any([await replica.failing() for replica in replicas])

    async def named():
        return any([words in " ".join((await replica.failing()).values()) for replica in replicas])

    async def user():
        while running:
            statuses.add((await front.send(CHAT, chat(random.choice(openings), "Go on.", text(20)))).status)

    await until(stored_in_full)
    load = asyncio.gather(user(), user())
    await begin(redis)
    await until(named)
    running = False
    await load
    assert statuses == {200}

    # Residency is exact in the middle of the outage.
    await rig.direct(held).send(CHAT, probe := chat(text(200)))
    for replica in replicas:
        await replica.settled(*engines, held)
        assert (await replica.holds(CHAT, probe))[held.address] == (await rig.direct(held).send(CHAT, probe)).cached

    held.gate.clear()
    stream = asyncio.create_task(front.send(CHAT, probe))
    await until(lambda: held.running)
    if fault in ("killed", "paused"):
        assert sorted([(await replica.endpoints())[held.address]["in_flight"] for replica in replicas]) == [0, 0, 1]
    if end:
        await end(redis)
    await in_flight(replicas, 1)
    await until(stored_in_full)
    held.gate.set()
    assert (await stream).status == 200
    await in_flight(replicas, 0)


async def test_history_made_during_an_outage_reaches_the_other_replica(rig, redis):
    engines = await rig.engines(1, events_port=None)
    replicas = [await rig.picker(engines, **redis.settings) for _ in range(2)]
    await redis.kill()
    bodies = [chat(text(200)) for _ in replicas]
    for replica, body in zip(replicas, bodies, strict=True):
        await (await rig.front(replica)).send(CHAT, body)

    async def known(pairs):
        return all([sum((await r.holds(CHAT, body, "expected_tokens")).values()) > 150 for r, body in pairs])

    await until(lambda: all(len(r.served.parts.index[e].history) for r in replicas for e in r.served.parts.pool))
    assert not await known([(replicas[0], bodies[1])])
    await redis.start()
    await until(lambda: known(itertools.product(replicas, bodies)))
