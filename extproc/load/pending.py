"""Finds prompts in flight that share a prefix with a new prompt, before KV events have announced that prefix."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from extproc.index.prefix_index import Index
from extproc.load.endpoint import InFlightPrompt
from extproc.types import BlockKeys, RequestKeys

_BySlot = dict[int, list[InFlightPrompt]]


class PendingPrefixes:
    """Lists each prompt in flight under the key of its first unconfirmed block.

    Thousands of prompts may begin with the same cached system prompt, so listing them by their first block would make
    a lookup visit them all. Under one key they are sorted, so the longest shared prefix is with a neighbour.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        # The outer key is a block size and a position. The next is the block key at that position.
        self._prompts: dict[tuple[int, int], dict[int, _BySlot]] = {}
        self._positions: dict[InFlightPrompt, int] = {}

    def update(self, prompt: InFlightPrompt) -> None:
        """Add the prompt, or move it if more of its blocks have been confirmed."""
        blocks = prompt.blocks
        position = prompt.confirmed
        if self._positions.get(prompt) == position:
            return
        self.remove(prompt)
        if position < len(blocks.keys):
            self._positions[prompt] = position
            by_key = self._prompts.setdefault((blocks.block_size, position), {})
            by_slot = by_key.setdefault(blocks.keys[position], {})
            insort(by_slot.setdefault(prompt.endpoint.slot, []), prompt, key=_sort_key)

    def remove(self, prompt: InFlightPrompt) -> None:
        position = self._positions.pop(prompt, None)
        if position is None:
            return
        place = (prompt.blocks.block_size, position)
        key = prompt.blocks.keys[position]
        slot = prompt.endpoint.slot
        by_key = self._prompts[place]
        by_key[key][slot].remove(prompt)
        if not by_key[key][slot]:
            del by_key[key][slot]
        if not by_key[key]:
            del by_key[key]
        if not by_key:
            del self._prompts[place]

    def shared(self, keys: RequestKeys, row: int) -> Iterator[tuple[int, int]]:
        """Yields slots, each with how many tokens of the request's prompt `row` will be there. A slot may repeat."""
        blocks: BlockKeys | None = None
        for (block_size, position), by_key in self._prompts.items():
            if blocks is None or blocks.block_size != block_size:
                blocks = self._index.block_keys(keys, block_size)[row]
            if position < blocks.reusable and (by_slot := by_key.get(blocks.keys[position])):
                for slot, prompts in by_slot.items():
                    near = bisect_left(prompts, blocks.packed, key=_sort_key)
                    tokens = max(blocks.shared(prompt.blocks) for prompt in prompts[max(near - 1, 0) : near + 1])
                    yield slot, min(tokens, blocks.reusable * block_size)


def _sort_key(prompt: InFlightPrompt) -> bytes:
    return prompt.blocks.packed
