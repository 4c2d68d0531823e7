"""Cache layouts on constructed events: what no recording has, and events that are odd."""

import random

import msgspec
import pytest

from extproc import PrefixIndex
from extproc.index.decoding import decode
from extproc.index.events import EventsLost
from extproc.index.snapshot import Position, Snapshot
from extproc.replication.messages import PeerMessage
from extproc.types import CacheTraits, Outcome
from tests.diagnostics.test_selfcheck import Checked
from tests.support.fleets import Bench, hashes_of, ids, payload, removed, request, stored
from tests.support.recorded_engine import NAMES, recorded_requests


def group(tokens, number, kind, kept=slice(None), window=None, size=16):
    """The event of one cache group that keeps only some of a prompt's blocks."""
    event = stored(tokens, size=size, group_idx=number, kv_cache_spec_kind=kind, kv_cache_spec_sliding_window=window)
    return event | {"block_hashes": event["block_hashes"][kept]}


@pytest.mark.parametrize("name", [name for name in NAMES if name != "vision"])
def test_the_library_predicts_the_recordings(name):
    index = PrefixIndex(attention_chunk_size=256)
    for number, each in enumerate(recorded_requests(name)):
        score = index.score(each["prompt_token_ids"], salt=each["body"].get("cache_salt"))
        assert score.get(str(each["rank"]), 0) == each["cached_tokens"] or ("eagle" in name and number < 10)
        for rank, batch in each["batches"]:
            index.apply(str(rank), batch)


@pytest.mark.parametrize("name", ["plain", "window", "mamba", "window-dense"])
async def test_speculation_that_drops_nothing_is_not_taken_for_eagle(name):
    bench = Bench(1)
    bench.caches.set_traits(bench.endpoints[0], CacheTraits(speculates=True))
    for each in recorded_requests(name):
        assert await bench.cached(each["prompt_token_ids"], cache_salt=each["body"].get("cache_salt")) == [
            each["cached_tokens"]
        ]
        for _, batch in each["batches"]:
            bench.caches.apply(bench.endpoints[0], decode(batch).events)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("together", [True, False])
async def test_a_hit_is_what_every_group_of_a_mixed_model_can_serve(order, together):
    bench = Bench(1)
    tokens = ids(161)
    hashes = hashes_of(tokens)
    events = [
        group(tokens, 0, "mamba", slice(3, None, 3)),
        group(tokens, 1, "sliding_window", slice(2, None), window=33),
        group(tokens, 2, "sliding_window", slice(2, None), window=33),
        group(tokens, 3, "mla_attention"),
        group(tokens, 4, "full_attention"),
    ][::order]
    for batch in [events] if together else [[event] for event in events]:
        bench.feed(0, *batch)
    assert await bench.cached(tokens) == [160]
    for number, block, cached in [(2, 8, 112), (0, 6, 64), (4, 4, 64), (3, 3, 0)]:
        bench.feed(0, removed([hashes[block]], group_idx=number))
        assert await bench.cached(tokens) == [cached]


async def test_groups_with_different_block_sizes_hit_at_a_common_multiple():
    bench = Bench(1)
    tokens = ids(192 + 17)
    bench.feed(
        0, group(tokens, 0, "sliding_window", slice(-5, None), window=65), group(tokens, 1, "full_attention", size=64)
    )
    assert await bench.cached(tokens) == [192]
    bench.feed(0, removed([hashes_of(tokens)[8]], group_idx=0))
    assert await bench.cached(tokens) == [0]


async def test_a_chunked_group_needs_the_blocks_since_the_last_boundary():
    bench = Bench(1)
    bench.caches.set_traits(bench.endpoints[0], CacheTraits(chunk_tokens=64))
    tokens = ids(177)
    hashes = hashes_of(tokens)
    bench.feed(0, group(tokens, 0, "chunked_local_attention"), group(tokens, 1, "full_attention"))
    for gone, cached in [(hashes[:8], 176), (hashes[9:10], 144), (hashes[8:9], 128)]:
        bench.feed(0, removed(gone, group_idx=0))
        assert await bench.cached(tokens) == [cached]


