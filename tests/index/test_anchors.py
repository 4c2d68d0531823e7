"""Blocks whose parent was announced before the picker subscribed."""

import time

import pytest

from extproc.index.events import EventsLost
from extproc.index.snapshot import Position
from extproc.replication.messages import PeerMessage
from extproc.types import Outcome
from tests.support.fleets import Bench, hashes_of, ids, removed, stored


def tail(prompt, first, size=16):
    """What an engine announces when it already holds the blocks before `first`."""
    hashes = hashes_of(prompt, size)
    return stored(prompt[size * first :], hashes[first:], hashes[first - 1], size)


@pytest.mark.parametrize("size", [1, 16])
async def test_an_anchor_makes_its_blocks_exact_and_its_eviction_drops_its_ancestors(size):
    bench = Bench(1)
    system = ids(10 * size)
    bench.caches.set_size(bench.endpoints[0], size, 1000)
    prompt = system + ids(4 * size)
    pick = await bench.pick([*prompt, 0])
    bench.feed(0, tail(prompt, 10, size))
    assert bench.load(0)[2] <= 1
    pick.finish(Outcome.DONE)
    bench.wait(3)
    assert (await bench.cached([*prompt, 0]), await bench.cached(system + ids(40))) == ([14 * size], [10 * size])
    other = system + ids(2 * size)
    bench.feed(0, tail(other, 10, size))  # This prompt is not in flight, but its parent is known by now.
    assert await bench.cached([*other, 0]) == [12 * size]
    bench.feed(0, removed(hashes_of(prompt, size)[12:]))
    assert await bench.expected([*prompt, 0]) == [12 * size]
    bench.feed(0, removed(hashes_of(prompt, size)[9:12]))
    assert await bench.expected([*prompt, 0]) == [0]


@pytest.mark.parametrize("differ", ["prefix", "salt", "position"])
async def test_equal_blocks_with_two_possible_parents_are_not_anchored(differ):
    bench = Bench(1)
    prefix = ids(64)
    document = ids(32)
    prompt = prefix + document * (2 if differ == "position" else 1) + [0]
    await bench.pick(prompt)
    if differ == "prefix":
        await bench.pick([*ids(64), *document, 0])
    elif differ == "salt":
        await bench.pick(prompt, cache_salt="t")
    bench.feed(0, tail(prefix + document, 4))
    assert await bench.cached(prompt) == [0]
    assert bench.index[bench.endpoints[0]].blocks.orphans == 2


async def test_later_blocks_of_the_event_tell_two_prompts_apart_and_only_the_salted_one_is_credited():
    bench = Bench(1)
    opening = ids(80)
    salted = opening + ids(33)
    plain = opening + ids(33)
    await bench.pick(salted, cache_salt="t")
    await bench.pick(plain)
    bench.feed(0, tail(salted, 4))
    assert await bench.cached(salted, cache_salt="t") == [112]
    assert await bench.cached(salted) == await bench.cached(plain) == [0]


async def test_a_child_brings_stale_blocks_back():
    bench = Bench(1)
    system = ids(160)
    bench.feed(0, stored(system))
    bench.caches.apply(bench.endpoints[0], [EventsLost()])
    prompt = system + ids(33)
    await bench.pick(prompt)
    bench.feed(0, tail(prompt, 10))
    assert await bench.cached(prompt) == [192]


async def test_other_replicas_learn_an_anchor_from_shared_reservations_and_from_snapshots():
    router = Bench(1)
    peer = Bench(1)
    later = Bench(1)
    prompt = ids(161)
    message = PeerMessage("router", 0)
    ours = router.shared_load("router")
    theirs = peer.shared_load("peer")
    await router.pick(prompt)
    ours.fill(message, heartbeat=False)
    theirs.receive(message)
    peer.feed(0, tail(prompt, 6))
    snapshot = peer.index[peer.endpoints[0]].snapshot(Position(1, 0, 1, 0), time.time())
    later.caches.restore(later.endpoints[0], snapshot, time.time())
    assert await peer.cached(prompt) == await later.cached(prompt) == [160]
    later.feed(0, removed(hashes_of(prompt)[5:]))
    assert await later.cached(prompt) == [0]
