"""What each endpoint has in its KV cache, or will have soon: the index together with the prompts in flight."""

from collections.abc import Callable, Sequence

import numpy as np

from extproc.index.events import AllBlocksCleared, Event
from extproc.index.prefix_index import Index
from extproc.index.snapshot import Snapshot
from extproc.load.capacity import Capacity
from extproc.load.tracker import LoadTracker
from extproc.types import CacheTraits, Endpoint, Overlap, RequestKeys, Words

_HISTORY_SLACK_SECONDS = 0.25


class CacheView:
    """Looks prompts up in both the index and the tracker, and applies KV events to both, so that they stay in step."""

    def __init__(self, index: Index, tracker: LoadTracker, capacity: Capacity) -> None:
        self._index = index
        self._tracker = tracker
        self._capacity = capacity
        self.on_stored: Callable[[Words], None] | None = None  # It gets the keys of the blocks that events store.

    def overlap(self, keys: RequestKeys) -> Overlap:
        self._tracker.expire(slack=_HISTORY_SLACK_SECONDS)
        overlap = self._index.overlap(keys)
        self._tracker.add_pending_overlap(keys, overlap)
        if not keys.reads_cache:
            overlap.cached[:] = 0
            overlap.expected[:] = 0
            overlap.computed_once = None
        return overlap

    def set_size(self, endpoint: Endpoint, block_size: int, blocks: int, tokens: int | None = None) -> None:
        """Take the cache's size from the engine's metrics. With several groups, a token takes more than one slot."""
        self._index[endpoint].describe(block_size, blocks)
        self._index.changed(endpoint)
        self._capacity.set_cache_size(endpoint, tokens or block_size * blocks)

    def set_traits(self, endpoint: Endpoint, traits: CacheTraits) -> None:
        self._index[endpoint].set_traits(traits)
        self._index.changed(endpoint)

    def apply(self, endpoint: Endpoint, events: Sequence[Event]) -> None:
        """Apply KV events in order, and count down the prefill of the prompts whose blocks they store."""
        cache = self._index[endpoint]
        in_flight = [prompt.blocks for prompt in self._tracker[endpoint].unconfirmed]
        stored = cache.apply(events, in_flight)
        self._index.changed(endpoint)
        self._tracker.confirm(endpoint, stored, cache.block_size)
        if self.on_stored:
            self.on_stored(stored)
        if any(isinstance(event, AllBlocksCleared) for event in events):
            self._tracker.cache_cleared(endpoint)

    def clear(self, endpoint: Endpoint) -> None:
        """Empty the endpoint's index, for an engine that has dropped its cache without sending an event."""
        if len(self._index[endpoint]):
            self.apply(endpoint, [AllBlocksCleared()])

    def restore(self, endpoint: Endpoint, snapshot: Snapshot, unix_time: float) -> None:
        """Replace the endpoint's blocks and history with those of a snapshot."""
        cache = self._index[endpoint]
        cache.restore(snapshot)
        self._index.changed(endpoint)
        cache.merge_history(snapshot, unix_time, False)
        # The snapshot may already cover the events that would have confirmed our prompts in flight.
        in_flight = [prompt.blocks for prompt in self._tracker[endpoint].unconfirmed]
        resident = [blocks.array()[: self._index.resident(endpoint, blocks)] for blocks in in_flight]
        if resident:
            self._tracker.confirm(endpoint, np.concatenate(resident), cache.block_size)