async def test_a_window_only_engine_is_followed_through_a_chunked_prefill_of_several_prompts():
    bench = Bench(1)
    prompts = [ids(321), ids(320)]
    for prompt in prompts:
        await bench.pick(prompt, cache_salt="tenant")
    bench.feed(0, *(group(prompt[:160], 0, "sliding_window", slice(0), window=33) for prompt in prompts))
    for prompt in prompts:
        hashes = hashes_of(prompt)
        end = (len(prompt) - 1) // 16
        event = group(prompt[160:], 0, "sliding_window", window=33)
        bench.feed(0, event | {"parent_block_hash": hashes[9], "block_hashes": hashes[end - 2 : end]})
    assert [await bench.cached(prompt, cache_salt="tenant") for prompt in prompts] == [[320], [304]]
    assert [await bench.cached(prompt) for prompt in prompts] == [[0], [0]]
    assert bench.load(0)[2] == 0


async def test_prompts_in_flight_promise_a_hybrid_engines_hit_only_at_their_end_or_once_two_share_it():
    bench = Bench(1)
    other = ids(161)
    bench.feed(0, group(other, 0, "mamba", slice(-1, None)), group(other, 1, "full_attention"))
    document = ids(320)
    first = document + ids(65)
    await bench.pick(first)
    assert (await bench.expected(first + ids(50)), await bench.expected(document + ids(65))) == ([384], [0])
    await bench.pick(document + ids(65))
    assert await bench.expected(document + ids(65)) == [320]


async def test_an_unknown_kind_of_group_makes_the_endpoint_approximate_and_fails_a_check():
    bench = Checked()
    tokens = ids(161)
    bench.feed(0, group(tokens, 0, "future_attention", slice(1)), group(tokens, 1, "full_attention"))
    assert (await bench.cached(tokens), bench.failing()) == ([160], ["cache-layout"])
    (row,) = bench.state().json()["endpoints"]
    assert (row["exact"], [each["kind"] for each in row["layout"]["groups"]]) == (False, ["full", "unknown"])


@pytest.mark.parametrize(
    "odd",
    [
        lambda: stored(ids(1024), size=1024),
        lambda: stored(ids(8), size=4),
        lambda: stored(ids(512), group_idx=1),
        lambda: group(ids(512), 7, "mamba", slice(1)),
        lambda: group(ids(512), 0, "sliding_window", slice(1), window=17),
        lambda: stored(ids(32), lookahead_token_ids=[[1], [2]]),
    ],
)
@pytest.mark.parametrize("position", [0, 25])
@pytest.mark.parametrize("shape", ["one prompt", "fifty prompts", "one batch"])
async def test_one_odd_event_spoils_nothing(odd, position, shape):
    bench = Checked()
    bench.caches.set_size(bench.endpoints[0], 16, 10_000)
    prompts = [ids(513) for _ in range(50)]
    events = [stored(prompt) for prompt in prompts]
    if shape == "one prompt":
        prompts = [ids(801)]
        hashes = [None, *hashes_of(prompts[0])]
        events = [stored(prompts[0][16 * n :], [hashes[n + 1]], hashes[n]) for n in range(50)]
    events.insert(position, odd())
    for batch in [events] if shape == "one batch" else [[event] for event in events]:
        bench.feed(0, *batch)
    assert {(await bench.cached(prompt[:513]))[0] for prompt in prompts} == {512}
    assert bench.failing() == []


async def test_many_odd_groups_do_not_keep_the_real_one_out():
    bench = Bench(1)
    for number in range(1, 40):
        bench.feed(0, stored(ids(16), group_idx=number))
    bench.feed(0, stored(ids(160), group_idx=1))
    for _ in range(50):
        bench.feed(0, stored(prompt := ids(513)))
    assert await bench.cached(prompt) == [512]


async def test_evicting_one_twin_keeps_the_other_also_after_a_snapshot():
    bench = Bench(2)
    tokens = ids(33)
    bench.feed(0, stored(tokens, [1, 2]), stored(tokens[16:], [3], 1))
    snapshot = bench.index[bench.endpoints[0]].snapshot(Position(1, 1, 1, 0), 0)
    bench.caches.restore(bench.endpoints[1], msgspec.msgpack.decode(msgspec.msgpack.encode(snapshot), type=Snapshot), 0)
    for gone, cached in [(2, 32), (3, 16)]:
        for number in range(2):
            bench.feed(number, removed([gone]))
        assert await bench.cached(tokens) == [cached, cached]


