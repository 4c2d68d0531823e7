"""Our own names for blocks, keyed with the index secret.

A chain is AES-CBC over the token ids, begun from the adapter and the salt, so one call names every block of a prompt.
Without the secret nobody can confirm a guessed prompt against a key, or craft two prompts that collide.
"""

import hmac
import json
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from extproc.types import Tokens, Words

_TOKENS_PER_CIPHER_BLOCK = 4
_PADDING = 0xFFFFFFFF  # No token has this id.


class BlockHasher:
    """Not for use from several threads: it keeps one cipher context, since making one costs more than using it."""

    def __init__(self, secret: bytes) -> None:
        def derive(purpose: bytes) -> bytes:
            return hmac.digest(secret, b"kvpick " + purpose, "sha256")[:16]

        self._root_key = derive(b"root")
        self._names = Cipher(algorithms.AES(derive(b"name")), modes.ECB()).encryptor()
        self._chain = Cipher(algorithms.AES(derive(b"chain")), modes.CBC(bytes(16))).encryptor()
        self._carried = 0
        self._step = Cipher(algorithms.AES(derive(b"chain")), modes.ECB()).encryptor()

    def root(self, adapter: str | None, salt: str | None, space: str = "tokens") -> bytes:
        """The state that a chain starts from. Chains in different spaces never meet."""
        return hmac.digest(self._root_key, json.dumps([space, adapter, salt]).encode(), "sha256")[:16]

    def extend(self, state: bytes, tokens: Tokens, block_size: int) -> Words:
        """The 128-bit state after each whole block of `tokens`.

        For block sizes that are multiples of four, a state depends only on the tokens before it and not on the size.
        """
        count = len(tokens) // block_size
        if not count:
            return np.empty((0, 2), np.uint64)
        plain = bytearray(_padded(tokens[: count * block_size], block_size).data)
        # CBC mixes its last output into the next input. Cancel that, and mix in our state instead.
        plain[:16] = (int.from_bytes(plain[:16]) ^ int.from_bytes(state) ^ self._carried).to_bytes(16)
        cipher = self._chain.update(plain)
        self._carried = int.from_bytes(cipher[-16:])
        return np.frombuffer(cipher, np.uint64).reshape(count, -1)[:, -2:].copy()

    def step(self, states: Words, block: Tokens) -> Words:
        """Each of many states, extended by the same one block."""
        for plain in _padded(block, len(block)).view(np.uint64).reshape(-1, 2):
            states = np.frombuffer(self._step.update((states ^ plain).tobytes()), np.uint64).reshape(-1, 2)
        return states

    def names(self, engine_hashes: Sequence[int]) -> Words:
        """Keyed stand-ins for engine hashes, which anyone could recompute from a guessed prompt."""
        plain = np.zeros((len(engine_hashes), 2), np.uint64)
        plain[:, 0] = np.array(engine_hashes, np.uint64)
        return np.frombuffer(self._names.update(plain.tobytes()), np.uint64)[::2] | np.uint64(1)


def _padded(tokens: Tokens, block_size: int) -> Tokens:
    if not (spare := -block_size % _TOKENS_PER_CIPHER_BLOCK):
        return tokens
    blocks = np.full((len(tokens) // block_size, block_size + spare), _PADDING, np.uint32)
    blocks[:, :block_size] = tokens.reshape(-1, block_size)
    return blocks.ravel()
