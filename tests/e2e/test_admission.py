"""Priorities, shedding and holding, through a real Envoy."""

import asyncio

import pytest

from tests.support import until
from tests.support.redis import start_redis
from tests.support.rig import CHAT, COMPLETIONS, DUPLEX, chat, completion, spec, text

OBJECTIVES = (("high", 10), ("low", -1))


class Full:
    """One engine whose cache has room for one request at a time, and a request that is taking it."""

    async def start(self, rig, mode=DUPLEX, replicas=1, **settings):
        (self.engine,) = await rig.engines(1, num_blocks=128)
        self.pickers = [await rig.picker([self.engine], objective=OBJECTIVES, **settings) for _ in range(replicas)]
        self.fronts = [await rig.front(picker, request=mode) for picker in self.pickers]
        self.sent = []
        self.engine.gate.clear()
        self.first = self.send(tokens=1900)
        await until(lambda: self.engine.running)
        return self

    def send(self, objective="", tenant="", tokens=1200, through=0):
        headers = {"x-llm-d-inference-objective": objective, "x-gateway-inference-fairness-id": tenant}
        body = completion([10 + len(self.sent)] * tokens, user=f"{objective}{tenant}")
        self.sent.append(asyncio.create_task(self.fronts[through].send(COMPLETIONS, body, headers=headers)))
        return self.sent[-1]

    async def held(self, count):
        async def check():
            return sum([(await picker.state())["held"] for picker in self.pickers]) == count

        await until(check)

    async def order(self):
        self.engine.gate.set()
        assert {reply.status for reply in await asyncio.gather(*self.sent)} == {200}
        return [record.body.decode().rpartition(": ")[2].strip('"}') for record in self.engine.requests][1:]


async def test_only_a_saturated_pool_sheds_and_only_negative_priorities(rig):
    pool = await Full().start(rig)
    assert await pool.pickers[0].metric("kvpick_pool_saturation") > 1
    shed = await pool.send("low")
    assert (shed.status, shed.headers["retry-after"]) == (429, "1")
    assert shed.headers["x-llm-d-request-dropped-reason"] == "rejected-saturated"
    pool.sent.pop()
    pool.send("unknown")
    assert await pool.order() == ["unknown"]
    await pool.pickers[0].settled(pool.engine)
    assert (await pool.send("low", tokens=20)).status == 200


async def test_held_requests_go_by_priority_then_fairly_between_tenants(rig):
    pool = await Full().start(rig, hold=True)
    for number, (objective, tenant) in enumerate([("", "flood")] * 4 + [("", "meek")] * 2 + [("high", "")], 1):
        pool.send(objective, tenant)
        await pool.held(number)
    assert await pool.pickers[0].metric("kvpick_held_requests") == 7
    assert pool.engine.running == 1
    order = await pool.order()
    assert order[0] == "high"
    assert (order[1:5].count("meek"), order[5:]) == (2, ["flood"] * 2)


async def test_an_unsaturated_pool_holds_nothing(rig):
    _, picker, front = await rig.pool(2, settings={"hold": True})
    assert {r.status for r in await asyncio.gather(*(front.send(CHAT, chat(text(100))) for _ in range(20)))} == {200}
    assert await picker.metric("kvpick_hold_seconds_count") == 0


@pytest.mark.parametrize("bound", [{"hold_max_requests": 2}, {"hold_max_bytes": 12_000}])
async def test_the_queue_is_bounded_and_a_higher_priority_takes_the_place_of_a_lower(rig, bound):
    pool = await Full().start(rig, hold=True, **bound)
    for number in (1, 2):
        newest = pool.send()
        await pool.held(number)
    assert (await pool.send()).headers["x-llm-d-request-dropped-reason"] == "rejected-saturated"
    pool.send("high")
    assert (await newest).headers["x-llm-d-request-dropped-reason"] == "evicted"
    await pool.held(2)


async def test_a_wait_is_bounded_in_time(rig):
    pool = await Full().start(rig, hold=True, hold_timeout=0.05)
    reply = await pool.send()
    assert (reply.status, reply.headers["x-llm-d-request-dropped-reason"]) == (429, "rejected-ttl-expired")


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED"])
async def test_a_client_that_leaves_frees_its_place(rig, mode):
    pool = await Full().start(rig, mode, hold=True)
    pool.send()
    await pool.held(1)
    pool.sent.pop().cancel()
    await pool.held(0)
    assert await pool.order() == []
    await pool.pickers[0].settled()


@pytest.mark.parametrize("cause", ["message timeout", "drain"])
async def test_a_request_that_cannot_wait_longer_goes_to_the_engine(rig, cause):
    brief = {"mode": "BUFFERED", "message_timeout": 0.2} if cause == "message timeout" else {}
    pool = await Full().start(rig, hold=True, **brief)
    pool.send("high")
    if cause == "drain":
        await pool.held(1)
        rig.callback(asyncio.create_task(pool.pickers[0].app.drain()).cancel)
    await until(lambda: pool.engine.running == 2)
    assert await pool.order() == ["high"]


async def test_replicas_respect_each_others_priorities_and_fill_a_free_slot_once(rig, tmp_path):
    redis = await start_redis(rig, tmp_path)
    pool = await Full().start(rig, replicas=2, hold=True, **redis.settings)
    await until(lambda: all(each.served.parts.tracker.totals()[0].sum() == 1 for each in pool.pickers))
    for number, objective in enumerate(["", "", "high", "", ""]):
        pool.send(objective, through=number % 2)
        await pool.held(number + 1)
    await until(lambda: pool.pickers[1].served.parts.peers.top_priority == 10)
    pool.first.cancel()
    pool.sent.remove(pool.first)
    await pool.held(4)
    await until(lambda: len(pool.engine.requests) == 2)
    assert (await pool.order())[0] == "high"


async def test_with_an_empty_pool_requests_wait_for_scale_from_zero(rig, tmp_path):
    (path := tmp_path / "endpoints").touch()
    picker = await rig.picker([], endpoints_file=path, hold_for_endpoints=True)
    request = asyncio.create_task((await rig.front(picker)).send(CHAT, chat(text(100))))
    await until(lambda: picker.metric("kvpick_held_requests"))
    (engine,) = await rig.engines(1)
    path.write_text(spec(engine))
    assert (await request).engine == engine.address
