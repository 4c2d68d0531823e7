"""The index of the whole pool: it makes a prompt's block keys, and finds how many of them each endpoint holds."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from extproc.index.events import media_mark
from extproc.index.keys import BlockHasher
from extproc.types import BlockKeys, Clock, Endpoint, Overlap, Prompt, RequestKeys

if TYPE_CHECKING:
    from extproc.index.cache import EndpointCache

BYTES_PER_ENTRY = 100  # An entry takes up to 80 bytes in both tables together, and a growing table needs a copy.


class Index:
    """Holds an `EndpointCache` for each endpoint, and the tables of holders that they all keep up to date."""

    def __init__(self, secret: bytes, clock: Clock, max_bytes: int = 2**30) -> None:
        # The tables need numba, which is slow to import and large. Workers import this module and never build an index.
        from extproc.index.cache import EndpointCache
        from extproc.index.holders import Holders
        from extproc.index.hybrids import HybridLookup

        self._hasher = BlockHasher(secret)
        self._unsalted_root = functools.lru_cache(64)(self._hasher.root)
        self._holders = Holders()
        self._group_holders = Holders()
        self._hybrids = HybridLookup(self._hasher, self._holders, self._group_holders)
        self._new_cache = functools.partial(
            EndpointCache, hasher=self._hasher, holders=self._holders, group_holders=self._group_holders, clock=clock
        )
        self._max_entries = max_bytes // BYTES_PER_ENTRY
        self._caches: dict[Endpoint, EndpointCache] = {}
        self._block_sizes = np.zeros(0, np.intp)  # This is indexed by slot, and a free slot has 0.
        self._distinct_sizes: set[int] = set()
        self.dropped = 0  # The number of entries evicted to stay within `max_bytes`.

    def __getitem__(self, endpoint: Endpoint) -> "EndpointCache":
        return self._caches[endpoint]

    @property
    def nbytes(self) -> int:
        return self._holders.nbytes + self._group_holders.nbytes + sum(cache.nbytes for cache in self._caches.values())

    def add(self, endpoint: Endpoint) -> None:
        self._caches[endpoint] = self._new_cache(endpoint.slot)
        self._block_sizes = np.pad(self._block_sizes, (0, max(endpoint.slot + 1 - len(self._block_sizes), 0)))
        self.changed(endpoint)

    def remove(self, endpoint: Endpoint) -> None:
        self._caches.pop(endpoint).trim(0)
        self._set_block_size(endpoint, 0)
        self._hybrids.set_layout(endpoint.slot, None)

    def changed(self, endpoint: Endpoint) -> None:
        """Call this after writing to an endpoint's cache, because the write may have changed its layout."""
        layout = self._caches[endpoint].layout
        self._set_block_size(endpoint, layout.unit)
        self._hybrids.set_layout(endpoint.slot, layout)

    def has_adapter(self, name: str) -> bool:
        """Whether any endpoint's events have named this LoRA adapter."""
        root = self._hasher.root(name, None)
        return any(root in cache.adapters for cache in self._caches.values())

    def session_digest(self, session: str) -> int:
        """A keyed hash of a session header, so that its value is never stored or shared."""
        return int.from_bytes(self._hasher.root(None, session, "session")[:8])

    def request_keys(self, prompt: Prompt, adapter: str | None) -> RequestKeys:
        space = "bytes" if prompt.source == "approximate" else "tokens"
        # Salts are not cached, because clients choose them and they must not stay in memory.
        root_of = self._hasher.root if prompt.salt else self._unsalted_root
        root = root_of(adapter, prompt.salt or None, space)
        sequences = prompt.sequences
        if prompt.media:
            sequences = [sequences[0].copy()]
            for position, item_hash in prompt.media:
                sequences[0][position] = media_mark(item_hash)
        return RequestKeys(root, sequences, prompt.length, prompt.exact, prompt.reads_cache)

    def block_keys(self, keys: RequestKeys, block_size: int) -> list[BlockKeys]:
        """The keys of each prompt of the request at this block size. They are made once, and kept in `keys`."""
        if block_size not in keys.by_block_size:
            keys.by_block_size[block_size] = [
                BlockKeys(self._hasher.extend(keys.root, tokens, block_size), block_size, len(tokens))
                for tokens in keys.sequences
            ]
        return keys.by_block_size[block_size]

    def overlap(self, keys: RequestKeys) -> Overlap:
        """How much of each prompt each endpoint holds, by its events and by routing history."""
        width = len(self._block_sizes)
        tokens = np.zeros((2, len(keys.sequences), width))
        for size in self._distinct_sizes:
            # In a pool with several block sizes, each endpoint is credited only at its own.
            scale = size if len(self._distinct_sizes) == 1 else size * (self._block_sizes == size)
            for row, blocks in enumerate(self.block_keys(keys, size)):
                tokens[:, row] += scale * self._holders.depths(blocks.array()[: blocks.reusable], width)
        overlap = Overlap(tokens[0], tokens[1])
        if self._hybrids.in_use:
            self._hybrids.correct(overlap, keys, self.block_keys)
        return overlap

    def resident(self, endpoint: Endpoint, blocks: BlockKeys) -> int:
        """The number of leading blocks that events place on the endpoint's GPU, counting the prompt's last block."""
        if not self._caches[endpoint].layout.is_plain:
            return self._hybrids.computed(endpoint.slot, blocks)
        return int(self._holders.depths(blocks.array(), len(self._block_sizes))[0, endpoint.slot])

    def maintain(self) -> None:
        """Expire old history and keep within the memory limit. Call this about once a second."""
        for cache in self._caches.values():
            cache.expire()
        entries = self._entries()
        if entries > self._max_entries:
            for cache in self._caches.values():
                cache.trim(0.95 * self._max_entries / entries)
            self.dropped += entries - self._entries()

    def _entries(self) -> int:
        return sum(map(len, self._caches.values()))

    def _set_block_size(self, endpoint: Endpoint, size: int) -> None:
        if self._block_sizes[endpoint.slot] != size:
            self._block_sizes[endpoint.slot] = size
            self._distinct_sizes = set(self._block_sizes.tolist()) - {0}
