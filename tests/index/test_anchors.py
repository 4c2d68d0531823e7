"""Blocks whose parent was announced before our time."""

import time

import pytest

from extproc.index.events import EventsLost
from extproc.index.snapshot import Position
from extproc.replication.load import SharedBookings
from extproc.replication.messages import PeerMessage
from extproc.types import Outcome
from tests.support.fleets import Bench, hashes_of, ids, removed, stored


def tail(prompt, first, size=16):
    """What an engine announces when it already holds the blocks before `first`."""
    hashes = hashes_of(prompt, size)
    return stored(prompt[size * first :], hashes[first:], hashes[first - 1], size)


@pytest.mark.parametrize("size", [1, 16])
async def test_an_anchor_makes_its_blocks_exact_and_takes_its_ancestors_with_it(size):
    bench, system = Bench(1), ids(10 * size)
    bench.fleet.describe(bench.endpoints[0], size, 1000)
    prompt = system + ids(4 * size)
    pick = await bench.pick([*prompt, 0])
    bench.feed(0, tail(prompt, 10, size))
    assert bench.load(0)[2] <= 1
    pick.finish(Outcome.DONE)
    bench.wait(3)
    assert (await bench.cached([*prompt, 0]), await bench.cached(system + ids(40))) == ([14 * size], [10 * size])
    bench.feed(0, tail(other := system + ids(2 * size), 10, size))  # Not in flight: its parent is known now.
    assert await bench.cached([*other, 0]) == [12 * size]
    bench.feed(0, removed(hashes_of(prompt, size)[12:]))
    assert await bench.expected([*prompt, 0]) == [12 * size]
    bench.feed(0, removed(hashes_of(prompt, size)[9:12]))
    assert await bench.expected([*prompt, 0]) == [0]


@pytest.mark.parametrize("differ", ["prefix", "salt", "position"])
async def test_equal_blocks_with_two_possible_parents_are_not_anchored(differ):
    bench, prefix, document = Bench(1), ids(64), ids(32)
    prompt = prefix + document * (2 if differ == "position" else 1) + [0]
    await bench.pick(prompt)
    if differ != "position":
        await (bench.pick([*ids(64), *document, 0]) if differ == "prefix" else bench.pick(prompt, cache_salt="t"))
    bench.feed(0, tail(prefix + document, 4))
    assert await bench.cached(prompt) == [0]
    assert bench.fleet.index[bench.endpoints[0]].blocks.orphans == 2


async def test_later_blocks_of_the_event_tell_two_prompts_apart_and_the_salt_stays_with_its_own():
    bench, opening = Bench(1), ids(80)
    salted, plain = opening + ids(33), opening + ids(33)
    await bench.pick(salted, cache_salt="t")
    await bench.pick(plain)
    bench.feed(0, tail(salted, 4))
    assert await bench.cached(salted, cache_salt="t") == [112]
    assert await bench.cached(salted) == await bench.cached(plain) == [0]


async def test_a_child_brings_doubted_blocks_back():
    bench, system = Bench(1), ids(160)
    bench.feed(0, stored(system))
    bench.fleet.apply(bench.endpoints[0], [EventsLost()])
    await bench.pick(prompt := system + ids(33))
    bench.feed(0, tail(prompt, 10))
    assert await bench.cached(prompt) == [192]


async def test_other_replicas_learn_an_anchor_from_bookings_and_from_snapshots():
    (router, peer, later), prompt, news = (Bench(1) for _ in range(3)), ids(161), PeerMessage("router", 0)
    ours, theirs = (
        SharedBookings(name, bench.fleet, lambda: None) for name, bench in (("router", router), ("peer", peer))
    )
    await router.pick(prompt)
    ours.fill(news, heartbeat=False)
    theirs.hear(news)
    peer.feed(0, tail(prompt, 6))
    snapshot = peer.fleet.index[peer.endpoints[0]].snapshot(Position(1, 0, 1, 0), time.time())
    later.fleet.restore(later.endpoints[0], snapshot, time.time())
    assert await peer.cached(prompt) == await later.cached(prompt) == [160]
    later.feed(0, removed(hashes_of(prompt)[5:]))
    assert await later.cached(prompt) == [0]
