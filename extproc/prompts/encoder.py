"""Text to token ids. The compiled tokenizer is immutable and releases the GIL, so threads share it with no lock."""

import json
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from extproc.values import Tokens


class Encoder:
    def __init__(self, spec: dict[str, Any]) -> None:
        self._tokenizer = Tokenizer.from_str(json.dumps(spec)).compile()
        # What the post-processor puts around a text, found once so that truncation can spare it.
        bare, wrapped = self._tokenizer.encode("a", add_special_tokens=False).ids, self._tokenizer.encode("a").ids
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        self.before = np.array(wrapped[:start], np.uint32)
        self.after = np.array(wrapped[start + len(bare) :], np.uint32)

    def encode(self, text: str) -> Tokens:
        """The ids of the text alone, with no special tokens added."""
        return np.from_dlpack(self._tokenizer.encode(text, add_special_tokens=False).ids_dlpack).astype(np.uint32)
