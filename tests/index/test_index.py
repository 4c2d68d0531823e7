"""Decoding events, applying them to an endpoint's cache, and looking prompts up."""

import base64
import json
import random

import pytest

from extproc.index.decoding import decode
from extproc.index.events import AllBlocksCleared, BlockStored, EventsLost
from extproc.index.table import Table
from extproc.types import EndpointSpec, Request
from tests.support import recorded
from tests.support.fleets import Bench, hashes_of, ids, payload, removed, stored


@pytest.mark.parametrize("name", ["kv-events.jsonl", "kv-events-lora-bytes.jsonl"])
async def test_recorded_events_predict_the_recorded_cached_tokens(name, smol):
    bench = Bench(1, smol)
    after_reset = False
    checked = 0
    bench.serves(0, models=frozenset([smol.name]))
    for line in recorded(name):
        if line["type"] == "zmq":
            bench.caches.apply(bench.endpoints[0], decode(base64.b64decode(line["frames"][2])).events)
        elif line["type"] == "request" and not after_reset:
            choice = await bench.choose(Request(line["path"], json.dumps(line["body"]).encode()))
            assert choice.request.prompt.sequences[0].tolist() == line["prompt_token_ids"], line["name"]
            assert choice.overlap.cached.sum() == line["cached_tokens"], line["name"]
            checked += 1
        after_reset = line["type"] == "reset"
    assert checked >= 8


@pytest.mark.parametrize("length", [6, 7, 8, 12, 15])
async def test_array_events_of_any_length(length):
    bench = Bench(1)
    tokens = ids(33)
    event = ["BlockStored", [-5, 6], None, tokens[:32], 16, None, "GPU", None, None, 0, "full_attention", None, 1, 2, 3]
    bench.feed(0, event[:length], ["SomethingNew", 1])
    assert await bench.cached(tokens) == [32]
    bench.feed(0, ["BlockRemoved", [6]])
    assert await bench.cached(tokens) == [16]
    bench.feed(0, ["BlockRemoved", [2**64 - 5], "GPU"])
    assert await bench.cached(tokens) == [0]
    bench.feed(0, event[:length], ["AllBlocksCleared"])
    assert await bench.cached(tokens) == [0]


@pytest.mark.parametrize(
    "bad",
    [
        None,
        7,
        [],
        {},
        stored(ids(16), block_size=5),
        stored([-1] * 16),
        removed("ab"),
        removed([1.5]),
        removed([1], medium=3),
    ],
)
def test_a_bad_event_is_counted_and_the_rest_of_its_batch_kept(bad):
    batch = decode(payload(bad, stored(ids(16))))
    assert (batch.errors, len(batch.events)) == (1, 1)


def test_only_the_last_clear_of_a_batch_is_applied():
    batch = decode(payload(*[["AllBlocksCleared"], stored(ids(16))] * 20_000))
    assert (batch.errors, list(map(type, batch.events))) == (0, [AllBlocksCleared, BlockStored])


@pytest.mark.parametrize("raw", [b"", b"\xc1", b"\x01", b"\x92\x01\x02", b"\x91" * 100_000])
def test_a_bad_payload_is_counted(raw):
    assert decode(raw).errors == 1


async def test_token_ids_match_whole_and_text_cannot_pass_for_them(smol):
    bench = Bench(1, smol)
    bench.feed(0, stored([7] * 15 + [1234]))
    assert await bench.cached([7] * 15 + [1234, 9]) == [16]
    assert await bench.cached([7] * 15 + [12345, 9]) == [0]
    assert await bench.cached(json.dumps([7] * 15 + [1234, 9])) == [0]


async def test_each_prompt_of_a_batch_is_matched_on_its_own():
    bench = Bench(1)
    a = ids(40)
    b = ids(20)
    bench.feed(0, stored(a), stored(b))
    assert await bench.cached([a, ids(40), b]) == [48]


async def test_a_hole_ends_the_prefix():
    bench = Bench(1)
    tokens = ids(161)
    bench.feed(0, stored(tokens), removed(hashes_of(tokens)[3:4]))
    assert await bench.cached(tokens) == [48]


