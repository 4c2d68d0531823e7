"""Finds the prompts in flight that a new prompt could share unconfirmed blocks with.

Thousands may begin with the same system prompt, so each is filed under its first unconfirmed block, and then in sorted
order, where a prompt's longest shared prefix is with a neighbour.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator

from extproc.load.endpoint import InFlightPrompt
from extproc.types import BlockKeys, RequestKeys


class PendingPrefixes:
    def __init__(self) -> None:
        # By block size and position, then by the key at that position, then by endpoint slot.
        self._files: dict[tuple[int, int], dict[int, dict[int, list[InFlightPrompt]]]] = {}
        self._positions: dict[InFlightPrompt, int] = {}

    def file(self, part: InFlightPrompt) -> None:
        """Call again whenever more of it may have been confirmed."""
        chain, at = part.chain, part.confirmed
        if self._positions.get(part) == at:
            return
        self.remove(part)
        if at < len(chain.keys):
            self._positions[part] = at
            by_slot = self._files.setdefault((chain.block_size, at), {}).setdefault(chain.keys[at], {})
            insort(by_slot.setdefault(part.endpoint.slot, []), part, key=_order)

    def remove(self, part: InFlightPrompt) -> None:
        if (at := self._positions.pop(part, None)) is None:
            return
        place, key, slot = (part.chain.block_size, at), part.chain.keys[at], part.endpoint.slot
        by_key = self._files[place]
        by_key[key][slot].remove(part)
        if not by_key[key][slot]:
            del by_key[key][slot]
        if not by_key[key]:
            del by_key[key]
        if not by_key:
            del self._files[place]

    def shared(self, keys: RequestKeys, row: int) -> Iterator[tuple[int, int]]:
        """Endpoint slots, each with tokens of this prompt of the request that will be there. A slot may repeat."""
        chain: BlockKeys | None = None
        for (block_size, at), by_key in self._files.items():
            if chain is None or chain.block_size != block_size:
                chain = keys.at(block_size)[row]
            if at < chain.reusable and (by_slot := by_key.get(chain.keys[at])):
                for slot, parts in by_slot.items():
                    near = bisect_left(parts, chain.packed, key=_order)
                    tokens = max(chain.shared(part.chain) for part in parts[max(near - 1, 0) : near + 1])
                    yield slot, min(tokens, chain.reusable * block_size)


def _order(part: InFlightPrompt) -> bytes:
    return part.chain.packed
