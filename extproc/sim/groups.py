"""The kinds of KV cache group, and which blocks of a prompt each kind needs."""

import functools
import re
from dataclasses import dataclass
from typing import Self

# vLLM's name for each kind, as events carry it.
SPEC_KINDS = {
    "full": "full_attention",
    "mla": "mla_attention",
    "window": "sliding_window",
    "chunked": "chunked_local_attention",
    "mamba": "mamba",
}


@dataclass(frozen=True)
class Group:
    """Layers of a model that share their blocks. Every group has its own copy of each block that it caches."""

    kind: str
    span: int = 0  # The tokens in a window or a chunk.

    @classmethod
    @functools.cache
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"full|mla|mamba|(window|chunked):[1-9][0-9]*", text):
            raise ValueError(f"A cache group is full, mla, window:TOKENS, chunked:TOKENS or mamba, not {text!r}.")
        kind, _, span = text.partition(":")
        return cls(kind, int(span or 0))

    @property
    def needs_all(self) -> bool:
        """Whether each token attends to every earlier one."""
        return self.kind in ("full", "mla")

    @property
    def sparse(self) -> bool:
        """Whether the group caches only the blocks that the retention interval selects."""
        return self.kind in ("window", "mamba")

    def first_needed(self, computed: int) -> int:
        """The position of the earliest token that the group reads once this many tokens are computed."""
        match self.kind:
            case "window":
                return max(computed - self.span + 1, 0)
            case "chunked":
                return computed - computed % self.span
            case "mamba":
                return max(computed - 1, 0)
        return 0
