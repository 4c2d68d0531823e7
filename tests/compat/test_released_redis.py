"""A rolling upgrade puts the release and today's picker on one Redis, so each must read what the other writes."""

import asyncio
import base64
import json
import struct
import time

import pytest
from aiohttp import web

from tests.compat.facts import RELEASED, assert_kept, recorded, types, values
from tests.compat.sealing import NEWS, SECRET, seal, snapshot_key, unseal
from tests.support import until
from tests.support.command import serve
from tests.support.fleets import payload, stored
from tests.support.rig import CHAT, COMPLETIONS, chat, completion
from tests.support.scripted import ScriptedEngine

PEER = "a-peer"
STEERED = f"/steered{COMPLETIONS}"
FLAGS = ["--session-header=x-session", "--hold", "--objective=gold=7", f"--index-secret={SECRET}"]


def tokens(first):
    return list(range(first, first + 65))


PLAIN = tokens(1000)
STREAMED = tokens(5000)
ANCHORED = tokens(6000)
BYTE_HASHES = [bytes(range(first, first + 32)) for first in range(4)]
WORDS = "When is high tide at the café by the harbour? " * 8
PROMPTS = {
    "plain": (COMPLETIONS, completion(PLAIN)),
    "adapter": (COMPLETIONS, completion(PLAIN, model="sql")),
    "salted": (COMPLETIONS, completion(PLAIN, cache_salt="tenant-é")),
    "batch": (COMPLETIONS, completion([PLAIN, PLAIN[:33]])),
    "approximate text": (COMPLETIONS, completion(WORDS)),
    "approximate chat": (CHAT, chat(WORDS, "At noon.", WORDS)),
}
UNSENT = {"in doubt": tokens(2000), "on the CPU": tokens(3000), "in storage": tokens(4000), "anchored": ANCHORED}


class Steered(ScriptedEngine):
    """It has a fixed start time, and answers on one path only as far as the test lets it."""

    def __init__(self):
        super().__init__(tells_start=False)
        self.page = 'process_start_time_seconds 1000\nvllm:cache_config_info{block_size="16",num_gpu_blocks="999"} 1\n'
        self.routes = [web.post(STEERED, self._stream), web.post(CHAT, self._answer)]
        self.routes.append(web.post(f"/{{status:[0-9]+}}{COMPLETIONS}", self._answer))
        self.begin = asyncio.Event()
        self.end = asyncio.Event()

    async def announce(self, picker, *events):
        await self.send(payload(*events, stamp=1000.5 + self.sequence))
        await until(lambda: shows(picker, self, sequence=self.sequence))

    async def _answer(self, request):
        return web.json_response({}, status=int(request.match_info.get("status", 200)))

    async def _stream(self, request):
        await request.read()
        await self.begin.wait()
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "Noon"}]}\n\n')
        await self.end.wait()
        await response.write(b"data: [DONE]\n\n")
        return response


class Channel:
    """The test's own end of the channel, as another replica would have it."""

    def __init__(self, redis):
        self._client = redis.client
        self.subscription = redis.client.pubsub(ignore_subscribe_messages=True)
        self.heard = []
        self.sealed = {}
        self._said = set()

    async def say(self, news):
        self._said.add(news["sender"])
        await self._client.publish(NEWS, seal(news, NEWS))

    async def next(self, field, keep_as=None):
        """The picker's next message that has something in this field."""
        async with asyncio.timeout(30):
            while True:
                message = await self.subscription.get_message(timeout=None)
                news = message and unseal(message["data"], message["channel"].decode())
                if not news or news["sender"] in self._said:
                    continue
                assert message["channel"].decode() == NEWS
                assert isinstance(news["sent_at"], float)
                self.heard.append(news)
                if news.get(field):
                    if keep_as:
                        self.sealed[keep_as] = message["data"]
                    return news


@pytest.fixture
async def channel(rig, redis):
    channel = Channel(redis)
    rig.push_async_callback(channel.subscription.aclose)
    await channel.subscription.psubscribe("*")
    await until(redis.client.pubsub_numpat)
    return channel


async def start(rig, redis, *engines):
    picker = await serve(rig, *(f"--endpoint={each.spec()}" for each in engines), *FLAGS, env=redis.env)
    await picker.ready()
    for engine in engines:
        await engine.subscribed()
    return picker


async def shows(picker, engine, **fields):
    return fields.items() <= (await picker.endpoints())[engine.address].items()


def in_background(rig, call):
    task = asyncio.create_task(call)
    rig.push_async_callback(asyncio.wait, [task])
    rig.callback(task.cancel)
    return task


def booking_facts(name, news, engine):
    (booking,) = news["began"]
    assert booking["endpoint"] == engine.address
    yield from values(name, {field: booking[field] for field in ("uid", "session")})
    for number, part in enumerate(booking["parts"]):
        yield from values(f"{name}.parts[{number}]", part)


