"""The compiled index and the typed decoder, compared with the plain numpy index and the general decoder."""

import pickle

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from extproc.index.cache import EndpointCache
from extproc.index.decoding import decode, decode_any
from extproc.index.events import EventsLost, pack
from extproc.index.holders import Holders
from extproc.index.keys import BlockHasher
from extproc.index.packing import decode_usual
from extproc.index.snapshot import Position
from extproc.types import BlockKeys, keys_of
from tests.index.oracle import cache, holders, keys
from tests.support.fleets import payload, removed, stored

SECRET = b"a secret for tests"
SLOTS = [0, 1, 40]
BLOCKS = 5
ROOTS = [(None, None), (None, "salt"), ("poet", None)]
MEDIA = ["GPU"] * 5 + ["CPU", "disk"]


class Prompt:
    """Prompts with the same root and the same first choices share blocks. Their tokens differ at every position."""

    def __init__(self, rng, size):
        self.size = size
        self.adapter, self.salt = root = rng.choice(ROOTS)
        choices = [2 * position + rng.randrange(2) for position in range(BLOCKS)]
        self.tokens = [choice for choice in choices for _ in range(size)]
        self.hashes = [hash((ROOTS.index(root), *choices[: end + 1])) for end in range(BLOCKS)]
        hasher = keys.BlockHasher(SECRET)
        states = hasher.extend(hasher.root(*root), np.array(self.tokens, np.uint32), size)
        self.blocks = BlockKeys(states, size, len(self.tokens))

    def event(self, rng):
        first = rng.choice([0, rng.randrange(BLOCKS)])
        end = rng.choice([first + 1, first + 1, BLOCKS])
        hashes = self.hashes[first:end]
        more = {"medium": rng.choice(MEDIA), "group_idx": 0}
        if rng.random() < 0.35:
            return removed(hashes, **more)
        tokens = self.tokens[first * self.size : end * self.size] if rng.random() < 0.9 else []
        extra = [[self.adapter] if self.adapter else [] for _ in hashes]
        if rng.random() < 0.05:
            rng.choice(extra).append(b"embeddings")
        if self.salt and not first:
            extra[0].append(self.salt)
        more |= {"lora_name": self.adapter, "extra_keys": [each or None for each in extra]}
        return stored(tokens, hashes, self.hashes[first - 1] if first else None, self.size, **more)


def as_array(event):
    names = ["type", "block_hashes", "medium", "group_idx"]
    if event["type"] == "BlockStored":
        names[2:3] = ["parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name", "extra_keys"]
    return [event.get(name) for name in names]


def contents(endpoint):
    names, entries = endpoint.blocks.items()
    table = dict(zip(names.tolist(), map(bytes, entries), strict=True))
    history = dict(zip(*(each.tolist() for each in endpoint.history.items()), strict=True))
    anchors = {name: ancestors.tolist() for name, ancestors in endpoint.blocks.anchors.ancestors.items()}
    return table, history, anchors, endpoint.blocks.on_gpu, endpoint.blocks.orphans


@given(st.randoms(use_true_random=True), st.sampled_from([1, 6, 16, 128]))
def test_both_indexes_agree_after_every_step(rng, size):
    prompts = [Prompt(rng, size) for _ in range(4)]
    ours, theirs = Holders(), holders.Holders()
    new = {slot: EndpointCache(slot, BlockHasher(SECRET), ours, Holders(), lambda: 0.0) for slot in SLOTS}
    old = {slot: cache.EndpointCache(slot, keys.BlockHasher(SECRET), theirs, lambda: 0.0) for slot in SLOTS}
    for _ in range(15):
        slot = rng.choice(SLOTS)
        action = rng.choice(["events"] * 12 + ["lost", "clear", "history", "snapshot", "expire"])
        if action in ("events", "clear"):
            batches = [[rng.choice(prompts).event(rng) for _ in range(rng.randint(1, 4))] for _ in range(3)]
            if rng.random() < 0.3:
                batches = [list(map(as_array, events)) for events in batches]
            if action == "clear":
                batches[1].insert(1, ["AllBlocksCleared"])
            payloads = [payload(*events) for events in batches]
            in_flight = [prompt.blocks for prompt in rng.sample(prompts, rng.randrange(3))]
            sent = pickle.dumps(list(pack(event for each in payloads for event in decode(each).events)))
            got = new[slot].apply(pickle.loads(sent), in_flight)
            wanted = old[slot].apply([event for each in payloads for event in decode_any(each).events], in_flight)
            assert set(got.tolist()) == set(wanted.tolist())
        elif action == "snapshot":
            source = rng.choice(SLOTS)
            snapshots = [side[source].snapshot(Position(1, 1, 1, 0), 0) for side in (old, new)]
            for side, snapshot in zip((new, old), snapshots, strict=True):  # Each reads what the other wrote.
                side[slot].restore(snapshot)
                side[slot].merge_history(snapshot, 0, False)
        else:
            prompt = rng.choice(prompts)
            for endpoint in (new[slot], old[slot]):
                if action == "lost":
                    endpoint.apply([EventsLost()])
                elif action == "history":
                    endpoint.remember([prompt.blocks.array()])
                else:
                    endpoint.blocks.drop_stale()
        assert contents(new[slot]) == contents(old[slot])
        held = keys_of(old[slot].blocks.items()[1]["state"])
        if len(set(held)) < len(held):
            return  # Two engine hashes now share a key, and only the compiled index counts both.
        for prompt in prompts:
            block_keys = keys_of(prompt.blocks.states)
            assert np.allclose(ours.depths(block_keys, 41), theirs.depths(block_keys, 41))
    for endpoint in new.values():
        endpoint.trim(0)
    assert len(ours._table) == len(ours._by_digest) == 0


def test_holders_agree_while_many_rows_come_and_go():
    rng = np.random.default_rng(0)
    universe = rng.integers(1, 2**64, 3000, dtype=np.uint64)
    ours, theirs = Holders(), holders.Holders()
    for _ in range(150):
        slot = int(rng.integers(70))
        some = rng.choice(universe, rng.choice([3, 2000]))
        flags = rng.choice(np.array([0, 0, 1, 2, 9], np.uint8), len(some))
        for side in (ours, theirs):
            side.assign(some, slot, 15, flags)
    for slot in range(70):
        assert ours.flags(universe, slot).tolist() == theirs.flags(universe, slot).tolist()


def test_what_engines_usually_send_takes_the_typed_decoder():
    store = stored([1] * 16, [b"h" * 32], -7, extra_keys=[["poet"]], lora_name="poet", lora_id=1, a_later_field=[1])
    for events in ([store, removed([2**63])], [as_array(store), ["BlockRemoved", [-1]]]):
        batch = decode_usual(msgspec.msgpack.encode([1.5, events]))
        assert (batch.stamp, batch.events) == (1.5, list(pack(decode_any(payload(*events)).events)))
