"""Encodes text to token ids.

Each turn of a conversation sends all the earlier turns again. So a long text is cut into pieces, and only the pieces
that have not been seen lately are encoded. `chunks` explains why that gives the same ids as encoding the whole text.
"""

import json
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from extproc.prompts.chunks import CHUNK_CHARACTERS, can_cut, cut
from extproc.prompts.errors import MAX_PIECE_BYTES, MAX_TOKENS, too_large
from extproc.types import Tokens

# This holds about eight million tokens of English.
CACHE_BYTES = 70_000_000
# Besides its text and ids, an entry costs this much in tuples, array headers and the cache's own dictionaries.
_ENTRY_OVERHEAD_BYTES = 500
_MAX_CACHED_CHARACTERS = 3 * CHUNK_CHARACTERS
# Some tokenizers treat the start of a text specially, for example by adding a space. To prevent that in the middle of
# a text, each piece but the first is encoded with this prefix, whose ids are then dropped.
_DUMMY_PREFIX = "a"
_SELF_TEST_TEXT = "It's a  test of 1234 cuts:\n\n    x = f(a b)\tcafé or e\u0301 and 東京 to Z end. I'll go on "


_PieceKey = tuple[str, bool, str | None]  # A piece, whether it begins its text, and the cache salt.


class _PieceCache:
    """The ids of the pieces that were used most recently, up to a size in bytes. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[_PieceKey, tuple[Tokens, int]] = OrderedDict()  # Each has its size in bytes.
        self._free_bytes = max_bytes
        self._lock = threading.Lock()

    def get(self, key: _PieceKey) -> Tokens | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
            return None

    def put(self, key: _PieceKey, ids: Tokens) -> None:
        size = sum(map(sys.getsizeof, key)) + ids.nbytes + _ENTRY_OVERHEAD_BYTES
        with self._lock:
            if key not in self._entries:
                self._entries[key] = (ids, size)
                self._free_bytes -= size
            while self._free_bytes < 0:
                _, (_, size) = self._entries.popitem(last=False)
                self._free_bytes += size


class Encoder:
    """One tokenizer and its cache of pieces. Threads may share it.

    The compiled tokenizer is immutable and releases the GIL, so threads encode in parallel. Only the cache is locked.
    """

    def __init__(self, spec: dict[str, Any], cache_bytes: int = CACHE_BYTES) -> None:
        """`spec` is in the format of tokenizer.json."""
        self._tokenizer = Tokenizer.from_str(json.dumps(spec)).compile()
        self._cache = _PieceCache(cache_bytes)

        # Find the special tokens, such as BOS, that the post-processor puts around a text. Callers add them, so that
        # they can truncate the text first.
        bare = self.encode_whole(_DUMMY_PREFIX).tolist()
        wrapped = self._tokenizer.encode(_DUMMY_PREFIX).ids
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        self.special_before = np.array(wrapped[:start], np.uint32)
        self.special_after = np.array(wrapped[start + len(bare) :], np.uint32)
        self._dummy_prefix_tokens = len(bare)

        self.can_cut = can_cut(spec) and self._passes_self_test()

    def encode(self, text: str, salt: str | None = None) -> Tokens:
        """The ids of the text alone, with no special tokens added.

        `salt` does not change the ids. It separates cache entries, so that timing cannot tell one tenant what another
        has sent.
        """
        if self.can_cut and len(text) > CHUNK_CHARACTERS:
            return self.encode_cut(text, salt, CHUNK_CHARACTERS)
        return self.encode_whole(text)

    def encode_whole(self, text: str) -> Tokens:
        # A character takes at most four bytes, so most texts need not be measured.
        if 4 * len(text) > MAX_PIECE_BYTES and len(text.encode(errors="replace")) > MAX_PIECE_BYTES:
            raise too_large("characters with no place to cut them")
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return np.from_dlpack(encoding.ids_dlpack).astype(np.uint32)

    def encode_cut(self, text: str, salt: str | None, size: int) -> Tokens:
        pieces = list(cut(text, size))
        return np.concatenate(collect_within_limit(self._encode_pieces(pieces, salt)))

    def _encode_pieces(self, pieces: list[str], salt: str | None) -> Iterator[Tokens]:
        for number, piece in enumerate(pieces):
            is_first = number == 0
            # The last piece is not worth caching, because it will have grown by the conversation's next turn.
            is_last = number == len(pieces) - 1
            if is_last or len(piece) + len(salt or "") > _MAX_CACHED_CHARACTERS:
                yield self._encode_piece(piece, is_first)
            else:
                yield self._encode_piece_cached(piece, is_first, salt)

    def _encode_piece_cached(self, piece: str, is_first: bool, salt: str | None) -> Tokens:
        key = (piece, is_first, salt)
        ids = self._cache.get(key)
        if ids is None:
            ids = self._encode_piece(piece, is_first)
            self._cache.put(key, ids)
        return ids

    def _encode_piece(self, piece: str, is_first: bool) -> Tokens:
        if is_first:
            return self.encode_whole(piece)
        return self.encode_whole(_DUMMY_PREFIX + piece)[self._dummy_prefix_tokens :]

    def _passes_self_test(self) -> bool:
        """Confirm the verdict of `can_cut` on a text that is cut into the smallest pieces."""
        return np.array_equal(self.encode_cut(_SELF_TEST_TEXT, None, 1), self.encode_whole(_SELF_TEST_TEXT))


def collect_within_limit(sequences: Iterable[Tokens]) -> list[Tokens]:
    """List lazily encoded sequences, and stop as soon as there are too many tokens. Other requests need the thread."""
    collected = []
    tokens = 0
    for ids in sequences:
        tokens += len(ids)
        if tokens > MAX_TOKENS:
            raise too_large("tokens")
        collected.append(ids)
    return collected