@pytest.mark.parametrize("sizes", [(16, 32), (1, 64), (6, 2096)])
async def test_each_endpoint_has_the_block_size_of_its_events(sizes):
    bench = Bench(2)
    tokens = ids(4300)
    for number, size in enumerate(sizes):
        bench.feed(number, stored(tokens[:4250], list(range(4250 // size)), size=size))
    assert await bench.cached(tokens) == [4250 // size * size for size in sizes]


async def test_an_offloaded_block_saves_less_than_one_on_the_gpu_and_more_than_none():
    bench = Bench(3)
    tokens = ids(161)
    hashes = hashes_of(tokens)
    for number, medium in enumerate(["GPU", "CPU", "STORAGE"]):
        bench.feed(number, stored(tokens), stored([], hashes, size=0, medium=medium), removed(hashes))
    gpu, cpu, storage = await bench.expected(tokens)
    assert 160 == gpu > cpu > storage > 0
    assert await bench.cached(tokens) == [160, 0, 0]
    bench.feed(1, removed(hashes, medium="CPU"))
    assert (await bench.expected(tokens))[1] == 0


async def test_without_a_model_list_events_tell_adapters_from_aliases():
    bench = Bench(2)
    tokens = ids(33)
    bench.feed(0, stored(tokens))
    bench.feed(1, stored(tokens, lora_name="poet", extra_keys=[["poet"], ["poet"]]))
    assert await bench.cached(tokens, model="an-alias") == [32, 0]
    assert await bench.cached(tokens, model="poet") == [0, 32]
    assert await bench.cached(tokens, model="poet", cache_salt="poet") == [0, 0]


async def test_blocks_from_an_image_on_are_never_credited_to_a_text_prompt():
    bench = Bench(1)
    tokens = ids(81)
    hashes = hashes_of(tokens)
    bench.feed(0, stored(tokens, hashes[:4], extra_keys=[None, None, [["image", 3]], None]))
    bench.feed(0, stored(tokens[64:], hashes[4:], parent=hashes[3]))
    assert await bench.cached(tokens) == [32]
    assert bench.index[bench.endpoints[0]].blocks.orphans == 0


async def test_an_orphan_is_counted_and_never_attached_to_the_root():
    bench = Bench(1)
    tokens = ids(33)
    bench.feed(0, stored(tokens, parent=99))
    assert await bench.cached(tokens) == [0]
    assert bench.index[bench.endpoints[0]].blocks.orphans == 2


async def test_lost_events_make_blocks_stale_and_later_evictions_still_count():
    bench = Bench(1)
    tokens = ids(65)
    bench.feed(0, stored(tokens))
    bench.caches.apply(bench.endpoints[0], [EventsLost()])
    assert (await bench.cached(tokens), await bench.expected(tokens)) == ([0], [64])
    bench.feed(0, removed(hashes_of(tokens)[2:]))
    assert await bench.expected(tokens) == [32]
    bench.wait(3600)
    assert await bench.expected(tokens) == [0]


async def test_a_repeated_announcement_expires_before_an_older_live_block():
    bench = Bench(1)
    old = ids(33)
    repeated = ids(65)
    bench.caches.set_size(bench.endpoints[0], 16, 10)
    bench.feed(0, stored(old))
    bench.feed(0, stored(repeated), stored(repeated), removed(hashes_of(repeated)))
    bench.feed(0, stored(ids(128)))
    assert (await bench.cached(old), await bench.cached(repeated)) == ([32], [0])


async def test_past_the_memory_limit_the_oldest_entries_go():
    bench = Bench(1, max_bytes=100_000)
    prompts = [ids(1601) for _ in range(20)]
    for prompt in prompts:
        bench.feed(0, stored(prompt))
    bench.wait(1)
    assert len(bench.index[bench.endpoints[0]]) <= 1000
    assert (await bench.cached(prompts[0]), await bench.cached(prompts[-1])) == ([0], [1600])


async def test_a_new_endpoint_in_an_old_slot_starts_empty():
    bench = Bench(1)
    tokens = ids(33)
    bench.feed(0, stored(tokens))
    bench.pool.update([EndpointSpec("127.0.0.1", 8000, uid="another")])
    assert await bench.expected(tokens) == [0]


@pytest.mark.parametrize("seed", range(5))
async def test_random_events_in_random_batches_agree_with_counting_by_hand(seed):
    rng = random.Random(seed)
    bench = Bench(5)
    prompts = [[token for _ in range(6) for token in [rng.randrange(2)] * 16] + [0] for _ in range(12)]
    counts = [{} for _ in range(5)]
    for _ in range(150):
        number = rng.randrange(5)
        events = []
        held = counts[number]
        for _ in range(rng.randrange(1, 6)):
            prompt = rng.choice(prompts)
            hashes = hashes_of(prompt)
            first = rng.randrange(6)
            if rng.random() < 0.6:
                gone = rng.sample(hashes, 3)
                events.append(removed(gone))
                held.update({each: max(held.get(each, 0) - 1, 0) for each in gone})
            elif first == 0 or held.get(hashes[first - 1]):
                events.append(stored(prompt[16 * first :], hashes[first:], hashes[first - 1] if first else None))
                held.update({each: held.get(each, 0) + 1 for each in hashes[first:]})
        bench.feed(number, *events)
        prompt = rng.choice(prompts)
        depths = [[bool(each.get(h)) for h in [*hashes_of(prompt), None]].index(False) for each in counts]
        assert await bench.cached(prompt) == [16 * depth for depth in depths]


async def test_an_empty_removal_is_harmless_and_a_clear_forgets_the_cache_group():
    bench = Bench(1)
    tokens = ids(33)
    bench.feed(0, stored(ids(16), group_idx=1))
    bench.feed(0, removed([], group_idx=1), {"type": "AllBlocksCleared"}, stored(tokens))
    assert await bench.cached(tokens) == [32]


async def test_one_pool_may_mix_every_encoding_of_an_event():
    bench = Bench(4)
    tokens = ids(33)
    bench.feed(0, ["BlockStored", [1, 2], None, tokens[:32], 16])
    bench.feed(1, stored(tokens, [-1, -2], a_later_field=[1]))
    bench.feed(2, stored(tokens, [b"a" * 32, b"b" * 32]))
    bench.feed(3, stored([[token, token + 1] for token in tokens], [1, 2]))
    assert await bench.cached(tokens) == [32] * 4
    for number, last in enumerate([2, -2, b"b" * 32, 2]):
        bench.feed(number, removed([last]) if number == 0 else ["BlockRemoved", [last]])
    assert await bench.cached(tokens) == [16] * 4


@pytest.mark.parametrize("order", [1, -1])
async def test_a_sparse_group_that_does_not_name_its_kind_is_known_by_its_token_count(order):
    bench = Bench(1)
    tokens = ids(81)
    sparse = stored(tokens, group_idx=0) | {"block_hashes": hashes_of(tokens)[-1:]}
    bench.feed(0, *[stored(tokens, group_idx=1), sparse][::order], removed(hashes_of(tokens)[-1:], group_idx=0))
    assert await bench.cached(tokens) == [80]


async def test_a_clear_empties_every_tier_of_its_own_endpoint():
    bench = Bench(2)
    tokens = ids(33)
    for number in range(2):
        bench.feed(number, *(stored(tokens, medium=medium) for medium in ("GPU", "CPU", "STORAGE")))
    bench.feed(0, {"type": "AllBlocksCleared"})
    assert await bench.expected(tokens) == [0, 32]


@pytest.mark.parametrize("leaves", [True, False])
def test_clearing_an_endpoint_touches_only_its_own_entries(monkeypatch, leaves):
    bench = Bench(2)
    touched = []
    read = Table.read
    items = Table.items
    bench.feed(0, stored(ids(160)))
    bench.feed(1, stored(ids(80_000), list(range(5000))))
    monkeypatch.setattr(Table, "read", lambda table, keys: touched.append(len(keys)) or read(table, keys))
    monkeypatch.setattr(Table, "items", lambda table: touched.append(len(table)) or items(table))
    if leaves:
        bench.pool.update([bench.endpoints[1].spec])
    else:
        bench.feed(0, {"type": "AllBlocksCleared"})
    assert 10 <= sum(touched) < 100
