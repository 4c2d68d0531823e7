"""Following engines over real ZeroMQ sockets."""

import asyncio
import base64

import pytest
import zmq
import zmq.asyncio

from extproc.engines import sockets
from extproc.engines.budget import Account, EventBudget
from tests.support import recorded, until
from tests.support.fleets import ids, stored
from tests.support.rig import COMPLETIONS, completion, text
from tests.support.scripted import ScriptedEngine


async def warm(rig, engine):
    body = completion(text(100))
    await rig.direct(engine).send(COMPLETIONS, body)
    return body


async def held(picker, engine, bodies, field="cached_tokens"):
    return [(await picker.holds(COMPLETIONS, body, field))[engine.address] > 0 for body in bodies]


@pytest.mark.parametrize(
    "config", [{"event_format": "array"}, {"byte_hashes": True}, {"block_size": 32}, {"host": "::1"}], ids=str
)
async def test_predictions_match_the_engine(rig, config):
    (engine,), picker, front = await rig.pool(1, **config)
    body = await warm(rig, engine)
    await picker.settled(engine)
    predicted = (await picker.holds(COMPLETIONS, body))[engine.address]
    assert predicted == (await front.send(COMPLETIONS, body)).cached > 0


async def test_a_picker_that_starts_late_finds_the_ports_and_replays_what_it_missed(rig):
    (engine,) = await rig.engines(1)
    bodies = [await warm(rig, engine) for _ in range(3)]
    picker = await rig.picker([engine], endpoint=(engine.address,))
    await picker.settled(engine)
    assert await held(picker, engine, bodies) == [True] * 3


@pytest.mark.parametrize(
    ("config", "filled"), [({}, True), ({"replay_port": None}, False), ({"replay_buffer": 1}, False)], ids=str
)
async def test_a_gap_is_replayed_or_else_demotes_what_came_before(rig, config, filled):
    (engine,) = await rig.engines(1, **config)
    picker = await rig.picker([engine])
    bodies = []
    for drop in (False, True, False):
        await picker.settled(*[engine] * drop)
        engine.drop_events = drop
        bodies.append(await warm(rig, engine))
    await picker.settled(engine)
    assert await held(picker, engine, bodies) == [filled, filled, True]
    assert await held(picker, engine, bodies, "expected_tokens") == [True, filled, True]
    await picker.reaches(f'kvpick_event_gaps_total{{result="{"replayed" if filled else "lost"}"}}', 1)
    assert list(await picker.failing_after_next_check()) == ["event-gaps"] * (not filled)


@pytest.mark.parametrize("replay_port", [0, None])
async def test_a_restarted_engine_starts_empty_even_while_it_is_idle(rig, replay_port):
    (engine,) = await rig.engines(1, replay_port=replay_port)
    picker = await rig.picker([engine])
    old = await warm(rig, engine)
    await picker.settled(engine)
    await engine.restart()

    async def forgotten():
        # The sequence is reset a moment before the index is, so it is no sign to wait for.
        return await held(picker, engine, [old], "expected_tokens") == [False]

    await until(forgotten)
    await engine.wait_for_subscribers()
    new = await warm(rig, engine)
    await picker.settled(engine)
    assert await held(picker, engine, [old, new]) == [False, True]


async def test_a_reset_clears_the_endpoint_with_its_next_batch(rig):
    (engine,) = await rig.engines(1)
    picker = await rig.picker([engine])
    old = await warm(rig, engine)
    await rig.direct(engine).send("/reset_prefix_cache", b"")
    new = await warm(rig, engine)
    await picker.settled(engine)
    assert await held(picker, engine, [old, new], "expected_tokens") == [False, True]


