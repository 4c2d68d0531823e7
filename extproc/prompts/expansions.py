"""Remembers what the engine made of each image or other media item, so that it need be asked only once.

The chat template prints one placeholder token for an item. The engine replaces that with the item's tokens, and hashes
the item's content. Comparing our ids with the engine's shows both the placeholder and its replacement. They are kept
only if they reproduce the engine's ids exactly.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cachetools import TTLCache

from extproc.types import Tokens

_MAX_BYTES = 32 * 2**20
_ENTRY_OVERHEAD_BYTES = 800
_SECONDS = 600.0  # What a URL leads to can change.
_MAX_WRAPPING_TOKENS = 16  # Some models put a few ordinary tokens after an item's own.
_TOKENS_TO_COMPARE = 8

Media = list[tuple[int, str]]  # The position of each item, and the engine's hash of it.


@dataclass(frozen=True, slots=True)
class RenderedItem:
    """One item in the answer of the engine's render route."""

    key: str  # This identifies the item's content, and the request's options that affect it.
    item_hash: str
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class _Expansion:
    placeholder: int
    ids: Tokens
    offset: int  # Where the item's own tokens begin in `ids`.
    item_hash: str
    # Ordinary tokens around an item can merge with the text beside them. They then hold only between these two tokens.
    neighbours: tuple[int, int] | None


class Expansions:
    """The items that were seen lately, up to a size in bytes. Threads may share it."""

    def __init__(self) -> None:
        self._known: TTLCache[str, _Expansion] = TTLCache(
            _MAX_BYTES, _SECONDS, getsizeof=lambda expansion: expansion.ids.nbytes + _ENTRY_OVERHEAD_BYTES
        )
        self._lock = threading.Lock()

    def expand(self, ours: Tokens, keys: Sequence[str]) -> tuple[Tokens, Media] | None:
        """The engine's ids for a prompt whose items, in their order, have these keys. None if one is unknown."""
        with self._lock:
            expansions = [self._known.get(key) for key in keys]
        return _expand(ours, [each for each in expansions if each]) if all(expansions) else None

    def learn(self, ours: Tokens, theirs: Tokens, items: Sequence[RenderedItem]) -> None:
        """`items` are in the order of the request's messages."""
        expansions = _compare(ours, theirs, items)
        result = _expand(ours, expansions)
        if (
            result
            and np.array_equal(result[0], theirs)
            and result[1] == [(each.offset, each.item_hash) for each in items]
        ):
            with self._lock:
                self._known.update(zip((item.key for item in items), expansions, strict=False))


def _expand(ours: Tokens, expansions: Sequence[_Expansion]) -> tuple[Tokens, Media] | None:
    positions = np.flatnonzero(np.isin(ours, [each.placeholder for each in expansions])).tolist()
    if len(positions) != len(expansions):
        return None  # The text itself has a placeholder, or the template dropped an item.
    pieces = []
    media = []
    start = 0
    length = 0
    for position, expansion in zip(positions, expansions, strict=True):
        if ours[position] != expansion.placeholder or expansion.neighbours not in (None, _neighbours(ours, position)):
            return None
        length += position - start
        media.append((length + expansion.offset, expansion.item_hash))
        pieces += [ours[start:position], expansion.ids]
        length += len(expansion.ids)
        start = position + 1
    return np.concatenate([*pieces, ours[start:]]), media


def _compare(ours: Tokens, theirs: Tokens, items: Sequence[RenderedItem]) -> list[_Expansion]:
    """Walk both sequences from item to item. `_expand` then checks the result."""
    expansions = []
    here = 0
    there = 0
    for item, next_offset in zip(items, [*(each.offset for each in items[1:]), len(theirs)], strict=False):
        common = _common_length(ours[here:], theirs[there : max(item.offset, there)])
        position = here + common
        start = there + common
        if position >= len(ours):
            break
        following = ours[position + 1 : position + 1 + _TOKENS_TO_COMPARE]
        item_end = item.offset + item.length
        ends = range(item_end, max(min(item_end + _MAX_WRAPPING_TOKENS, next_offset), item_end) + 1)
        end = item_end + int(np.argmax([_common_length(following, theirs[each:]) for each in ends]))
        is_wrapped = (start, end) != (item.offset, item_end)
        neighbours = _neighbours(ours, position) if is_wrapped else None
        ids = theirs[start:end].copy()
        expansions.append(_Expansion(int(ours[position]), ids, item.offset - start, item.item_hash, neighbours))
        here = position + 1
        there = end
    return expansions


def _common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def _neighbours(ids: Tokens, position: int) -> tuple[int, int]:
    return int(ids[max(position - 1, 0)]), int(ids[min(position + 1, len(ids) - 1)])
