"""The Responses API through the OpenAI SDK, on engines that each store their own responses."""

import json

import openai
import pytest

from extproc.gateway.proxy import can_retry
from extproc.scheduling.policies import Rewrite
from tests.support import until
from tests.support.redis import start_redis
from tests.support.rig import DUPLEX, MODEL, text

RESPONSES = "/v1/responses"


async def sdk(rig, front):
    client = openai.AsyncOpenAI(base_url=f"{front.url}/v1", api_key="unused", max_retries=0)
    return (await rig.enter_async_context(client)).responses


@pytest.mark.parametrize(("request_mode", "response_mode"), [(DUPLEX, DUPLEX), (DUPLEX, "NONE"), ("BUFFERED", "NONE")])
async def test_a_response_is_followed_retrieved_and_cancelled_through_another_replica(rig, request_mode, response_mode):
    engines = await rig.engines(3, responses_store=True)
    fronts = [await rig.front(await rig.picker(engines), request=request_mode, response=response_mode) for _ in "ab"]
    one, other = [await sdk(rig, front) for front in fronts]
    for number in range(9):
        if number % 2:
            events = [event async for event in await one.create(model=MODEL, input=text(40), stream=True)]
            first = events[-1].response
        else:
            first = await one.create(model=MODEL, input=text(40))
        second = await other.create(model=MODEL, input="And then?", previous_response_id=first.id)
        assert second.usage.input_tokens > first.usage.input_tokens
        assert (await other.retrieve(first.id)).output_text == first.output_text
        assert (await one.cancel(second.id)).id == second.id
    assert all(engine.requests for engine in engines)
    with pytest.raises(openai.NotFoundError):
        await one.retrieve("resp_unknown")


async def test_a_body_that_is_not_stored_arrives_unchanged(rig):
    (engine,), _, front = await rig.pool(1, responses_store=True)
    body = json.dumps({"model": MODEL, "input": "Hi", "store": False}).encode()
    assert (await front.send(RESPONSES, body)).status == 200
    assert engine.requests[-1].body == body


async def test_an_id_that_the_client_chose_is_kept_and_shared_through_redis(rig, tmp_path):
    redis = await start_redis(rig, tmp_path)
    engines = await rig.engines(3, responses_store=True)
    pickers = [await rig.picker(engines, **redis.settings) for _ in "ab"]
    one, other = [await rig.front(picker) for picker in pickers]
    await until(lambda: pickers[0].served.replicator.channel.listeners)
    for name in ("mine 1", "mine 2", "mine 3"):
        created = await one.send(RESPONSES, {"model": MODEL, "input": text(40), "request_id": name})
        assert created.json["id"] == name
        await until(lambda name=name: pickers[1].served.parts.reservations.storing(name))
        assert [(await other.send(f"{RESPONSES}/{name}")).engine for _ in engines] == [created.engine] * 3


async def test_a_response_is_found_after_the_gateway_retried_its_request_elsewhere(rig):
    assert await can_retry()
    engines, picker, front = await rig.pool(3, responses_store=True)
    prompt = text(2000)
    first = await front.send(RESPONSES, {"model": MODEL, "input": prompt})
    await picker.settled(*engines)
    await next(engine for engine in engines if engine.address == first.engine).stop()
    retried = await front.send(RESPONSES, {"model": MODEL, "input": prompt})
    assert retried.status == 200
    await until(lambda: picker.served.parts.reservations.storing(retried.json["id"]).address == retried.engine)
    assert [(await front.send(f"{RESPONSES}/{retried.json['id']}")).status for _ in engines] == [200] * 3


async def test_a_follow_up_keeps_its_side_of_a_weighted_rewrite(rig):
    engines = [(await rig.engines(1, responses_store=True, served_names=(name,)))[0] for name in "ab"]
    picker = await rig.picker(engines)
    picker.served.parts.policies.rewrites = [Rewrite(frozenset(["latest"]), ("a", "b"), (1, 1))]
    front = await rig.front(picker)
    body = {"model": "latest", "input": "Hi"}

    async def rewrites():
        return (await front.send(RESPONSES, body)).status == 200

    for _ in range(16):
        await until(rewrites)
    for _ in range(12):
        follow_up = body | {"previous_response_id": (await front.send(RESPONSES, body)).json["id"]}
        assert (await front.send(RESPONSES, follow_up)).status == 200