async def test_garbage_on_the_event_port_is_counted_and_disturbs_nothing(rig):
    (engine,) = await rig.engines(1, events_port=None)
    context = zmq.asyncio.Context()
    rig.callback(context.destroy, 0)
    publisher = context.socket(zmq.XPUB)
    port = publisher.bind_to_random_port("tcp://127.0.0.1")
    picker = await rig.picker([], endpoint=(f"{engine.address},events={port}",))
    await publisher.recv()
    first = next(line for line in recorded("kv-events.jsonl") if line["type"] == "zmq")
    for frames in ([b"x"], list(map(base64.b64decode, first["frames"])), [b"", (1).to_bytes(8), b"\xc1"]):
        await publisher.send_multipart(frames)

    async def handled():
        return (await picker.endpoints())[engine.address]["sequence"] == 1

    await until(handled)
    assert (await picker.endpoints())[engine.address]["blocks"] == 7
    assert await picker.metric("kvpick_event_errors_total") == 2
    assert list(await picker.failing_after_next_check()) == ["event-format"]


@pytest.mark.parametrize("topic", [True, False])
async def test_recorded_replays_are_read_with_and_without_a_topic_frame(rig, topic):
    context, ours = zmq.asyncio.Context(), sockets.new_context()
    rig.callback(context.destroy, 0)
    rig.callback(ours.destroy, 0)
    router = context.socket(zmq.ROUTER)
    port = router.bind_to_random_port("tcp://127.0.0.1")
    for exchange in recorded("kv-replay.jsonl"):
        replies = [list(map(base64.b64decode, frames)) for frames in exchange["replies"]]
        asking = asyncio.create_task(sockets.replay(ours, f"127.0.0.1:{port}", exchange["start_seq"]))
        sender, *question = await router.recv_multipart()
        assert question == list(map(base64.b64decode, exchange["request_frames"]))
        for frames in replies:
            await router.send_multipart([sender, *(frames if topic else [b"", *frames[2:]])])
        assert await asking == ([(int.from_bytes(frames[2]), frames[3]) for frames in replies[:-1]], True)


@pytest.mark.parametrize("named", [False, True])
async def test_two_engines_on_one_host_never_share_an_event_port(rig, named):
    a, b = await rig.engines(2, event_sources=False)
    endpoints = tuple(each.address + f",events={a.events_port}" * named for each in (a, b))
    picker = await rig.picker([], endpoint=endpoints, kv_events_port=a.events_port)

    async def both_deaf():
        deaf = not any(each["events_connected"] for each in (await picker.endpoints()).values())
        return deaf and "events=PORT" in (await picker.failing()).get("event-ports", "")

    await until(both_deaf)
    assert await held(picker, b, [await warm(rig, a)]) == [False]


async def test_a_dead_publisher_is_found_by_tcp_keepalives_and_never_by_heartbeats(rig):
    context = sockets.new_context()
    rig.callback(context.destroy, 0)
    publisher = context.socket(zmq.PUB)
    port = publisher.bind_to_random_port("tcp://127.0.0.1")
    subscription = sockets.Subscription(context, f"127.0.0.1:{port}", lambda: None, Account(EventBudget([], [])))
    rig.callback(subscription.close)
    ours = subscription._socket
    assert (ours.tcp_keepalive, ours.heartbeat_ivl) == (1, 0)
    assert min(ours.tcp_keepalive_idle, ours.tcp_keepalive_intvl, ours.tcp_keepalive_cnt) > 0
    assert ours.tcp_keepalive_idle + ours.tcp_keepalive_intvl * ours.tcp_keepalive_cnt <= 60


async def test_a_second_restart_before_the_next_scrape_is_noticed_too(rig, monkeypatch):
    monkeypatch.setattr("extproc.engines.scraper.scrape_seconds", lambda *_: 600)
    engine, body = await rig.enter_async_context(ScriptedEngine()), completion(prompt := ids(33))
    picker = await rig.picker([], endpoint=(engine.spec(),))
    await engine.subscribed()
    for _ in range(2):
        await engine.publish(stored(ids(16)))
    await picker.settled(engine)
    engine.sequence = None  # Only the numbers show this restart.
    await engine.publish(stored(prompt))

    async def holds(tokens):
        return (await picker.holds(COMPLETIONS, body))[engine.address] == tokens

    await until(lambda: holds(32))
    engine.restart()
    await until(lambda: holds(0))
