"""Works out the parent of an event's blocks when no event announced that parent.

An engine announces a block only when it first caches it. A busy system prompt is never evicted, so if it was cached
before the picker subscribed, the picker never hears of it. Every later event then names a parent hash that is not in
the block table. Without the parent's chain state the new blocks' keys cannot be computed, so they would all be orphans.

But the picker routed the prompts that produce those blocks, and it knows their chains:

    prompt in flight:   A - B - C - D - E
    event:                      ? - D - E      (the parent's hash is unknown, and the tokens are those of D and E)

If the event's tokens continue the prompts in flight at exactly one point, the unknown parent is the block at that
point, here C. It becomes an anchor: it enters the block table as if an event had announced it. Its ancestors, A and B,
must be on the GPU too. Their engine hashes remain unknown, so their eviction cannot be recognized. They are flagged as
INFERRED for as long as the anchor itself stays on the GPU.
"""

from collections.abc import Sequence

import numpy as np

from extproc.index.holders import GPU, INFERRED, Holders
from extproc.index.keys import BlockHasher
from extproc.index.table import Table
from extproc.types import BlockKeys, Tokens, Words, keys_of

_MAX_MATCHES = 8  # A block that occurs more often than this in one prompt is too common to identify a parent.
_MAX_ANCESTORS = 2**18  # Over this total for one endpoint, the oldest anchors lose their ancestors.


class Anchors:
    """Finds one endpoint's anchors, and keeps the INFERRED flag of their ancestors in `Holders` up to date."""

    def __init__(self, slot: int, hasher: BlockHasher, holders: Holders) -> None:
        self._slot = slot
        self._hasher = hasher
        self._holders = holders
        # Maps the keyed engine hash of each anchor to the block keys of its ancestors. The oldest anchor is first.
        self.ancestors: dict[int, Words] = {}
        # Anchors can share ancestors, so this table counts the anchors that descend from each block key.
        self._reference_counts = Table(np.uint32)
        self._ancestor_total = 0

    def find(self, tokens: Tokens, block_size: int, prompts: Sequence[BlockKeys]) -> Words | None:
        """Returns the chain states up to the end of the parent of an event's tokens, or None unless just one fits."""
        block_count = len(tokens) // block_size
        if not block_count:
            return None
        candidates: dict[bytes, Words] = {}  # Keyed by the parent's state, so prompts that share it count once.
        for prompt in prompts:
            if prompt.block_size != block_size or len(prompt.states) < 2:
                continue
            # Try the event's first block after every block of the prompt. It fits where it gives the next state.
            next_states = self._hasher.step(prompt.states[:-1], tokens[None, :block_size])
            matches = np.flatnonzero((next_states == prompt.states[1:]).all(axis=1))
            if len(matches) > _MAX_MATCHES:
                return None
            for parent_index in matches.tolist():
                # The event's other blocks must fit too, as far as the prompt goes. Any beyond that are generated text.
                parent_state = prompt.states[parent_index].tobytes()
                expected = prompt.states[parent_index + 1 : parent_index + 1 + block_count]
                actual = self._hasher.extend(parent_state, tokens[: len(expected) * block_size], block_size)
                if np.array_equal(actual, expected):
                    candidates[parent_state] = prompt.states[: parent_index + 1]
        # A block that events already report on the GPU has another engine hash, so it cannot be this parent.
        unreported = [states for states in candidates.values() if not self._ends_on_gpu(states)]
        return unreported[0] if len(unreported) == 1 else None

    def parent_state(self, tokens: Tokens, block_size: int, prompts: Sequence[BlockKeys]) -> bytes | None:
        """The state before these tokens, for a parent that need not be cached itself.

        A partly filled block comes just before a prompt's last token, so that place is tried first.
        """
        for prompt in prompts:
            if prompt.block_size != block_size or len(tokens) != block_size:
                continue
            for end in (prompt.reusable, len(prompt.states)):
                if end >= 2 and not self._ends_on_gpu(prompt.states[:end]):
                    parent: bytes = prompt.states[end - 2].tobytes()
                    if self._hasher.extend(parent, tokens, block_size)[0, 0] == prompt.states[end - 1, 0]:
                        return parent
        states = self.find(tokens, block_size, prompts)
        return None if states is None else states[-1].tobytes()

    def add(self, keyed_hash: int, ancestors: Words) -> None:
        """Record an anchor, with the block keys of its ancestors."""
        self.drop([keyed_hash])
        self.ancestors[keyed_hash] = ancestors
        self._count_references(ancestors, 1)
        while self._ancestor_total > _MAX_ANCESTORS:
            oldest = next(iter(self.ancestors))
            self.drop([oldest])

    def drop(self, keyed_hashes: Sequence[int]) -> None:
        """Forget those of the given blocks that are anchors, and the ancestors that no other anchor shares."""
        for keyed_hash in self.ancestors.keys() & keyed_hashes:
            self._count_references(self.ancestors.pop(keyed_hash), -1)

    def _ends_on_gpu(self, states: Words) -> bool:
        return bool(self._holders.flags(keys_of(states[-1:]), self._slot)[0] & GPU)

    def _count_references(self, keys: Words, change: int) -> None:
        """Add 1 or -1 to each key's count. A key has the INFERRED flag while its count is above zero."""
        self._ancestor_total += change * len(keys)
        _, before = self._reference_counts.read(keys)
        after = (before.astype(np.int64) + change).astype(np.uint32)
        self._reference_counts.write(keys, after, keep=after > 0)
        flag_changes = (before == 0) | (after == 0)
        self._holders.assign(keys[flag_changes], self._slot, INFERRED, INFERRED if change > 0 else 0)
