"""vLLM's prefix cache: which blocks a prompt reuses, which are evicted for it, and the events that say so.

There is no I/O and no clock here, so a benchmark can drive it in virtual time. vLLM preempts a request when decoding
runs out of blocks; this cache sets room aside at admission instead, and evicts for it only when it is used.
"""

import hashlib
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
    hash: bytes | None = None
    users: int = 0


@dataclass(eq=False)
class Lease:
    """One request's hold on the cache."""

    tokens: list[int]
    adapter: str | None = None
    salt: str | None = None
    cached_tokens: int = 0
    reserved: int = 0
    blocks: list[Block] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    def extra_keys(self, position: int) -> list[str] | None:
        return [key for key in (self.adapter, self.salt if position == 0 else None) if key] or None


class BlockCache:
    def __init__(self, num_blocks: int, block_size: int, *, prefix_caching: bool = True) -> None:
        self.block_size = block_size
        self.capacity = num_blocks - 1  # vLLM keeps one block as a placeholder.
        self._prefix_caching = prefix_caching
        self._blank = self.capacity
        self._reserved = 0
        self._evictable: OrderedDict[Block, None] = OrderedDict()
        self._copies: dict[bytes, list[Block]] = {}
        self._events: list[Event] = []

    @property
    def in_use(self) -> int:
        """Blocks held by running requests."""
        return self.capacity - self._blank - len(self._evictable)

    def peek(self, tokens: Sequence[int], adapter: str | None = None, salt: str | None = None) -> int:
        """The cached tokens that this prompt would find now. Changes nothing."""
        return len(self._find(Lease(list(tokens), adapter, salt))) * self.block_size

    def admit(
        self, tokens: Sequence[int], adapter: str | None = None, salt: str | None = None, *, max_tokens: int = 1
    ) -> Lease | None:
        """Pin and store a prompt's blocks, or return None and change nothing if there is no room yet."""
        lease = Lease(list(tokens), adapter, salt)
        found = self._find(lease)
        # The last output token is never fed back, so it needs no slot.
        needed = self._blocks_for(len(tokens) + max_tokens - 1) - len(found)
        revived = sum(block.users == 0 for block in found)
        if needed + revived > self.capacity - self.in_use - self._reserved:
            return None
        for block in found:
            block.users += 1
            self._evictable.pop(block, None)
        lease.blocks = found
        lease.cached_tokens = len(found) * self.block_size
        lease.reserved = needed
        self._reserved += needed
        self._grow(lease, len(found))
        return lease

    def extend(self, lease: Lease, token: int) -> None:
        """Feed one generated token back in: at most `max_tokens - 1` for a lease."""
        lease.tokens.append(token)
        self._grow(lease, len(lease.hashes))

    def release(self, lease: Lease) -> None:
        # Tail first, so that a prefix outlives what follows it.
        for block in reversed(lease.blocks):
            block.users -= 1
            if block.hash is None:
                self._blank += 1
            elif block.users == 0:
                self._evictable[block] = None
        self._reserved -= lease.reserved
        lease.blocks, lease.reserved = [], 0

    def reset(self) -> bool:
        """Forget every block. Refused while any request runs."""
        if self.in_use:
            return False
        self._evictable.clear()
        self._copies.clear()
        self._blank = self.capacity
        self._events.append(AllBlocksCleared())
        return True

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _hash_full_blocks(self, lease: Lease) -> None:
        size = self.block_size
        for position in range(len(lease.hashes), len(lease.tokens) // size if self._prefix_caching else 0):
            parent = lease.hashes[-1] if position else None
            # As in vLLM, an adapter and a salt of the same name look alike in events and yet hash apart.
            content = (parent, lease.tokens[position * size : (position + 1) * size], lease.adapter, lease.salt)
            lease.hashes.append(hashlib.sha256(repr(content).encode()).digest())

    def _find(self, lease: Lease) -> list[Block]:
        self._hash_full_blocks(lease)
        found = []
        # The last token is always computed, since the first output is sampled from it.
        for digest in lease.hashes[: (len(lease.tokens) - 1) // self.block_size]:
            if digest not in self._copies:
                break
            found.append(self._copies[digest][0])
        return found

    def _grow(self, lease: Lease, stored: int) -> None:
        while len(lease.blocks) < self._blocks_for(len(lease.tokens)):
            if self._blank:
                self._blank -= 1
            else:
                self._evict()
            lease.blocks.append(Block(users=1))
            lease.reserved -= 1
            self._reserved -= 1
        self._hash_full_blocks(lease)
        new = range(stored, len(lease.hashes))
        if not new:
            return
        for position in new:
            block = lease.blocks[position]
            block.hash = lease.hashes[position]
            self._copies.setdefault(block.hash, []).append(block)
        parent = lease.hashes[stored - 1] if stored else None
        tokens = lease.tokens[new.start * self.block_size : new.stop * self.block_size]
        extra_keys = [lease.extra_keys(position) for position in new]
        self._events.append(BlockStored(lease.hashes[stored:], parent, tokens, lease.adapter, extra_keys))

    def _evict(self) -> None:
        block, _ = self._evictable.popitem(last=False)
        assert block.hash is not None
        self._copies[block.hash].remove(block)
        if not self._copies[block.hash]:
            del self._copies[block.hash]
        self._events.append(BlockRemoved(block.hash))