def snapshot_facts(head, body):
    yield from (*types("head", head), *types("body", body), *values("head", head))
    yield from values("body", {name: body[name] for name in ("position", "block_size", "group", "adapters", "anchors")})
    yield f"body.sessions = {sorted(body['sessions'])}"
    # The order of the arrays means nothing, and the order of expiry depends on how events were grouped.
    entries = struct.iter_unpack("<16s4BI", body["entries"])
    for (name,), (state, *copies, _) in zip(struct.iter_unpack("8s", body["names"]), entries, strict=True):
        yield f"block {name.hex()} has the state {state.hex()} and the copies {copies}"
    ages = struct.iter_unpack("<d", body["history_ages"])
    for (key,), (age,) in zip(struct.iter_unpack("8s", body["history_keys"]), ages, strict=True):
        assert 0 <= age < 600
        yield f"history has {key.hex()}"


async def test_today_s_picker_writes_what_the_release_wrote(rig, redis, channel):
    engine = await rig.enter_async_context(Steered())
    picker = await start(rig, redis, engine)
    await channel.next("hello", "hello")
    assert (await channel.next("wanted", "wanted"))["wanted"] == [engine.address]
    front = await rig.front(picker)
    facts = []

    engine.sequence = 40  # The picker joins late, so that its position says since when it has followed.
    await engine.announce(picker, stored(UNSENT["in doubt"], [1, 2, 3, 4]))
    await engine.send(bytes(9 * 2**20))  # A batch that is too large to read puts the earlier blocks in doubt.
    await engine.announce(
        picker,
        stored(PLAIN, [11, 12, -13, 2**64 - 14]),
        stored(PLAIN, [21, 22, 23, 24], lora_name="sql"),
        stored(PLAIN, BYTE_HASHES, extra_keys=[["tenant-é"], None, None, None]),
        stored(UNSENT["on the CPU"], [31, 32, 33, 34], medium="CPU"),
        stored(UNSENT["in storage"], [41, 42, 43, 44], medium="STORAGE"),
    )
    for name, (path, body) in PROMPTS.items():
        assert (await front.send(path, body, headers={"x-session": "alice"} if name == "plain" else {})).status == 200
        facts += booking_facts(name, await channel.next("began"), engine)
        await until(lambda: shows(picker, engine, in_flight=0))

    # One request is taken through every stage, and the messages that need a live one are provoked meanwhile.
    stream = in_background(rig, front.send(STEERED, completion(STREAMED), headers={"x-session": "bob"}))
    news = await channel.next("began", "began")
    facts += booking_facts("streamed", news, engine)
    number = news["began"][0]["id"]
    assert (await channel.next("live", "live"))["live"] == [number]
    await channel.say({"sender": PEER, "sent_at": time.time(), "live": [99]})
    assert (await channel.next("missing", "missing"))["missing"] == {PEER: [99]}
    gold = {"x-gateway-inference-objective": "gold"}
    held = in_background(rig, front.send(COMPLETIONS, completion([7] * 20_000), headers=gold))
    assert (await channel.next("holding", "holding"))["holding"] == 7
    held.cancel()
    await until(lambda: none_held(picker))

    anchored = in_background(rig, front.send(STEERED, completion(ANCHORED)))
    await channel.next("began")
    await engine.announce(picker, stored(ANCHORED[32:], [63, 64], parent=62))
    anchored.cancel()
    facts.append(f"a cancelled request ends as {(await channel.next('ended'))['ended'][0][1:]}")
    engine.begin.set()
    assert (await channel.next("started", "started"))["started"] == [number]
    engine.end.set()
    await stream
    assert (await channel.next("ended", "ended"))["ended"] == [[number, "done"]]
    blind = await rig.front(picker, response="NONE")
    await blind.send(STEERED, completion([1], stream=True))
    facts.append(f"an unwatched stream ends as {(await channel.next('ended'))['ended'][0][1:]}")
    for status in (400, 503):
        await front.send(f"/{status}{COMPLETIONS}", completion([1]))
        facts.append(f"status {status} ends as {(await channel.next('ended'))['ended'][0][1:]}")

    await channel.say({"sender": PEER, "sent_at": time.time(), "wanted": [engine.address]})
    assert (await channel.next("stored", "stored"))["stored"] == [engine.address]
    picker.process.terminate()
    assert await picker.process.wait() == 0
    key = snapshot_key(engine.address)
    fields = {name.decode(): value for name, value in (await redis.client.hgetall(key)).items()}
    assert 23 * 3600 < await redis.client.ttl(key) <= 24 * 3600
    facts += snapshot_facts(unseal(fields["head"], key), unseal(fields["body"], key))
    facts += [fact for news in channel.heard for fact in types("news", news)]
    facts += [f"the channel is {NEWS}", f"the key is {snapshot_key('ADDRESS')}"]
    assert_kept("redis-written", facts)
    sealed = {name: base64.b64encode(value).decode() for name, value in (channel.sealed | fields).items()}
    recorded("redis-sealed.json", json.dumps({"address": engine.address, "sealed": sealed}, indent=1) + "\n")


