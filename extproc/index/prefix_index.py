"""The index of the whole pool: a prompt's keys, and how much of it each endpoint holds."""

import functools

import numpy as np

from extproc.index.cache import EndpointCache
from extproc.index.holders import Holders
from extproc.index.keys import BlockHasher
from extproc.types import BlockKeys, Clock, Endpoint, Overlap, Prompt, RequestKeys

BYTES_PER_ENTRY = 100  # Both tables together, at their emptiest after growing.


class Index:
    def __init__(self, secret: bytes, clock: Clock, max_bytes: int = 2**30) -> None:
        self._keyer = BlockHasher(secret)
        self._unsalted = functools.lru_cache(64)(self._keyer.root)
        self._holders = Holders()
        self._clock = clock
        self._max_entries = max_bytes // BYTES_PER_ENTRY
        self._caches: dict[Endpoint, EndpointCache] = {}
        self._block_sizes = np.zeros(0, np.intp)  # By slot; 0 for a free one.
        self._distinct_sizes: set[int] = set()
        self.dropped = 0  # Entries given up to stay within `max_bytes`.

    def __getitem__(self, endpoint: Endpoint) -> EndpointCache:
        return self._caches[endpoint]

    @property
    def nbytes(self) -> int:
        return self._holders.nbytes + sum(cache.blocks.nbytes + cache.history.nbytes for cache in self._caches.values())

    def add(self, endpoint: Endpoint) -> None:
        self._caches[endpoint] = EndpointCache(endpoint.slot, self._keyer, self._holders, self._clock)
        self._block_sizes = np.pad(self._block_sizes, (0, max(endpoint.slot + 1 - len(self._block_sizes), 0)))
        self.changed(endpoint)

    def remove(self, endpoint: Endpoint) -> None:
        self._caches.pop(endpoint).trim(0)
        self._set_block_size(endpoint, 0)

    def changed(self, endpoint: Endpoint) -> None:
        """Call after writing to an endpoint's cache, which may have learned its block size."""
        self._set_block_size(endpoint, self._caches[endpoint].block_size)

    def has_adapter(self, name: str) -> bool:
        root = self._keyer.root(name, None)
        return any(root in cache.adapters for cache in self._caches.values())

    def digest(self, session: str) -> int:
        return int.from_bytes(self._keyer.root(None, session, "session")[:8])

    def keys(self, prompt: Prompt, adapter: str | None) -> RequestKeys:
        space = "bytes" if prompt.source == "approximate" else "tokens"
        root = self._keyer.root(adapter, prompt.salt, space) if prompt.salt else self._unsalted(adapter, None, space)
        sequences = prompt.sequences
        return RequestKeys(
            prompt, lambda size: [BlockKeys(self._keyer.extend(root, s, size), size, len(s)) for s in sequences]
        )

    def overlap(self, keys: RequestKeys) -> Overlap:
        width = len(self._block_sizes)
        tokens = np.zeros((2, keys.count, width))
        for size in self._distinct_sizes:
            scale = size if len(self._distinct_sizes) == 1 else size * (self._block_sizes == size)
            for row, chain in enumerate(keys.at(size)):
                tokens[:, row] += scale * self._holders.depths(chain.array()[: chain.reusable], width)
        return Overlap(tokens[0], tokens[1])

    def resident(self, endpoint: Endpoint, chain: BlockKeys) -> int:
        """Leading blocks of the chain that events place on the endpoint's GPU, the last one included."""
        return int(self._holders.depths(chain.array(), len(self._block_sizes))[0, endpoint.slot])

    def maintain(self) -> None:
        """Expire old history and keep within the memory limit. To be called about once a second."""
        for cache in self._caches.values():
            cache.expire()
        if (entries := self._entries()) > self._max_entries:
            for cache in self._caches.values():
                cache.trim(0.95 * self._max_entries / entries)
            self.dropped += entries - self._entries()

    def _entries(self) -> int:
        return sum(map(len, self._caches.values()))

    def _set_block_size(self, endpoint: Endpoint, size: int) -> None:
        if self._block_sizes[endpoint.slot] != size:
            self._block_sizes[endpoint.slot] = size
            self._distinct_sizes = set(self._block_sizes.tolist()) - {0}
