"""A large event batch is read and applied in steps, with the result that a small one would have."""

import asyncio
import tracemalloc

import pytest

from extproc.engines.feed import Feed
from extproc.engines.order import EventOrder
from extproc.index.decoding import MAX_BATCH_BLOCKS, MAX_BATCH_RUNS, decode
from extproc.index.events import Cleared, Lost
from extproc.index.runs import STEP_BLOCKS
from extproc.index.unpacking import SMALL_BYTES
from tests.support.fleets import Bench, ids, payload, removed, stored

BLOCKS = 5 * STEP_BLOCKS + 7
TOKENS, HASHES = ids(16 * BLOCKS + 1), [number.to_bytes(32) for number in range(1, BLOCKS + 1)]
WHOLE = stored(TOKENS, HASHES)


@pytest.mark.parametrize(
    "events",
    [
        [WHOLE],
        [list(WHOLE.values())[:5]],
        [WHOLE | {"token_ids": [[token, 0] for token in TOKENS[:-1]]}],
        [stored(TOKENS[16 * n : 16 * n + 16], [HASHES[n]], HASHES[n - 1] if n else None) for n in range(BLOCKS)],
    ],
    ids=["map", "array", "pairs", "chained"],
)
async def test_every_form_of_a_long_prompt_is_stored_and_removed_whole(events):
    bench = Bench(1)
    bench.feed(0, *events)
    assert await bench.cached(TOKENS) == [16 * BLOCKS]
    bench.feed(0, removed(HASHES[:2:-1]))
    assert (await bench.cached(TOKENS), len(bench.fleet.index[bench.endpoints[0]])) == ([48], 3)


@pytest.mark.parametrize("image_at", [0, STEP_BLOCKS - 1, STEP_BLOCKS, 4 * STEP_BLOCKS + 1])
async def test_adapter_salt_and_media_hold_across_the_steps(image_at):
    bench, adapter = Bench(1), "an adapter with a long name"
    keys = [[adapter] for _ in HASHES]
    keys[image_at].append(["image", 0])
    keys[0].append("salt")
    bench.feed(0, WHOLE | {"lora_name": adapter, "extra_keys": keys})
    assert await bench.cached(TOKENS, model=adapter, cache_salt="salt") == [16 * image_at]
    assert await bench.cached(TOKENS, model=adapter) == [0]


def test_a_client_with_a_huge_salt_costs_the_endpoint_nothing():
    salt = "s" * 2 * SMALL_BYTES
    batch = decode(payload(stored(ids(16), extra_keys=[[salt]]), stored(ids(16), cache_salt=salt)))
    assert (batch.errors, [event.salt for event in batch.events]) == (0, [salt, salt])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else [[]] * SMALL_BYTES


@pytest.mark.parametrize(
    "events",
    [
        [[]] * (MAX_BATCH_BLOCKS + 1),
        [[[]] * 8_000_000],
        [stored(ids(16), extra_keys=[[]] * 8_000_000)],
        [nested(100)],
        [removed([1] * (MAX_BATCH_BLOCKS + 1))],
        [removed([1]), removed([1], medium="CPU")] * (MAX_BATCH_RUNS // 2 + 1),
    ],
)
def test_a_batch_past_a_limit_is_counted_and_lost_in_little_memory(events):
    raw = payload(*events)
    tracemalloc.start()
    try:
        batch = decode(raw)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (batch.errors, list(map(type, batch.events))) == (1, [Lost])
    assert peak < 32 * 2**20


async def test_the_loop_runs_meanwhile_and_the_batch_counts_only_at_its_end():
    bench = Bench(1)
    feed, blocks = Feed(bench.endpoints[0], bench.fleet, None, bench.metrics), bench.fleet.index[bench.endpoints[0]]
    decoding = asyncio.create_task(feed.decode(payload(*[[]] * MAX_BATCH_BLOCKS)))
    await asyncio.sleep(0)
    assert not decoding.done()
    assert (await decoding).errors == MAX_BATCH_BLOCKS

    feed.order.live(0, await feed.decode(payload(WHOLE)))
    releasing, seen = asyncio.create_task(feed.release()), set()
    while not releasing.done():
        await asyncio.sleep(0)
        seen.add((len(blocks), feed.order.sequence, feed.order.unsettled))
    assert seen == {(step * STEP_BLOCKS, None, True) for step in range(1, 6)} | {(BLOCKS, 0, False)}


def test_a_restart_in_the_middle_of_a_batch_drops_its_rest():
    order = EventOrder()
    order.live(0, decode(payload(WHOLE)))
    order.release(STEP_BLOCKS)
    order.restart()
    order.live(0, decode(payload(removed([1]))))
    (cleared, removal), batches = order.release(STEP_BLOCKS)
    assert (type(cleared), removal.hashes, batches) == (Cleared, [1], 1)