async def none_held(picker):
    return not (await picker.state())["held"]


def released(name):
    """A value that the release wrote. It names an engine's port of that time, so the tests seal it anew."""
    recording = json.loads((RELEASED / "redis-sealed.json").read_text())
    place = snapshot_key(recording["address"]) if name in ("head", "body") else NEWS
    return unseal(base64.b64decode(recording["sealed"][name]), place)


async def home_of(picker, session):
    reply = await picker.explain(COMPLETIONS, completion([1]), headers={"x-session": session})
    return [each["address"] for each in reply["endpoints"] if not each["ruled_out"]]


async def test_today_s_picker_starts_warm_from_a_snapshot_of_the_release(rig, redis):
    engine, other = [await rig.enter_async_context(Steered()) for _ in range(2)]
    key = snapshot_key(engine.address)
    body = released("body") | {"taken_at": time.time()}  # Otherwise its history would have expired.
    await redis.client.hset(key, mapping={"head": seal(released("head"), key), "body": seal(body, key)})
    engine.sequence = released("head")["sequence"]
    picker = await start(rig, redis, engine, other)
    await until(lambda: shows(picker, engine, sequence=engine.sequence))

    async def holdings(when):
        found = []
        for name, (path, body) in (PROMPTS | {k: (COMPLETIONS, completion(v)) for k, v in UNSENT.items()}).items():
            cached = (await picker.holds(path, body))[engine.address]
            # What a slower tier or history is worth may be tuned, so only its presence is pinned.
            more = (await picker.holds(path, body, "expected_tokens"))[engine.address] > cached
            found.append(f"{when}, {name} has {cached} tokens cached and {'more' if more else 'no more'} expected")
        return found

    facts = await holdings("at the start")
    assert await home_of(picker, "alice") == [engine.address]
    assert len(await home_of(picker, "a stranger")) == 2
    # These find their blocks only if the engine's hashes are still keyed in the same way.
    await engine.announce(picker, {"type": "BlockRemoved", "block_hashes": [-13, 24, BYTE_HASHES[1], 62]})
    assert_kept("redis-loaded", facts + await holdings("after removals"))
    assert await picker.metric("kvpick_sharing_errors_total") == 0


async def test_today_s_picker_understands_the_messages_of_the_release(rig, redis, channel):
    engine, other = [await rig.enter_async_context(Steered()) for _ in range(2)]
    picker = await start(rig, redis, engine, other)
    ours = (await channel.next("hello"))["sender"]
    for each in (engine, other):
        await until(lambda each=each: shows(picker, each, events_connected=True))
    began = released("began")
    began["began"][0]["endpoint"] = engine.address

    async def after(news, **fields):
        # The message is repeated, so that only its content can end the wait, and never the sender's silence.
        async def took_effect():
            await channel.say(news)
            return await shows(picker, engine, **fields)

        await until(took_effect)

    await channel.say(released("live"))
    assert (await channel.next("missing"))["missing"] == {began["sender"]: released("live")["live"]}
    await after(began, in_flight=1, queued_tokens=65)
    assert (await picker.state())["replicas"] == 2
    expected = await picker.holds(COMPLETIONS, completion(STREAMED), "expected_tokens")
    assert expected == {engine.address: 64, other.address: 0}
    assert await home_of(picker, "bob") == [engine.address]
    await after(released("started") | {"live": None}, in_flight=1, queued_tokens=0)
    await after(released("ended") | {"live": None}, in_flight=0)

    await channel.say(released("wanted") | {"wanted": [other.address]})
    assert (await channel.next("stored"))["stored"] == [other.address]
    await channel.say(released("stored"))

    front = await rig.front(picker)
    in_background(rig, front.send(STEERED, completion(PLAIN), headers={"x-session": "bob"}))
    (booking,) = (await channel.next("began"))["began"]
    for asking in (released("hello"), released("missing") | {"missing": {ours: [booking["id"]]}}):
        await channel.say(asking)
        assert [each["id"] for each in (await channel.next("began"))["began"]] == [booking["id"]]

    # A request that would fill most of the cache waits only because the other replica holds a higher priority.
    await channel.say(released("holding") | {"live": [99]})
    await channel.next("missing")
    in_background(rig, front.send(COMPLETIONS, completion([7] * 10_000), headers={"x-session": "bob"}))
    await until(lambda: picker.metric("kvpick_held_requests"))
    assert await picker.metric("kvpick_sharing_errors_total") == 0
