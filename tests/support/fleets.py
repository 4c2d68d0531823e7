"""A fleet and a picker with no sockets, and event payloads to feed them."""

import itertools
import json
import random

import msgspec

from extproc.fleet import Fleet
from extproc.index.decoding import decode
from extproc.index.prefix_index import Index
from extproc.picker import Picker
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState
from extproc.types import EndpointSpec, Request
from tests.support import Clock

_starts = itertools.count(1000, 100_000)


def ids(count):
    """Token ids that no other prompt has."""
    start = next(_starts) % 2**30
    return list(range(start, start + count))


def stored(tokens, hashes=None, parent=None, size=16, **more):
    hashes = hashes or hashes_of(tokens, size)
    event = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent}
    return event | {"token_ids": tokens[: len(hashes) * size], "block_size": size, "medium": "GPU", **more}


def hashes_of(tokens, size=16):
    return [hash(tuple(tokens[:end])) for end in range(size, len(tokens) + 1, size)]


def removed(hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **more}


def payload(*events, stamp=1.0):
    return msgspec.msgpack.encode([stamp, events, 0])


def request(prompt, headers=None, subset=None, **more):
    body = json.dumps({"prompt": prompt, **more}).encode()
    return Request("/v1/completions", body, headers or {}, subset)


class Bench:
    def __init__(self, endpoints=2, model=None, publishes=True, settings=None, **index):
        self.clock, self.metrics = Clock(), Metrics()
        self.fleet = Fleet(Index(b"a secret for tests", self.clock, **index), self.clock, random.Random(0))
        _, self.endpoints = self.fleet.update([EndpointSpec("127.0.0.1", 8000 + n) for n in range(endpoints)])
        for endpoint in self.endpoints:
            endpoint.facts.publishes = publishes
        reader = TokenizerService(TokenizerState(model), None, self.metrics, Checks())
        self.picker = Picker(Settings(**settings or {}), self.fleet, reader, self.metrics)

    def feed(self, number, *events):
        batch = decode(payload(*events))
        assert not batch.errors
        self.fleet.apply(self.endpoints[number], batch.events)

    def wait(self, seconds):
        self.clock.now += seconds
        self.fleet.maintain()

    def load(self, number):
        """Requests, distinct tokens, and tokens still to compute."""
        return self.fleet.ledger.load()[:3, self.endpoints[number].slot].tolist()

    async def pick(self, prompt, on=None, **more):
        subset = None if on is None else frozenset([self.endpoints[on].address])
        return await self.picker.pick(request(prompt, subset=subset, **more))

    async def choose(self, request):
        return self.picker.placement.choose(await self.picker.read(request))

    async def cached(self, prompt, **more):
        return (await self.choose(request(prompt, **more))).overlap.cached.sum(axis=0).tolist()

    async def expected(self, prompt, **more):
        return (await self.choose(request(prompt, **more))).overlap.expected.sum(axis=0).tolist()
