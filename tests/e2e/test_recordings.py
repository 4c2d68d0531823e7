"""Every recording of real vLLM, replayed through Envoy and a running replica."""

import json

import pytest

from tests.support import SMOL, until
from tests.support.recorded_engine import MODELS, NAMES, RecordedEngine
from tests.support.redis import start_redis

LEARNING_REQUESTS = 10


async def start(rig, name, **settings):
    engine = RecordedEngine(name)
    for rank in engine.ranks:
        await rig.enter_async_context(rank)
    return engine, await replica(rig, engine, name, **settings)


async def replica(rig, engine, name, **settings):
    template = MODELS / "configs/vision.jinja" if name == "vision" else None
    picker = await rig.picker([], endpoint=(engine.address,), tokenizer=SMOL, chat_template=template, **settings)
    for rank in engine.ranks:
        await rank.subscribed()
    await caught_up(picker, engine)
    return picker


async def caught_up(picker, engine):
    async def check():
        rows = (await picker.state())["endpoints"]
        wanted = [(rank, each.sequence, 0) for rank, each in enumerate(engine.ranks)]
        return [(row["rank"], row["sequence"], row["in_flight"]) for row in rows] == wanted

    await until(check)


async def predicted(picker, request):
    rows = (await picker.explain(request["path"], request["body"]))["endpoints"]
    return rows[request["rank"]]["cached_tokens"]


async def play(front, pickers, engine, requests):
    """Returns each picker's predictions."""
    predictions = []
    for request in requests:
        engine.current = request
        predictions.append([await predicted(picker, request) for picker in pickers])
        assert (await front.send(request["path"], request["body"])).status == 200
        for picker in pickers:
            await caught_up(picker, engine)
    return list(map(list, zip(*predictions, strict=True)))


@pytest.mark.parametrize("name", NAMES)
async def test_every_request_is_predicted_also_by_a_replica_that_starts_from_a_snapshot(rig, tmp_path, name):
    redis = await start_redis(rig, tmp_path)
    engine, first = await start(rig, name, **redis.settings)
    front = await rig.front(first)
    wanted = [request["cached_tokens"] for request in engine.requests]
    half = len(wanted) // 2
    (early,) = await play(front, [first], engine, engine.requests[:half])
    known = LEARNING_REQUESTS if "eagle" in name else 0
    assert early[known:] == wanted[known:half]

    second = await replica(rig, engine, name, **redis.settings)
    assert await second.metric("kvpick_snapshots_loaded_total") >= len(engine.ranks)
    assert await play(front, [first, second], engine, engine.requests[half:]) == [wanted[half:]] * 2
    for row in (await second.state())["endpoints"]:
        assert (row["exact"], row["layout"]["drops_block"]) == (name != "chunked", "eagle" in name)
    if name != "ranks":  # There the recording decides which rank serves, whichever we name.
        assert await first.failing_after_next_check() == {}


async def test_with_the_flag_eagle_is_predicted_from_the_first_request(rig):
    engine, picker = await start(rig, "eagle", speculative_block_drop="true")
    requests = engine.requests[:LEARNING_REQUESTS]
    assert await play(await rig.front(picker), [picker], engine, requests) == [[r["cached_tokens"] for r in requests]]


async def test_a_steady_error_of_one_block_fails_a_check(rig):
    engine, picker = await start(rig, "eagle", speculative_block_drop="false")
    await play(await rig.front(picker), [picker], engine, engine.requests[:30])
    assert "--speculative-block-drop=true" in (await picker.failing_after_next_check())["predictions"]


async def test_each_image_is_rendered_once_by_each_process(rig):
    engine, picker = await start(rig, "vision")
    front = await rig.front(picker)
    for request in engine.requests:
        engine.current = request
        await front.send(request["path"], request["body"])
    with_images = [request for request in engine.requests if request.get("features")]
    images = {
        (name, json.dumps(each["body"].get("cache_salt")))
        for each in with_images
        for name in each["features"]["mm_hashes"]["image"]
    }
    assert 1 <= engine.renders <= len(images) * max(rig.workers, 1)
    assert engine.renders < len(with_images)
