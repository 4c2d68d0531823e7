import base64
import json
import time

import msgspec
import pytest

from extproc.gateway import tls
from extproc.index.events import BlockRemoved
from extproc.index.snapshot import Position
from extproc.replication.client import Envelope, RedisClient
from extproc.replication.snapshots import Stored, compare_snapshots
from extproc.settings import Settings
from tests.support import ROOT, free_port, until
from tests.support.command import serve
from tests.support.fleets import ids, stored
from tests.support.redis import PASSWORD, start_redis
from tests.support.rig import CHAT, COMPLETIONS, chat, completion, spec, text
from tests.support.scripted import ScriptedEngine

both_servers = pytest.mark.parametrize("redis", ["redis", "valkey"], indirect=True)


async def stop(replica):
    await replica.app.drain()
    await replica.app.__aexit__()


async def follow(rig, redis, engine, **settings):
    replica = await rig.picker([], endpoint=(engine.spec(),), **redis.settings | settings)
    await engine.subscribed()
    return replica


async def cached(replica, prompt, field="cached_tokens"):
    (tokens,) = (await replica.holds(COMPLETIONS, {"prompt": prompt}, field)).values()
    return tokens


@both_servers
async def test_a_lone_restart_knows_a_system_prompt_from_before_the_replay_buffer(rig, redis):
    (engine,) = await rig.engines(1, replay_buffer=3)
    first, system = await rig.picker([engine], **redis.settings), text(400)
    for _ in range(8):
        await rig.direct(engine).send(CHAT, chat(system + text(30), max_tokens=1))
    await first.settled(engine)
    await stop(first)
    await rig.direct(engine).send(CHAT, last := chat(system + text(100), max_tokens=1))
    second = await rig.picker([engine], wait=False, **redis.settings)
    predicted = (await second.holds(CHAT, last))[engine.address]  # At the very moment that it is ready.
    assert predicted == (await rig.direct(engine).send(CHAT, last)).cached > 480


@pytest.mark.parametrize("engine", [{}, {"replay_buffer": 99, "tells_start": False}, {"tells_start": False}], ids=str)
async def test_a_snapshot_of_an_earlier_run_is_never_trusted(rig, redis, engine):
    engine, old = await rig.enter_async_context(ScriptedEngine(**engine)), ids(65)
    first = await follow(rig, redis, engine)
    await engine.publish(stored(old))
    await first.settled(engine)
    await stop(first)
    engine.restart()
    await engine.publish(stored(ids(16)))  # So that the next batch follows the snapshot's with no gap.
    second = await follow(rig, redis, engine)
    await engine.publish(stored(new := ids(33)))
    await second.settled(engine)
    assert (await cached(second, old, "expected_tokens"), await cached(second, new)) == (0, 32)


async def test_a_peer_that_is_asked_in_the_middle_of_a_batch_answers_after_it(rig, redis, monkeypatch):
    engine = await rig.enter_async_context(ScriptedEngine())
    asker, peer = await follow(rig, redis, engine), await follow(rig, redis, engine)
    await engine.publish(stored(ids(16)))
    await peer.settled(engine)
    snapshots, unsettled = peer.served.replicator.snapshots, [True] * 2
    store_now = snapshots.store_now

    async def busy_at_first(endpoints):
        with monkeypatch.context() as patch:
            if unsettled and unsettled.pop():
                patch.setattr(snapshots, "_position", lambda _: None)
            return await store_now(endpoints)

    monkeypatch.setattr(snapshots, "store_now", busy_at_first)
    monkeypatch.setattr("extproc.replication.snapshots._ANSWER_SECONDS", 20)
    await until(lambda: asker.served.replicator.snapshots._channel.listeners)
    (endpoint,) = asker.served.parts.pool
    assert (await asker.served.replicator.snapshots.load_fresh(endpoint)).position.sequence == 0
    assert not unsettled


async def test_a_stalled_replica_cannot_overwrite_a_newer_snapshot(rig, redis):
    engine = await rig.enter_async_context(ScriptedEngine(2))
    stalled = await follow(rig, redis, engine)
    current = await rig.picker([], endpoint=(engine.spec(1),), **redis.settings)
    await engine.subscribed(1)
    await engine.publish(stored(ids(16)))
    await stalled.settled(engine)
    (endpoint,), snapshots = stalled.served.parts.pool, stalled.served.replicator.snapshots
    (head,) = await snapshots._store.heads([endpoint])
    stale = stalled.served.parts.index[endpoint].snapshot(stalled.served.events.position(endpoint), time.time())

    await engine.publish(stored(ids(16)), to=[1])
    await current.settled(engine)
    await stop(current)
    assert await snapshots._store.replace(endpoint, head, stale) is None  # It stalled in the middle of a write.
    await snapshots.store_now([endpoint])  # Or before one.
    assert (await snapshots.load(endpoint)).position.sequence == 1
    await stalled.settled(engine)  # And it takes over what it had missed.


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        (Position(1.0, 900, 9.0, 0), Stored.USELESS),
        (Position(None, 900, 9.0, 0), Stored.USELESS),
        (Position(30.0, 0, 31.0, 0), Stored.LATER_EPOCH),
        (Position(None, 0, 31.0, 0), Stored.LATER_EPOCH),
        (Position(10.0, 40, 15.0, 0), Stored.MORE_COMPLETE),
        (Position(10.0, 50, 20.0, 9), Stored.LESS_COMPLETE),
        (Position(10.0, 49, 19.0, 5), Stored.BEHIND),
        (Position(10.0, 50, 20.0, 5), Stored.LEVEL),
        (Position(10.0, 51, 21.0, 9), Stored.AHEAD),
    ],
)
def test_comparing_snapshots(theirs, verdict):
    assert compare_snapshots(Position(10.0, 50, 20.0, 5), theirs) is verdict


