"""vLLM's prefix cache: which blocks a prompt reuses, which it takes and stores, and the KV events that result.

This module has no I/O and no clock, so a test can replay a recording of a real engine through it.

vLLM preempts a request when decoding runs out of blocks. This cache never has to, because it admits a request only if
it can reserve blocks for the whole output. A reserved block evicts nothing until it is used, so evictions happen at the
same steps as in vLLM.
"""

import math
from collections.abc import Sequence

from extproc.sim.allocation import Allocation
from extproc.sim.groups import Group
from extproc.sim.images import Image
from extproc.sim.pool import BlockPool, BlockRemoved, BlockStored, Event

__all__ = ["Allocation", "BlockCache", "BlockRemoved", "BlockStored", "Event"]


class BlockCache:
    """The prefix cache of one rank. A prompt hits the longest prefix that every cache group can serve."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        *,
        prefix_caching: bool = True,
        groups: Sequence[Group] = (Group("full"),),
        retention_interval: int = 0,
        speculation: str = "off",
    ) -> None:
        self.block_size = block_size
        self.capacity = num_blocks - 1  # vLLM keeps one block as its null block.
        self._prefix_caching = prefix_caching
        self._groups = groups
        self._retention_blocks = retention_interval // block_size
        self._dropped = int(speculation == "eagle")
        self._lookahead = int(speculation == "lookahead")
        self._needs_all = all(group.needs_all for group in groups)
        self._has_mamba = Group("mamba") in groups
        # vLLM asks full attention first, and takes the answer as the place where a prompt leaves the known ones.
        leader = min(groups, key=lambda group: not group.needs_all)
        self._leaders = [index for index, group in enumerate(groups) if group == leader]
        self._pool = BlockPool(self.capacity, len(groups))
        self._reserved = 0

    @property
    def in_use(self) -> int:
        """The number of blocks that running requests hold."""
        return self.capacity - self._pool.available

    @property
    def max_tokens(self) -> int:
        """How many tokens of one request are sure to fit in every group."""
        return self.capacity // len(self._groups) * self.block_size

    def peek(
        self, tokens: Sequence[int], adapter: str | None = None, salt: str | None = None, images: Sequence[Image] = ()
    ) -> int:
        """Return how many tokens of this prompt are cached, without changing the cache."""
        hit, _ = self._look_up(Allocation(list(tokens), adapter, salt, images))
        return hit * self.block_size

    def admit(
        self,
        tokens: Sequence[int],
        adapter: str | None = None,
        salt: str | None = None,
        images: Sequence[Image] = (),
        *,
        max_tokens: int = 1,
    ) -> Allocation | None:
        """Allocate and store a prompt's blocks. If there is no room yet, change nothing and return None."""
        size = self.block_size
        allocation = Allocation(list(tokens), adapter, salt, images)
        hit, known = self._look_up(allocation)
        for group, cached in zip(self._groups, self._pool.cached, strict=True):
            positions = range(self._needed(group, hit).start, hit)
            allocation.blocks.append({position: cached[allocation.hashes[position]][0] for position in positions})
        hits = [block for blocks in allocation.blocks for block in blocks.values()]

        # A repeat of the prompt resumes at `repeat`. With EAGLE, a longer prompt may resume one block later.
        repeat = max((len(tokens) - 1) // size - self._dropped, 0)
        last = max(len(tokens) // size - 1, 0) if self._dropped else repeat
        allocation.checkpoints = [repeat, last, known] if known > hit else [repeat, last]
        # Mamba layers yield a state only at the end of a step, so prefill pauses at the states that are to be kept.
        pauses = sorted({blocks * size for blocks in (known, last) if blocks > hit}) if self._has_mamba else []

        # The last output token is never fed back into the model, so it needs no slot.
        total = self._blocks_for(len(tokens) + max_tokens - 1)
        states = len(pauses) + 1 + total - self._blocks_for(len(tokens))
        needed = sum(states if group.kind == "mamba" else total - hit for group in self._groups)
        # Evictable blocks count as available, but those that this prompt hits cannot be evicted for it.
        if needed > self._pool.available - self._reserved - sum(block.ref_count == 0 for block in hits):
            return None

        self._pool.share(hits)
        allocation.stored = hit
        allocation.cached_tokens = allocation.computed = hit * size
        allocation.reserved = needed
        self._reserved += needed
        for end in (*pauses, len(tokens)):
            self._step(allocation, end)
        return allocation

    def extend(self, allocation: Allocation, token: int) -> None:
        """Append a generated token. The reservation covers `max_tokens - 1` such calls."""
        allocation.tokens.append(token)
        end = len(allocation.tokens)
        if self._needs_all and end % self.block_size > 1:
            allocation.computed = end  # This token neither opens nor fills a block, and full attention frees none.
        else:
            self._hash_full_blocks(allocation)
            self._step(allocation, end)

    def release(self, allocation: Allocation) -> None:
        for blocks in allocation.blocks:
            self._pool.free(list(blocks.values()))
        self._reserved -= allocation.reserved
        allocation.blocks = []
        allocation.reserved = 0

    def reset(self) -> bool:
        """Empty the cache. As in vLLM, this does nothing and returns False while any request is running."""
        if self.in_use:
            return False
        self._pool.clear()
        return True

    def take_events(self) -> list[Event]:
        """Return the events since the last call."""
        events = self._pool.events
        self._pool.events = []
        return events

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def _hash_full_blocks(self, allocation: Allocation) -> None:
        if self._prefix_caching:
            allocation.hash_full_blocks(self.block_size, self._lookahead)

    def _needed(self, group: Group, hit: int) -> range:
        """The positions that a group must hold for a hit of this many blocks. EAGLE checks one more than it reuses."""
        first = group.first_needed(hit * self.block_size) // self.block_size
        return range(first, hit if group.kind == "mamba" else hit + self._dropped)

    def _look_up(self, allocation: Allocation) -> tuple[int, int]:
        """Return how many blocks a prompt hits, and how many it would hit if only the leading groups counted."""
        self._hash_full_blocks(allocation)
        hashes = allocation.hashes
        # The prompt's last token is always computed, because the first output token is sampled from it.
        limit = (len(allocation.tokens) - 1) // self.block_size
        if len(self._groups) == 1:
            limit -= self._dropped  # Only with several groups may EAGLE's extra block hold the last token.
        known = self._longest_hit(hashes, min(limit, len(hashes) - self._dropped), self._leaders)
        if len(self._leaders) == len(self._groups):
            return known, known
        return self._longest_hit(hashes, known, range(len(self._groups))), known

    def _longest_hit(self, hashes: list[bytes], hit: int, indexes: Sequence[int]) -> int:
        """Shorten a hit until each of these groups holds the blocks that it needs."""
        while hit > 0:
            for index in indexes:
                cached = self._pool.cached[index]
                needed = self._needed(self._groups[index], hit)
                missing = next((position for position in needed if hashes[position] not in cached), None)
                if missing is not None:
                    hit -= needed.stop - missing
                    break
            else:
                return hit
        return 0

    def _step(self, allocation: Allocation, end: int) -> None:
        """Compute a request up to token `end`. As in vLLM, all groups free, then all allocate, and then all store."""
        for group, blocks in zip(self._groups, allocation.blocks, strict=True):
            if first := group.first_needed(allocation.computed) // self.block_size:
                self._pool.free([blocks.pop(position) for position in list(blocks) if position < first])

        opened = range(self._blocks_for(allocation.computed), self._blocks_for(end))
        for index, group in enumerate(self._groups):
            positions = opened[-1:] if group.kind == "mamba" else opened
            allocation.blocks[index].update(zip(positions, self._pool.take(index, len(positions)), strict=True))
            allocation.reserved -= len(positions)
            self._reserved -= len(positions)
        allocation.computed = end

        if filled := range(allocation.stored, min(end // self.block_size, len(allocation.hashes))):
            for index in range(len(self._groups)):
                self._store(allocation, index, filled)
            allocation.stored = filled.stop

    def _store(self, allocation: Allocation, index: int, filled: range) -> None:
        """Let other prompts hit the full blocks that a group keeps, and announce them in one event."""
        size = self.block_size
        group = self._groups[index]
        blocks = allocation.blocks[index]
        kept = [position for position in filled if position in blocks]
        if group.sparse:
            kept = [position for position in kept if self._keeps(allocation, group, position)]
        hashes = [allocation.hashes[position] for position in kept]
        self._pool.store([blocks[position] for position in kept], hashes)
        event = BlockStored(
            hashes=hashes,
            parent=allocation.hashes[filled.start - 1] if filled.start else None,
            tokens=allocation.tokens[filled.start * size : filled.stop * size],
            adapter=allocation.adapter,
            extra_keys=allocation.extra_keys(kept, size),
            group=index,
            lookahead=[[allocation.tokens[(position + 1) * size]] for position in kept] if self._lookahead else None,
        )
        self._pool.events.append(event)

    def _keeps(self, allocation: Allocation, group: Group, position: int) -> bool:
        """Whether a hit at one of the request's checkpoints, or at a multiple of the interval, needs this block."""
        hits = allocation.checkpoints
        if interval := self._retention_blocks:
            before = position - position % interval
            hits = [*hits, before or interval, before + interval]
        return any(position in self._needed(group, hit) for hit in hits)
