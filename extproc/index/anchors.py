"""Joins blocks with an unknown parent to a prompt in flight.

An engine announces its hot system prompt once. If that was before our time, every later block hangs from a parent
that we never saw. But we routed the prompts that make those blocks, so where an event's tokens continue exactly one
of their chains, we know the parent's state. Its ancestors must be there too; they are inferred, and go with it.
"""

from collections.abc import Sequence

import numpy as np

from extproc.index.events import BlockStored
from extproc.index.holders import GPU, INFERRED, Holders
from extproc.index.keys import BlockHasher
from extproc.index.table import Table
from extproc.types import BlockKeys, Words, keys_of

_MOST_PLACES = 8  # A block that fits in more places than this is too common to tell anything.
_MOST_KEYS = 2**18


class Anchors:
    def __init__(self, slot: int, keyer: BlockHasher, holders: Holders) -> None:
        self._slot, self._keyer, self._holders = slot, keyer, holders
        self.ancestors: dict[int, Words] = {}  # By the anchor's name.
        self._uses = Table(np.uint32)
        self._total = 0

    def find(self, event: BlockStored, prompts: Sequence[BlockKeys]) -> Words | None:
        """The states of the chain up to and including the event's parent, if only one chain leads to the event."""
        size, blocks = event.block_size, len(event.hashes) if event.opaque_from is None else event.opaque_from
        found: dict[bytes, Words] = {}
        for chain in prompts:
            if not blocks or chain.block_size != size or len(chain.states) < 2:
                continue
            onward = self._keyer.step(chain.states[:-1], event.tokens[:size])
            places = np.flatnonzero((onward == chain.states[1:]).all(axis=1))
            if len(places) > _MOST_PLACES:
                return None
            for place in places.tolist():
                rest = chain.states[place + 1 : place + 1 + blocks]
                parent = chain.states[place].tobytes()
                if np.array_equal(self._keyer.extend(parent, event.tokens[: len(rest) * size], size), rest):
                    found[parent] = chain.states[: place + 1]
        # A block that events have named cannot be this parent, which they have not.
        unnamed = [each for each in found.values() if not self._holders.flags(keys_of(each[-1:]), self._slot)[0] & GPU]
        return unnamed[0] if len(unnamed) == 1 else None

    def add(self, name: int, ancestors: Words) -> None:
        self.drop([name])
        self.ancestors[name] = ancestors
        self._count(ancestors, 1)
        while self._total > _MOST_KEYS:
            self.drop([next(iter(self.ancestors))])

    def drop(self, names: Sequence[int]) -> None:
        for name in self.ancestors.keys() & names:
            self._count(self.ancestors.pop(name), -1)

    def _count(self, keys: Words, change: int) -> None:
        self._total += change * len(keys)
        places, before = self._uses.read(keys)
        after = (before.astype(np.int64) + change).astype(np.uint32)
        self._uses.write(keys, places, after, after > 0)
        self._holders.assign(keys[(before == 0) | (after == 0)], self._slot, INFERRED, INFERRED if change > 0 else 0)
