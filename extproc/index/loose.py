"""Blocks that only their prompt can place, and that were announced before we heard of that prompt.

They are the blocks of a window-only model, and partly filled blocks. Both come just before a prompt's last token.
Another replica's message about a request usually reaches us before the engine's events do. When it does not, the blocks
wait here for a moment.
"""

from collections import deque
from dataclasses import dataclass

from extproc.index.keys import BlockHasher
from extproc.types import BlockKeys, Clock, Tokens, Words

_MAX_STORES = 64
_MAX_TAIL_BLOCKS = 8
_SECONDS = 2.0


@dataclass(slots=True, eq=False)
class _LooseStore:
    keyed_hashes: Words
    tail: Tokens  # The last tokens of the event.
    block_size: int
    stored_at: float


class LooseBlocks:
    """One endpoint's recent stores whose place was a guess."""

    def __init__(self, hasher: BlockHasher, clock: Clock) -> None:
        self._hasher = hasher
        self._clock = clock
        self._stores: deque[_LooseStore] = deque(maxlen=_MAX_STORES)

    def add(self, keyed_hashes: Words, tokens: Tokens, block_size: int) -> None:
        tail = tokens[-_MAX_TAIL_BLOCKS * block_size :].copy()
        self._stores.append(_LooseStore(keyed_hashes, tail, block_size, self._clock()))

    def expire(self) -> None:
        while self._stores and self._clock() - self._stores[0].stored_at > _SECONDS:
            self._stores.popleft()

    def place(self, prompt: BlockKeys, drops_block: bool) -> tuple[Words, Words] | None:
        """Returns the keyed hashes of the blocks that this prompt stored, and their states."""
        self.expire()
        size = prompt.block_size
        for store in self._stores:
            for end in (prompt.reusable, len(prompt.states)):
                blocks = min(len(store.tail) // size, end - 1)
                last = end if drops_block else prompt.reusable
                if store.block_size != size or blocks < 1 or last < len(store.keyed_hashes):
                    continue
                before = prompt.states[end - blocks - 1].tobytes()
                if self._hasher.extend(before, store.tail[-blocks * size :], size)[-1, 0] == prompt.states[end - 1, 0]:
                    self._stores.remove(store)
                    return store.keyed_hashes, prompt.states[last - len(store.keyed_hashes) : last]
        return None
