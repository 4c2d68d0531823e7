"""Text to token ids, encoding only the pieces of a long text that have not been seen lately.

The compiled tokenizer is immutable and releases the GIL, so threads share it with no lock.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from extproc.prompts import limits
from extproc.prompts.chunks import CHUNK_CHARACTERS, can_cut, cut
from extproc.types import Tokens

_CACHED_CHUNKS = 8192  # About 70 MB of English, or eight million tokens.
_LONGEST_CACHED = 3 * CHUNK_CHARACTERS
# Put before each later piece and its ids then dropped, so that whatever a tokenizer does at a text's start is absorbed.
_ANCHOR = "a"
_SELF_TEST = "It's a  test of 1234 cuts:\n\n    x = f(a b)\tcafé or e\u0301 and 東京 to Z end. I'll go on "


class Encoder:
    def __init__(self, spec: dict[str, Any]) -> None:
        self._tokenizer = Tokenizer.from_str(json.dumps(spec)).compile()
        # What the post-processor puts around a text, found once so that truncation can spare it.
        bare, wrapped = self.encode_whole(_ANCHOR).tolist(), self._tokenizer.encode(_ANCHOR).ids
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        self.before = np.array(wrapped[:start], np.uint32)
        self.after = np.array(wrapped[start + len(bare) :], np.uint32)
        self._anchor_ids = len(bare)
        self._cached_piece = functools.lru_cache(_CACHED_CHUNKS)(self._piece)
        self.cuts = can_cut(spec) and np.array_equal(
            self.encode_cut(_SELF_TEST, None, 1), self.encode_whole(_SELF_TEST)
        )

    def encode(self, text: str, salt: str | None = None) -> Tokens:
        """The ids of the text alone, with no special tokens added."""
        if self.cuts and len(text) > CHUNK_CHARACTERS:
            return self.encode_cut(text, salt, CHUNK_CHARACTERS)
        return self.encode_whole(text)

    def encode_whole(self, text: str) -> Tokens:
        if 4 * len(text) > limits.PIECE_BYTES and len(text.encode(errors="replace")) > limits.PIECE_BYTES:
            raise limits.too_large("characters with no place to cut them")
        return np.from_dlpack(self._tokenizer.encode(text, add_special_tokens=False).ids_dlpack).astype(np.uint32)

    def encode_cut(self, text: str, salt: str | None, size: int) -> Tokens:
        return np.concatenate(limits.collect(self._pieces(list(cut(text, size)), salt)))

    def _pieces(self, pieces: list[str], salt: str | None) -> Iterator[Tokens]:
        for number, piece in enumerate(pieces):
            # The last piece will have grown by the next turn.
            lasting = number < len(pieces) - 1 and len(piece) + len(salt or "") <= _LONGEST_CACHED
            yield (self._cached_piece if lasting else self._piece)(piece, number == 0, salt)

    def _piece(self, text: str, first: bool, salt: str | None) -> Tokens:
        """`salt` only parts the cache, so that timing cannot tell one tenant what another has sent."""
        return self.encode_whole(text) if first else self.encode_whole(_ANCHOR + text)[self._anchor_ids :]