async def test_history_gives_affinity_without_events_is_shared_and_survives_a_restart(rig, redis):
    engines = await rig.engines(3, events_port=None)
    one, two = [await rig.picker(engines, **redis.settings) for _ in range(2)]
    await until(lambda: two.served.replicator.channel.listeners)
    opening = text(300)
    home = (await (await rig.front(one)).send(CHAT, chat(opening))).engine
    follow_up = chat(opening, "Yes.", "Why?")

    async def remembered():
        return (await two.endpoints())[home]["history_blocks"]

    await until(remembered)
    assert (await two.explain(CHAT, follow_up))["picked"] == home
    await stop(one)
    await stop(two)
    held = await (await rig.picker(engines, **redis.settings)).holds(CHAT, follow_up, "expected_tokens")
    assert [address for address, tokens in held.items() if tokens > 250] == [home]


async def test_redis_holds_one_bounded_key_an_endpoint_and_nothing_of_a_prompt(rig, redis):
    (engine,) = await rig.engines(1, num_blocks=64)
    replica = await rig.picker([engine], **redis.settings)
    front, sizes = await rig.front(replica), []
    listener = redis.client.pubsub()
    await listener.psubscribe("*")
    await until(lambda: replica.served.replicator.channel.listeners)
    for _ in range(2):
        for _ in range(20):
            await front.send(COMPLETIONS, completion([77] * 200, cache_salt=f"tenant-{text(3)}"))
        await replica.settled(engine)
        await replica.served.replicator.snapshots.store_now(list(replica.served.parts.pool))
        (key,) = await redis.client.keys()
        sizes.append(await redis.client.hstrlen(key, "body"))
    assert 48 * 32 < min(sizes) <= max(sizes) < 64 * 32 + 500
    assert 0 < await redis.client.ttl(key) <= 24 * 3600
    seen = [(value, key) for value in (await redis.client.hgetall(key)).values()]
    while message := await listener.get_message(timeout=0):
        seen += [(message["data"], message["channel"])] * (message["type"] == "pmessage")
    await listener.aclose()
    envelope = Envelope(redis.settings["index_secret"].encode())
    opened = b"".join(bytes(envelope.decrypt(value, place.decode(), msgspec.Raw)) for value, place in seen)
    assert opened.count(engine.address.encode()) > 30  # Each routed request names its endpoint.
    for telling in (b"tenant-", b"MMMMMM", b"M\0\0\0M\0\0\0"):
        assert telling not in opened
    names, _ = replica.served.parts.index[next(iter(replica.served.parts.pool))].blocks.items()
    assert names[0].tobytes() in opened
    assert not any(names[0].tobytes() in value for value, _ in seen)
    assert not {"cmdstat_scan", "cmdstat_flushdb"} & (await redis.client.info("commandstats")).keys()


async def test_another_secret_or_pool_shares_nothing(rig, redis):
    engine, prompt = await rig.enter_async_context(ScriptedEngine()), ids(65)
    first = await follow(rig, redis, engine)
    await engine.publish(stored(prompt))
    await first.settled(engine)
    await stop(first)
    assert await cached(await follow(rig, redis, engine, index_secret="another secret, as long"), prompt) == 0
    ours, theirs = (RedisClient(Settings(**redis.settings), pool) for pool in ("team/a", "team/b"))
    assert ours.prefix != theirs.prefix
    sealed = ours.envelope.encrypt(Position(1, 2, 3, 0), ours.prefix)
    assert theirs.envelope.decrypt(sealed, theirs.prefix, Position) is None


@pytest.mark.parametrize("damage", ["body", "head", "type"])
async def test_a_damaged_snapshot_is_passed_over_and_replaced(rig, redis, damage):
    engine, prompt = await rig.enter_async_context(ScriptedEngine(replay_buffer=9)), ids(65)
    await stop(await follow(rig, redis, engine))
    (key,) = await redis.client.keys()
    await (redis.client.set(key, "x") if damage == "type" else redis.client.hset(key, damage, b"\0" * 99))
    await engine.publish(stored(prompt))
    replica = await follow(rig, redis, engine)
    await replica.settled(engine)
    assert await cached(replica, prompt) == 64

    async def mended():
        snapshot = await replica.served.replicator.snapshots.load(next(iter(replica.served.parts.pool)))
        return snapshot and snapshot.position.sequence == 0

    await until(mended)


