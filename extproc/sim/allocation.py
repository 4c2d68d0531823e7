"""One request as the prefix cache sees it: its tokens, their block hashes, and the blocks that it holds."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from extproc.sim.images import Image
from extproc.sim.pool import Block, ExtraKeys


@dataclass(eq=False)
class Allocation:
    tokens: list[int]
    adapter: str | None = None
    salt: str | None = None
    images: Sequence[Image] = ()
    cached_tokens: int = 0
    computed: int = 0  # How many tokens have a slot in every group.
    stored: int = 0  # How many leading blocks were hit or have been announced.
    reserved: int = 0  # How many more blocks the request may take.
    checkpoints: list[int] = field(default_factory=list)  # Sparse groups keep what hits of these many blocks need.
    blocks: list[dict[int, Block]] = field(default_factory=list)  # Each group has its blocks by position, in order.
    hashes: list[bytes] = field(default_factory=list)  # There is one hash for each full block.

    def hash_full_blocks(self, size: int, lookahead: int) -> None:
        """Hash the blocks that have become full. Each hash also covers the next `lookahead` tokens."""
        parent = self.hashes[-1] if self.hashes else None
        for position in range(len(self.hashes), (len(self.tokens) - lookahead) // size):
            tokens = self.tokens[position * size : (position + 1) * size + lookahead]
            # As in vLLM, an adapter and a salt of the same name have the same extra keys but different hashes.
            content: tuple[object, ...] = (parent, tokens, self.adapter, self.salt)
            if self.images:
                content += tuple(self._image_keys(position, size))
            parent = hashlib.sha256(repr(content).encode()).digest()
            self.hashes.append(parent)

    def extra_keys(self, positions: list[int], size: int) -> list[ExtraKeys | None]:
        """What an event lists besides each block's tokens: the adapter, its images, and the salt for the first."""
        if not (self.adapter or self.images or self.salt):
            return [None] * len(positions)
        return [self._block_keys(position, size) for position in positions]

    def _block_keys(self, position: int, size: int) -> ExtraKeys | None:
        keys: ExtraKeys = []
        if self.adapter:
            keys.append(self.adapter)
        if self.images:
            keys += self._image_keys(position, size)
        if self.salt and position == 0:
            keys.append(self.salt)
        return keys or None

    def _image_keys(self, position: int, size: int) -> ExtraKeys:
        start = position * size
        return [
            [image.hash, image.offset - start] for image in self.images if -image.length < image.offset - start < size
        ]
