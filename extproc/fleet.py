"""One replica's picture of the pool: its members, their caches and their load, kept in step with each other.

Everything that changes the picture goes through here. It does no I/O and takes its clock as an argument, so
benchmarks run it in virtual time.
"""

import random
from collections.abc import Iterable, Sequence

import numpy as np

from extproc.index.events import Cleared, Event
from extproc.index.prefixes import Index
from extproc.index.snapshot import Snapshot
from extproc.routing.account import Part
from extproc.routing.cost import Chooser, Costs
from extproc.routing.failures import Failures
from extproc.routing.ledger import MAX_PARTS, Booking, Ledger
from extproc.routing.pool import Pool
from extproc.values import Chain, Clock, Endpoint, Keys, Member, Overlap, Prompt, Slots


class Fleet:
    def __init__(self, index: Index, clock: Clock, rng: random.Random | None = None) -> None:
        self.clock = clock
        self.index = index
        self.pool = Pool()
        self.ledger = Ledger(clock, self._remember)
        self.failures = Failures(clock)
        self.chooser = Chooser(rng or random.Random())
        self._models: frozenset[str] = frozenset()
        self.context: int | None = None  # The longest that any engine takes.

    def update(self, members: Iterable[Member]) -> tuple[list[Endpoint], list[Endpoint]]:
        """Returns the endpoints that left and those that joined."""
        left, joined = self.pool.update(members)
        for endpoint in left:
            self.index.remove(endpoint)
            self.ledger.remove(endpoint)
            self.failures.forget(endpoint)
        for endpoint in joined:
            self.index.add(endpoint)
            self.ledger.add(endpoint)
            self.chooser.add(endpoint.slot)
        if left:
            self.models_changed()
        return left, joined

    def models_changed(self) -> None:
        self._models = frozenset().union(*(endpoint.facts.models for endpoint in self.pool))
        self.context = max((endpoint.facts.context or 0 for endpoint in self.pool), default=0) or None

    def describe(self, endpoint: Endpoint, block_size: int, blocks: int) -> None:
        self.index[endpoint].describe(block_size, blocks)
        self.index.changed(endpoint)

    def apply(self, endpoint: Endpoint, events: Sequence[Event]) -> None:
        cache = self.index[endpoint]
        stored = cache.apply(events, [part.chain for part in self.ledger[endpoint].unconfirmed])
        self.index.changed(endpoint)
        self.ledger.confirm(endpoint, stored, cache.block_size)
        if any(isinstance(event, Cleared) for event in events):
            self.ledger.drop_ended(endpoint)

    def restore(self, endpoint: Endpoint, snapshot: Snapshot, unix_time: float) -> None:
        cache = self.index[endpoint]
        cache.restore(snapshot, unix_time)
        self.index.changed(endpoint)
        # The events that would have confirmed prompts in flight may lie inside the snapshot.
        held = [
            part.chain.array()[: self.index.resident(endpoint, part.chain)]
            for part in self.ledger[endpoint].unconfirmed
        ]
        if held:
            self.ledger.confirm(endpoint, np.concatenate(held), cache.block_size)

    def maintain(self) -> None:
        """To be called about once a second."""
        self.ledger.expire()
        self.index.maintain()

    def keys(self, prompt: Prompt) -> Keys:
        return self.index.keys(prompt, self.adapter(prompt.model))

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model under any of its names."""
        if not model or model in self._models:
            return None
        # Engines that list their names settle it. Without a list, only events tell an adapter from an alias.
        return model if self._models or self.index.has_adapter(model) else None

    def overlap(self, keys: Keys) -> Overlap:
        self.ledger.expire()
        overlap = self.index.overlap(keys)
        self.ledger.credit(keys, overlap.expected)
        if not keys.reads_cache:
            overlap.cached[:] = overlap.expected[:] = 0
        return overlap

    def costs(self, keys: Keys, overlap: Overlap, candidates: Slots) -> Costs:
        prefix = None
        if keys.count:
            best = self.pool[candidates[overlap.expected[0, candidates].argmax()]]
            chain = keys.at(self.index[best].block_size)[0]
            if blocks := int(overlap.expected[0, best.slot]) // chain.block_size:
                prefix = chain.keys[min(blocks, len(chain.keys)) - 1]
        return self.chooser.costs(candidates, keys.length, overlap.expected.sum(axis=0), prefix, self.ledger.load())

    def book(self, endpoint: Endpoint, keys: Keys, overlap: Overlap) -> Booking:
        size, slot = self.index[endpoint].block_size, endpoint.slot
        parts = [
            Part(endpoint, chain, keys.exact, int(overlap.cached[row, slot]) // size, overlap.expected[row, slot])
            for row, chain in enumerate(keys.at(size)[:MAX_PARTS])
        ]
        if rest := keys.length - sum(part.chain.tokens for part in parts):
            keyless = Chain(np.empty((0, 2), np.uint64), size, rest)
            parts.append(Part(endpoint, keyless, False, 0, overlap.expected[MAX_PARTS:, slot].sum()))
        self.failures.picked(endpoint)
        return self.ledger.book(endpoint, parts)

    def _remember(self, part: Part) -> None:
        self.index[part.endpoint].remember(part.chain, part.confirmed)
