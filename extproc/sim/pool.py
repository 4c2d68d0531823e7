"""The blocks that all cache groups of one rank share, the order of their eviction, and the KV events about them."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

ExtraKeys = list[str | list[str | int]]


@dataclass(frozen=True)
class BlockStored:
    """A range of full blocks. It has the tokens of the whole range, but lists only the blocks that the group kept."""

    hashes: list[bytes]
    parent: bytes | None
    tokens: list[int]
    adapter: str | None
    extra_keys: list[ExtraKeys | None]
    group: int = 0
    lookahead: list[list[int]] | None = None


@dataclass(frozen=True)
class BlockRemoved:
    hash: bytes
    group: int = 0


@dataclass(frozen=True)
class AllBlocksCleared:
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(eq=False, slots=True)
class Block:
    group: int
    hash: bytes | None = None  # A block gets its hash once it is full, if its group keeps it.
    ref_count: int = 1


class BlockPool:
    """A fixed number of KV blocks, each of which is empty, in use or evictable.

    A block is in use while a running request refers to it. When the last such request frees it, a block with a hash
    becomes evictable and can still be hit, and any other becomes empty. A request takes empty blocks first, and then
    evicts the block that has been evictable for longest, whichever group has it.
    """

    def __init__(self, capacity: int, groups: int) -> None:
        self.capacity = capacity
        self.events: list[Event] = []
        # As in vLLM, a block that is computed twice is stored twice, so one hash can have several blocks in a group.
        self.cached: list[dict[bytes, list[Block]]] = [{} for _ in range(groups)]
        self._empty = capacity
        self._evictable: OrderedDict[Block, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self._empty + len(self._evictable)

    def take(self, group: int, count: int) -> list[Block]:
        for _ in range(count - self._empty):
            self._evict()
        self._empty = max(self._empty - count, 0)
        return [Block(group) for _ in range(count)]

    def store(self, blocks: list[Block], hashes: list[bytes]) -> None:
        for block, block_hash in zip(blocks, hashes, strict=True):
            block.hash = block_hash
            self.cached[block.group].setdefault(block_hash, []).append(block)

    def share(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_count += 1
            self._evictable.pop(block, None)

    def free(self, blocks: list[Block]) -> None:
        # The last block becomes evictable first, so that a prefix is evicted after the blocks that follow it.
        for block in reversed(blocks):
            block.ref_count -= 1
            if block.hash is None:
                self._empty += 1
            elif block.ref_count == 0:
                self._evictable[block] = None

    def clear(self) -> None:
        self._evictable.clear()
        for by_hash in self.cached:
            by_hash.clear()
        self._empty = self.capacity
        self.events.append(AllBlocksCleared())

    def _evict(self) -> None:
        block, _ = self._evictable.popitem(last=False)
        assert block.hash is not None
        by_hash = self.cached[block.group]
        by_hash[block.hash].remove(block)
        if not by_hash[block.hash]:
            del by_hash[block.hash]
        self.events.append(BlockRemoved(block.hash, block.group))