async def test_format_1_still_loads(rig, redis):
    """tests/data/redis-v1.json was written by the first release, and is never regenerated."""
    fixture = json.loads((ROOT / "tests/data/redis-v1.json").read_text())
    for key, fields in fixture["keys"].items():
        await redis.client.hset(key, mapping={name: base64.b64decode(value) for name, value in fields.items()})
    replica = await rig.picker([], endpoint=("127.0.0.1:1,events=1",), **redis.settings)
    (endpoint,) = replica.served.parts.pool
    caches = replica.served.parts.caches
    snapshot = await replica.served.replicator.snapshots.load(endpoint)
    assert snapshot.position == Position(1000.0, 41, 1001.5, 0)
    caches.restore(endpoint, snapshot, snapshot.taken_at)
    for case in fixture["cases"]:
        (row,) = (await replica.explain(COMPLETIONS, case["body"]))["endpoints"]
        assert [row["cached_tokens"], row["expected_tokens"]] == case["tokens"]
    caches.apply(endpoint, [BlockRemoved([fixture["last_hash"]])])
    assert await cached(replica, fixture["cases"][0]["body"]["prompt"]) == fixture["cases"][0]["tokens"][0] - 16


async def test_a_replica_waits_for_a_paused_redis_only_briefly(rig, redis):
    engines = await rig.engines(1)
    await redis.pause()
    replica = await rig.picker(engines, **redis.settings)
    assert "does not answer" in (await replica.failing())["redis"]


@pytest.mark.parametrize("server", ["redis", "valkey"])
async def test_tls_and_passwords_work_and_no_log_shows_one(rig, tmp_path, server):
    key, certificate, port = tmp_path / "key", tmp_path / "crt", free_port()
    for path, pem in zip((key, certificate), tls.self_signed(), strict=True):
        path.write_bytes(pem)
    flags = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    redis = await start_redis(rig, tmp_path, server, flags)
    (engine,) = await rig.engines(1)
    url = f"rediss://:pa55%3Aw%40rd%2Fx@localhost:{port}/1"
    good = await rig.picker([engine], **redis.settings | {"redis_url": f"{url}?ssl_ca_certs={certificate}"})
    assert good.served.replicator.channel.up
    doubting = await rig.picker([engine], **redis.settings | {"redis_url": url})
    assert "ssl_ca_certs" in (await doubting.failing())["redis"]
    wrong = await serve(
        rig, f"--endpoint={spec(engine)}", f"--redis-url=redis://:pa55wrong@127.0.0.1:{redis.port}", env=redis.env
    )
    await wrong.ready()
    assert "refuses our password" in (await wrong.failing())["redis"]
    assert PASSWORD[:4] not in "".join(wrong.log) + json.dumps(await wrong.state())


async def test_replicas_do_not_vouch_for_a_snapshot_that_neither_could_verify(rig, redis):
    engine, old = await rig.enter_async_context(ScriptedEngine(tells_start=False)), ids(65)
    first = await follow(rig, redis, engine)
    await engine.publish(stored(old))
    await first.settled(engine)
    await stop(first)
    engine.restart()
    replicas = [await follow(rig, redis, engine) for _ in range(2)]
    assert [await cached(replica, old, "expected_tokens") for replica in replicas] == [0, 0]


async def test_a_replica_that_starts_during_an_outage_takes_the_snapshot_in_afterwards(rig, redis):
    engine, hot = await rig.enter_async_context(ScriptedEngine()), ids(65)
    first = await follow(rig, redis, engine)
    await engine.publish(stored(hot))
    await first.settled(engine)
    await stop(first)
    await redis.pause()
    second = await follow(rig, redis, engine)
    await engine.publish(stored(ids(16)))
    await second.settled(engine)
    await redis.resume()
    assert await until(lambda: cached(second, hot, "expected_tokens")) == 64


async def test_a_round_writes_only_so_much_and_every_endpoint_gets_its_turn(rig, redis, monkeypatch):
    monkeypatch.setattr("extproc.replication.snapshots._ROUND_BYTES", 1)
    monkeypatch.setattr("extproc.replication.snapshots._REFRESH_SECONDS", 0)
    monkeypatch.setattr("extproc.replication.snapshots._ROUND_SECONDS", 600)
    engines = [await rig.enter_async_context(ScriptedEngine()) for _ in range(3)]
    replica = await rig.picker([], endpoint=tuple(engine.spec() for engine in engines), **redis.settings)
    snapshots, pool = replica.served.replicator.snapshots, replica.served.parts.pool
    for engine in engines:
        await engine.subscribed()
    for rounds in (1, 2, 3):
        for engine in engines:
            await engine.publish(stored(ids(16)))
        await replica.settled(*engines)
        await snapshots._round()
        loaded = [await snapshots.load(endpoint) for endpoint in pool]
        assert sum(bool(snapshot and snapshot.names) for snapshot in loaded) == rounds
