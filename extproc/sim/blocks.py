"""vLLM's prefix cache: which blocks a prompt reuses, which blocks are evicted for it, and the KV events that result.

This module has no I/O and no clock, so a test can replay a recording of a real engine through it.

It differs from vLLM in one way. vLLM preempts a request when decoding runs out of blocks. This cache never has to,
because it admits a request only if it can reserve blocks for the whole output. A reserved block evicts nothing until it
is used, so evictions happen at the same steps as in vLLM.
"""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class BlockStored:
    hashes: list[bytes]
    parent: bytes | None
    tokens: list[int]
    adapter: str | None
    extra_keys: list[list[str] | None]


@dataclass(frozen=True)
class BlockRemoved:
    hash: bytes


@dataclass(frozen=True)
class AllBlocksCleared:
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(eq=False, slots=True)
class Block:
    hash: bytes | None = None  # A block gets its hash once it is full.
    ref_count: int = 0


@dataclass(eq=False)
class Allocation:
    """The tokens of one running request, and the blocks that hold them."""

    tokens: list[int]
    adapter: str | None = None
    salt: str | None = None
    cached_tokens: int = 0
    reserved: int = 0  # How many more blocks the request may take.
    blocks: list[Block] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # There is one hash for each full block.

    def extra_keys(self, position: int) -> list[str] | None:
        """What an event lists besides a block's tokens: the adapter for every block, and the salt for the first."""
        keys = []
        if self.adapter:
            keys.append(self.adapter)
        if self.salt and position == 0:
            keys.append(self.salt)
        return keys or None


class BlockCache:
    """A fixed number of KV blocks, each of which is empty, in use or evictable.

    A block is in use while a running request refers to it. When the last such request ends, a full block becomes
    evictable and can still be hit, and a partly filled block becomes empty. A request takes empty blocks first, and
    then evicts the block that has been evictable for longest.
    """

    def __init__(self, num_blocks: int, block_size: int, *, prefix_caching: bool = True) -> None:
        self.block_size = block_size
        self.capacity = num_blocks - 1  # vLLM keeps one block as its null block.
        self._prefix_caching = prefix_caching
        self._empty = self.capacity
        self._reserved = 0
        self._evictable: OrderedDict[Block, None] = OrderedDict()
        # As in vLLM, a block that is computed twice is stored twice, so one hash can have several blocks.
        self._by_hash: dict[bytes, list[Block]] = {}
        self._events: list[Event] = []

    @property
    def in_use(self) -> int:
        """The number of blocks that running requests hold."""
        return self.capacity - self._empty - len(self._evictable)

    def peek(self, tokens: Sequence[int], adapter: str | None = None, salt: str | None = None) -> int:
        """Return how many tokens of this prompt are cached, without changing the cache."""
        hits = self._cached_prefix(Allocation(list(tokens), adapter, salt))
        return len(hits) * self.block_size

    def admit(
        self, tokens: Sequence[int], adapter: str | None = None, salt: str | None = None, *, max_tokens: int = 1
    ) -> Allocation | None:
        """Allocate and store a prompt's blocks. If there is no room yet, change nothing and return None."""
        allocation = Allocation(list(tokens), adapter, salt)
        hits = self._cached_prefix(allocation)
        # The last output token is never fed back into the model, so it needs no slot.
        needed = self._blocks_for(len(tokens) + max_tokens - 1) - len(hits)
        available = self.capacity - self.in_use - self._reserved
        # Evictable blocks count as available, but those that this prompt hits cannot be evicted for it.
        evictable_hits = sum(block.ref_count == 0 for block in hits)
        if needed > available - evictable_hits:
            return None

        for block in hits:
            block.ref_count += 1
            self._evictable.pop(block, None)
        allocation.blocks = list(hits)
        allocation.cached_tokens = len(hits) * self.block_size
        allocation.reserved = needed
        self._reserved += needed
        self._allocate_blocks(allocation)
        self._store_full_blocks(allocation, first=len(hits))
        return allocation

    def extend(self, allocation: Allocation, token: int) -> None:
        """Append a generated token. The reservation covers `max_tokens - 1` such calls."""
        allocation.tokens.append(token)
        self._allocate_blocks(allocation)
        self._store_full_blocks(allocation, first=len(allocation.hashes))

    def release(self, allocation: Allocation) -> None:
        # The last block becomes evictable first, so that a prefix is evicted after the blocks that follow it.
        for block in reversed(allocation.blocks):
            block.ref_count -= 1
            if block.hash is None:
                self._empty += 1
            elif block.ref_count == 0:
                self._evictable[block] = None
        self._reserved -= allocation.reserved
        allocation.blocks = []
        allocation.reserved = 0

    def reset(self) -> bool:
        """Empty the cache. As in vLLM, this does nothing and returns False while any request is running."""
        if self.in_use:
            return False
        self._evictable.clear()
        self._by_hash.clear()
        self._empty = self.capacity
        self._events.append(AllBlocksCleared())
        return True

    def take_events(self) -> list[Event]:
        """Return the events since the last call."""
        events = self._events
        self._events = []
        return events

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def _hash_full_blocks(self, allocation: Allocation) -> None:
        if not self._prefix_caching:
            return
        size = self.block_size
        for position in range(len(allocation.hashes), len(allocation.tokens) // size):
            parent = allocation.hashes[-1] if position else None
            tokens = allocation.tokens[position * size : (position + 1) * size]
            # As in vLLM, an adapter and a salt of the same name have the same extra keys but different hashes.
            content = (parent, tokens, allocation.adapter, allocation.salt)
            allocation.hashes.append(hashlib.sha256(repr(content).encode()).digest())

    def _cached_prefix(self, allocation: Allocation) -> list[Block]:
        self._hash_full_blocks(allocation)
        # The prompt's last token is always computed, because the first output token is sampled from it.
        max_hits = (len(allocation.tokens) - 1) // self.block_size
        hits = []
        for block_hash in allocation.hashes[:max_hits]:
            if block_hash not in self._by_hash:
                break
            hits.append(self._by_hash[block_hash][0])
        return hits

    def _allocate_blocks(self, allocation: Allocation) -> None:
        """Turn reserved blocks into real ones until every token has a slot."""
        while len(allocation.blocks) < self._blocks_for(len(allocation.tokens)):
            if self._empty:
                self._empty -= 1
            else:
                self._evict()
            allocation.blocks.append(Block(ref_count=1))
            allocation.reserved -= 1
            self._reserved -= 1

    def _store_full_blocks(self, allocation: Allocation, first: int) -> None:
        """Let other prompts hit the full blocks from position `first` on, and announce them in one event."""
        self._hash_full_blocks(allocation)
        positions = range(first, len(allocation.hashes))
        if not positions:
            return
        for position in positions:
            block = allocation.blocks[position]
            block.hash = allocation.hashes[position]
            self._by_hash.setdefault(block.hash, []).append(block)
        event = BlockStored(
            hashes=allocation.hashes[first:],
            parent=allocation.hashes[first - 1] if first else None,
            tokens=allocation.tokens[first * self.block_size : positions.stop * self.block_size],
            adapter=allocation.adapter,
            extra_keys=[allocation.extra_keys(position) for position in positions],
        )
        self._events.append(event)

    def _evict(self) -> None:
        block, _ = self._evictable.popitem(last=False)
        assert block.hash is not None
        self._by_hash[block.hash].remove(block)
        if not self._by_hash[block.hash]:
            del self._by_hash[block.hash]
        self._events.append(BlockRemoved(block.hash))
