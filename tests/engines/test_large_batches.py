"""A large event batch is read and applied in steps, with the result that a small one would have."""

import asyncio
import tracemalloc

import pytest

from extproc.engines import sockets
from extproc.engines.ports import EventSource
from extproc.engines.sequencer import Sequencer
from extproc.index.decoding import MAX_BATCH_BLOCKS, MAX_BATCH_RUNS, SMALL_BYTES, decode
from extproc.index.events import STEP_BLOCKS, AllBlocksCleared, BlockStored, EventsLost
from tests.support import until
from tests.support.fleets import Bench, ids, payload, removed, stored
from tests.support.scripted import ScriptedEngine

BLOCKS = 2 * STEP_BLOCKS + 7
TOKENS, HASHES = ids(16 * BLOCKS + 1), [number.to_bytes(32) for number in range(1, BLOCKS + 1)]
WHOLE, PAIRS = stored(TOKENS, HASHES), [[token, 0] for token in TOKENS]


@pytest.mark.parametrize(
    "events",
    [
        [WHOLE],
        [list(WHOLE.values())[:5]],
        [stored(PAIRS, HASHES[:5000]), stored(PAIRS[16 * 5000 :], HASHES[5000:], HASHES[4999])],
        [stored(TOKENS[16 * n : 16 * n + 16], [HASHES[n]], HASHES[n - 1] if n else None) for n in range(BLOCKS)],
    ],
    ids=["map", "array", "pairs", "chained"],
)
async def test_every_form_of_a_long_prompt_is_stored_and_removed_whole(events):
    bench = Bench(1)
    bench.feed(0, *events)
    assert await bench.cached(TOKENS) == [16 * BLOCKS]
    bench.feed(0, removed(HASHES[:2:-1]))
    assert (await bench.cached(TOKENS), len(bench.index[bench.endpoints[0]])) == ([48], 3)


@pytest.mark.parametrize("image_at", [0, STEP_BLOCKS - 1, STEP_BLOCKS, 2 * STEP_BLOCKS + 1])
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


def test_a_huge_name_of_a_media_item_costs_the_endpoint_nothing():
    batch = decode(payload(stored(ids(16), extra_keys=[[["u" * 2 * SMALL_BYTES, 0]]])))
    assert (batch.errors, [event.opaque_from for event in batch.events]) == (0, [0])


def weighed(*events):
    raw = payload(*events)
    tracemalloc.start()
    try:
        batch = decode(raw)
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()
    return batch.errors, list(map(type, batch.events))


def test_what_is_not_needed_is_not_decoded():
    arrays = [[]] * (SMALL_BYTES - 100)
    unknown = {name: dict.fromkeys(map(str, range(32)), arrays) for name in "abcdefg"}
    assert weighed(stored(ids(16)) | unknown) == (0, [BlockStored])
    assert weighed(stored(ids(16)) | {"token_ids": [[arrays]] * 200}) == (1, [])


@pytest.mark.parametrize(
    "events",
    [
        lambda: [[]] * (MAX_BATCH_BLOCKS + 1),
        lambda: [[[]] * 8_000_000],
        lambda: [stored(ids(16), extra_keys=[[]] * 8_000_000)],
        lambda: [removed([1] * (MAX_BATCH_BLOCKS + 1))],
        lambda: [removed([1]), removed([1], medium="CPU")] * (MAX_BATCH_RUNS // 2 + 1),
    ],
)
def test_a_batch_past_a_limit_is_counted_and_lost_in_little_memory(events):
    assert weighed(*events()) == (1, [EventsLost])


async def test_the_loop_runs_meanwhile_and_the_batch_counts_only_at_its_end():
    bench = Bench(1)
    subscriber, blocks = bench.subscriber(0), bench.index[bench.endpoints[0]]
    decoding = asyncio.create_task(subscriber.decode(payload(*[[]] * MAX_BATCH_BLOCKS)))
    for _ in range(2):
        await asyncio.sleep(0)
    assert not decoding.done()
    assert (await decoding).errors == MAX_BATCH_BLOCKS

    subscriber.sequencer.add_live(0, await subscriber.decode(payload(WHOLE)))
    releasing, seen = asyncio.create_task(subscriber.apply()), set()
    while not releasing.done():
        await asyncio.sleep(0)
        seen.add((len(blocks), subscriber.sequencer.sequence, subscriber.sequencer.between_positions))
    assert seen == {(step * STEP_BLOCKS, None, True) for step in (1, 2)} | {(BLOCKS, 0, False)}


async def test_the_loop_runs_between_small_messages_too():
    bench, turns = Bench(1), []
    subscriber = bench.subscriber(0)
    asyncio.get_running_loop().call_soon(turns.append, 1)
    for _ in range(3):
        await subscriber.decode(payload(*[[]] * (SMALL_BYTES - 100)))
    assert turns


@pytest.mark.parametrize("stage", ["decoding", "applying"])
async def test_a_first_batch_from_an_address_that_changes_meanwhile_leaves_nothing(rig, monkeypatch, stage):
    bench, engine = Bench(1), await rig.enter_async_context(ScriptedEngine(listeners=2))
    old, new = (EventSource(f"127.0.0.1:{engine.spec(n).rpartition('=')[2]}", None) for n in range(2))
    rig.callback((context := sockets.new_context()).destroy, 0)
    subscriber = bench.subscriber(0, context)
    rig.callback(subscriber.close)
    rig.callback(asyncio.create_task(subscriber.run(lambda: asyncio.sleep(0))).cancel)
    owner, name = (subscriber, "decode") if stage == "decoding" else (bench.caches, "apply")
    work = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: subscriber.listen(new) or work(*given))
    subscriber.listen(old)
    await engine.subscribed()
    await engine.publish(WHOLE, to=[0])
    await engine.subscribed(1)
    await engine.publish(stored(theirs := ids(17)), to=[1])
    await until(lambda: subscriber.sequencer.sequence == 1)
    assert (await bench.cached(theirs), await bench.expected(TOKENS)) == ([16], [0])


def test_a_restart_in_the_middle_of_a_batch_drops_its_rest():
    order = Sequencer()
    order.add_live(0, decode(payload(WHOLE)))
    order.release(STEP_BLOCKS)
    order.restart()
    order.add_live(0, decode(payload(removed([1]))))
    (cleared, removal), batches = order.release(STEP_BLOCKS)
    assert (type(cleared), removal.hashes, batches) == (AllBlocksCleared, (1).to_bytes(8, "little"), 1)
