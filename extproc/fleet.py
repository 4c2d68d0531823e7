"""One replica's picture of the pool: its members, their caches and their load, kept in step with each other.

Everything that changes the picture goes through here. It does no I/O and takes its clock as an argument, so
benchmarks run it in virtual time.
"""

import random
from collections.abc import Iterable, Sequence

import numpy as np

from extproc.index.events import AllBlocksCleared, Event
from extproc.index.prefix_index import Index
from extproc.index.snapshot import Position, Snapshot
from extproc.load.capacity import Capacity
from extproc.load.endpoint import InFlightPrompt
from extproc.load.outliers import OutlierDetector
from extproc.load.tracker import LoadTracker
from extproc.scheduling.cost import Chooser
from extproc.scheduling.filters import Filters
from extproc.scheduling.peers import Peers
from extproc.scheduling.policies import Policies
from extproc.scheduling.pool import Pool
from extproc.scheduling.sessions import Sessions
from extproc.types import Clock, Endpoint, EndpointSpec


class Fleet:
    def __init__(self, index: Index, clock: Clock, rng: random.Random | None = None) -> None:
        self.clock = clock
        self.index = index
        self.pool = Pool()
        self.ledger = LoadTracker(clock, self._remember)
        self.capacity = Capacity()
        self.failures = OutlierDetector(clock)
        self.eligibility = Filters(self.pool, self.failures)
        self.chooser = Chooser(rng or random.Random())
        self.sessions, self.policies, self.peers = Sessions(), Policies(), Peers()
        self.changed_at = clock()  # Of the members.
        self.context: int | None = None  # The longest that any engine takes.
        self._models: frozenset[str] = frozenset()

    def update(self, members: Iterable[EndpointSpec]) -> tuple[list[Endpoint], list[Endpoint]]:
        """Returns the endpoints that left and those that joined."""
        left, joined = self.pool.update(members)
        for endpoint in left:
            self.index.remove(endpoint)
            self.ledger.remove(endpoint)
            self.failures.remove(endpoint)
            self.sessions.forget(endpoint)
        for endpoint in joined:
            self.index.add(endpoint)
            self.ledger.add(endpoint)
            self.capacity.add(endpoint.slot)
            self.chooser.add(endpoint.slot)
        if left or joined:
            self.changed_at = self.clock()
            self.models_changed()
        return left, joined

    def models_changed(self) -> None:
        self._models = frozenset().union(*(endpoint.facts.models for endpoint in self.pool))
        self.context = max((endpoint.facts.context or 0 for endpoint in self.pool), default=0) or None
        self.eligibility.refresh()

    def describe(self, endpoint: Endpoint, block_size: int, blocks: int) -> None:
        self.index[endpoint].describe(block_size, blocks)
        self.index.changed(endpoint)
        self.capacity.describe(endpoint.slot, block_size * blocks)

    def observe(self, endpoint: Endpoint, running: float, waiting: float, usage: float | None) -> None:
        """Take a reading of the engine's gauges."""
        account, slot = self.ledger[endpoint], endpoint.slot
        self.capacity.observe(slot, self.clock(), running, waiting, usage, self.ledger.load()[:, slot], account.peak)
        account.peak = account.requests

    def sleeps(self, endpoint: Endpoint, asleep: bool, emptied: bool = False) -> None:
        """A sleeping engine stays ready, and may not announce that its cache is gone until it wakes."""
        if endpoint.facts.asleep != asleep:
            endpoint.facts.asleep = asleep
            self.eligibility.refresh()
        if emptied and len(self.index[endpoint]):
            self.apply(endpoint, [AllBlocksCleared()])

    def apply(self, endpoint: Endpoint, events: Sequence[Event]) -> None:
        cache = self.index[endpoint]
        stored = cache.apply(events, [part.chain for part in self.ledger[endpoint].unconfirmed])
        self.index.changed(endpoint)
        self.ledger.confirm(endpoint, stored, cache.block_size)
        if any(isinstance(event, AllBlocksCleared) for event in events):
            self.ledger.drop_ended(endpoint)

    def snapshot(self, endpoint: Endpoint, position: Position, unix_time: float) -> Snapshot:
        snapshot = self.index[endpoint].snapshot(position, unix_time)
        snapshot.sessions = self.sessions.on(endpoint)
        return snapshot

    def restore(self, endpoint: Endpoint, snapshot: Snapshot, unix_time: float) -> None:
        cache = self.index[endpoint]
        cache.restore(snapshot)
        self.index.changed(endpoint)
        self.merge_history(endpoint, snapshot, unix_time)
        # The events that would have confirmed prompts in flight may lie inside the snapshot.
        chains = [part.chain for part in self.ledger[endpoint].unconfirmed]
        if held := [chain.array()[: self.index.resident(endpoint, chain)] for chain in chains]:
            self.ledger.confirm(endpoint, np.concatenate(held), cache.block_size)

    def merge_history(self, endpoint: Endpoint, snapshot: Snapshot, unix_time: float, blocks_too: bool = False) -> None:
        self.index[endpoint].merge_history(snapshot, unix_time, blocks_too)
        for session in snapshot.sessions:
            if not self.sessions.home(session):
                self.sessions.settle(session, endpoint)

    def maintain(self) -> None:
        """To be called about once a second."""
        self.ledger.expire()
        self.index.maintain()
        self.capacity.expire(self.clock())

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model under any of its names."""
        if not model or model in self._models:
            return None
        # Engines that list their names settle it. Without a list, only events tell an adapter from an alias.
        return model if self._models or self.index.has_adapter(model) else None

    def _remember(self, endpoint: Endpoint, parts: list[InFlightPrompt]) -> None:
        self.index[endpoint].remember([part.chain.array()[part.confirmed :] for part in parts])
