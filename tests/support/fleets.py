"""A picker with no sockets, and event payloads to feed it."""

import itertools
import json
import random
from dataclasses import replace

import msgspec

from extproc.diagnostics.state import ReplicaFacts, State
from extproc.engines.budget import EventBudget
from extproc.engines.event_recorder import EventRecorder
from extproc.engines.recorder import EngineRecorder
from extproc.engines.sinks import Progress
from extproc.engines.subscriber import Subscriber
from extproc.index.decoding import decode
from extproc.index.snapshot import Position
from extproc.picker import build_picker
from extproc.replication.load import SharedLoad
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.models import Model, Models
from extproc.tokenization.service import TokenizerService
from extproc.tokenization.sources import TokenizerState, TokenSources
from extproc.types import EndpointSpec, EventStatus, FirstToken, Request, ResponseStarted, Usage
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


class Routed:
    """A reservation, with the calls that the gateway would make about it."""

    def __init__(self, picker, reservation, endpoint):
        self._picker = picker
        self.reservation = reservation
        self.route = reservation.route
        self.endpoint = endpoint

    def responded(self, status, served_by):
        self._picker.observe(self.reservation, ResponseStarted(status, served_by))

    def first_token(self):
        self._picker.observe(self.reservation, FirstToken())

    def reported(self, cached_tokens):
        self._picker.observe(self.reservation, Usage(cached_tokens))

    def finish(self, outcome):
        self._picker.release(self.reservation, outcome)


def local_service(tokenizer, metrics):
    """A `TokenizerService` for one model, with no engine to ask."""
    state = TokenizerState()
    state.use(None, tokenizer)
    models = Models(lambda info: Model(info, state, TokenSources(state, metrics, Checks())))
    return TokenizerService(models, metrics, Checks())


class Bench:
    """One pool's parts on a clock that the test moves. Each part is an attribute, such as `bench.index`."""

    def __init__(self, endpoints=2, model=None, publishes=True, settings=None, max_bytes=2**30):
        self.clock = Clock()
        self.metrics = Metrics()
        self.checks = Checks()
        tokenize = local_service(model, self.metrics).tokenize
        settings = Settings(max_index_memory=max_bytes, **settings or {})
        secret = b"a secret for tests"
        self.parts = build_picker(settings, secret, tokenize, self.metrics, self.clock, rng=random.Random(0))
        self.pool.update([EndpointSpec("127.0.0.1", 8000 + n) for n in range(endpoints)])
        self.endpoints = list(self.pool)
        for endpoint in self.endpoints:
            endpoint.events = EventStatus(connected=publishes)

    def __getattr__(self, name):
        return getattr(self.parts, name)

    def state(self):
        parts = (self.pool, self.index, self.tracker, self.capacity, self.saturation, self.flow_control.queue)
        return State(*parts, self.outliers, self.checks, self.metrics, ReplicaFacts([], lambda: [""]), lambda _: None)

    def recorder(self):
        parts = (self.pool, self.caches, self.tracker, self.capacity, self.outliers, self.adapters)
        return EngineRecorder(*parts, self.metrics, self.checks)

    def subscriber(self, number, context=None):
        endpoint = self.endpoints[number]
        progress = Progress(Position(None, None, None, 0), exact=True, loaded=True, status=endpoint.events)
        sink = EventRecorder(self.caches, ports=None)
        return Subscriber(
            endpoint, progress, EventBudget(self.pool, self.pool), sink, context, self.metrics, self.clock
        )

    def shared_load(self, name):
        return SharedLoad(name, self.pool, self.index, self.tracker, self.sessions, self.peers, self.clock)

    def serves(self, number, **info):
        self.endpoints[number].info = replace(self.endpoints[number].info, **info)
        self.pool.refresh()

    def feed(self, number, *events):
        batch = decode(payload(*events))
        assert not batch.errors
        self.caches.apply(self.endpoints[number], batch.events)

    def wait(self, seconds):
        self.clock.now += seconds
        self.parts.maintain()

    def load(self, number):
        """Requests, distinct tokens, and tokens still to compute."""
        return self.tracker.totals()[:3, self.endpoints[number].slot].tolist()

    async def send(self, request):
        reservation = await self.picker.pick(request)
        return Routed(self.picker, reservation, self.pool.find(reservation.route.addresses[0]))

    async def pick(self, prompt, on=None, **more):
        subset = None if on is None else frozenset([self.endpoints[on].address])
        return await self.send(request(prompt, subset=subset, **more))

    async def choose(self, request):
        return self.picker.choose(await self.picker.prepare(request))

    async def cached(self, prompt, **more):
        return (await self.choose(request(prompt, **more))).overlap.cached.sum(axis=0).tolist()

    async def expected(self, prompt, **more):
        return (await self.choose(request(prompt, **more))).overlap.expected.sum(axis=0).tolist()