@pytest.mark.parametrize("seed", range(3))
async def test_a_key_is_held_for_as_long_as_any_of_its_twins(seed):
    rng = random.Random(seed)
    bench = Bench(1)
    tokens = ids(17)
    copies = dict.fromkeys(range(1, 5), 0)
    for _ in range(200):
        events = []
        for twin in rng.choices(list(copies), k=rng.randint(1, 4)):
            stores = rng.random() < 0.3
            events.append(stored(tokens, [twin]) if stores else removed([twin]))
            copies[twin] = max(copies[twin] + (1 if stores else -1), 0)
        bench.feed(0, *events)
        assert await bench.cached(tokens) == [16 * any(copies.values())]


@pytest.mark.parametrize("form", ["the GPU's hashes", "no tokens", "its own hashes"])
async def test_an_offload_tier_counts_in_whole_chunks_of_its_own_size(form):
    bench = Bench(2)
    prompt = ids(2049)
    hashes = hashes_of(prompt)
    names = [None, *(-each if form == "its own hashes" else each for each in hashes[3::4])]
    chunks = [stored(prompt[64 * n :], [names[n + 1]], names[n], size=64, medium="CPU") for n in range(32)]
    bench.feed(0, stored(prompt), *(each | {"token_ids": []} if form == "no tokens" else each for each in chunks))
    bench.feed(1, stored(prompt[:32]))
    assert await bench.expected(prompt) == [2048, 32]
    bench.feed(0, removed(hashes))
    assert (await bench.cached(prompt), await bench.expected(prompt)) == ([0, 32], [pytest.approx(0.8 * 2048), 32])
    assert (await bench.choose(request(prompt))).endpoint is bench.endpoints[0]
    assert await bench.expected(prompt[:48] + ids(100)) == [0, 32]
    bench.feed(0, removed([names[2]], medium="CPU"))
    assert await bench.expected(prompt) == [pytest.approx(0.8 * 64), 32]


@pytest.mark.parametrize("publishes", [True, False])
async def test_a_tier_that_publishes_no_events_is_assumed_to_hold_what_left_the_gpu_up_to_its_size(publishes):
    bench = Bench(1, publishes=publishes)
    bench.caches.set_size(bench.endpoints[0], 16, 10)
    bench.caches.set_traits(bench.endpoints[0], CacheTraits(offload_tokens=320))
    prompts = [ids(161) for _ in range(4)]
    for prompt in prompts:
        if publishes:
            bench.feed(0, stored(prompt))
            bench.feed(0, removed(hashes_of(prompt)[::-1]))
        else:
            (await bench.pick(prompt)).finish(Outcome.DONE)
        bench.wait(3)
    wanted = [0, 0, 112, 112] if publishes else [0, 160, 160, 160]
    assert [(await bench.expected(prompt))[0] for prompt in prompts] == pytest.approx(wanted)


async def test_after_lost_events_a_hybrid_engines_blocks_are_only_expected():
    bench = Bench(1)
    tokens = ids(161)
    bench.feed(0, group(tokens, 0, "mamba", slice(-1, None)), group(tokens, 1, "full_attention"))
    bench.caches.apply(bench.endpoints[0], [EventsLost()])
    assert (await bench.cached(tokens), await bench.expected(tokens)) == ([0], [160])


def test_a_step_of_sglang_with_pages_of_one_token_is_within_the_limits():
    tokens = ids(70_000)
    batch = decode(payload(stored(tokens, tokens, size=1), removed([-each for each in tokens])))
    assert (batch.errors, sum(len(event.hashes) for event in batch.events)) == (0, 140_000)


@pytest.mark.parametrize("name", ["window-only", "mamba-fine"])
async def test_a_replica_that_hears_of_each_request_only_after_its_events_predicts_the_same(name):
    router, peer = benches = Bench(1), Bench(1)
    theirs, ours = router.shared_load("router"), peer.shared_load("peer")
    for bench in benches:
        bench.caches.set_size(bench.endpoints[0], 96 if "mamba" in name else 32, 256)
        bench.caches.set_traits(bench.endpoints[0], CacheTraits(match_unit=32))
    for each in recorded_requests(name):
        prompt, salt = each["prompt_token_ids"], each["body"].get("cache_salt")
        assert await peer.cached(prompt, cache_salt=salt) == [each["cached_tokens"]]
        pick = await router.pick(prompt, cache_salt=salt)
        for bench in benches:
            for _, batch in each["batches"]:
                bench.caches.apply(bench.endpoints[0], decode(batch).events)
        pick.finish(Outcome.DONE)
        message = PeerMessage("router", 0)
        theirs.fill(message, heartbeat=False)
        ours.receive(message)
