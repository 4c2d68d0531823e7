"""Computes the index's own keys for blocks, from token ids and the index secret.

An engine's block hashes depend on its release, its hash algorithm and a seed, so the index never tries to reproduce
them. It computes a chain of its own, in the same way for the tokens of a request and for the tokens in a KV event:

    state before block 0 = HMAC(key space, adapter, salt)         `root`
    state after block n  = AES-CBC(state before it, its tokens)   `extend`
    key of block n       = 64 bits of the state after it          `extproc.types.keys_of`

A state has 128 bits and depends on everything before it, so two prompts have the same key at a block only if they agree
up to the end of that block. A key is enough to look a block up. Continuing the chain takes the whole state.

The chain is AES-CBC because one call to the cipher then yields the states of all of a prompt's blocks. Without the
secret, nobody can check a guessed prompt against a key, or craft two prompts that collide. Keys are shared through
Redis, so every replica and every release must derive them in exactly this way.
"""

import hmac
import json

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from extproc.types import Tokens, Words

_TOKENS_PER_CIPHER_BLOCK = 4  # AES takes 16 bytes at a time, and a token id has 4.
_PADDING = 0xFFFFFFFF  # No token has this id.


class BlockHasher:
    """Computes chain states, and keyed engine hashes.

    It reuses its cipher contexts, because making one costs more than using it. So it is not thread-safe.
    """

    def __init__(self, secret: bytes) -> None:
        def derive(purpose: bytes) -> bytes:
            return hmac.digest(secret, b"kvpick " + purpose, "sha256")[:16]

        self._root_key = derive(b"root")
        self._base_model_root = self._derive_root(None, None, "tokens")
        self._hash_cipher = Cipher(algorithms.AES(derive(b"name")), modes.ECB()).encryptor()
        self._chain_cipher = Cipher(algorithms.AES(derive(b"chain")), modes.CBC(bytes(16))).encryptor()
        self._last_output = 0  # The last 16 bytes that `_chain_cipher` produced.
        # This cipher has the chain's key but does no chaining itself, so `step` can advance many chains in one call.
        self._step_cipher = Cipher(algorithms.AES(derive(b"chain")), modes.ECB()).encryptor()

    def root(self, adapter: str | None, salt: str | None, space: str = "tokens") -> bytes:
        """The state that a chain starts from. Each `space` has its own keys, so raw bytes cannot match token ids."""
        if adapter is None and salt is None and space == "tokens":
            return self._base_model_root
        return self._derive_root(adapter, salt, space)

    def _derive_root(self, adapter: str | None, salt: str | None, space: str) -> bytes:
        return hmac.digest(self._root_key, json.dumps([space, adapter, salt]).encode(), "sha256")[:16]

    def extend(self, state: bytes, tokens: Tokens, block_size: int) -> Words:
        """Continue a chain from `state`. Returns the state after each whole block of `tokens`, as rows of two words.

        For block sizes that are multiples of four, a state depends only on the tokens before it and not on the size.
        """
        block_count = len(tokens) // block_size
        if not block_count:
            return np.empty((0, 2), np.uint64)
        plaintext = bytearray(_padded(tokens[: block_count * block_size], block_size).data)
        # CBC XORs its previous output into the next input, even across calls. XORing that output in here as well
        # cancels it, which makes `state` the initialization vector without a new cipher context.
        first_input = int.from_bytes(plaintext[:16]) ^ int.from_bytes(state) ^ self._last_output
        plaintext[:16] = first_input.to_bytes(16)
        ciphertext = self._chain_cipher.update(plaintext)
        self._last_output = int.from_bytes(ciphertext[-16:])
        # A block's state is the last 16 bytes of its ciphertext.
        last_of_each = np.frombuffer(ciphertext, "V16").reshape(block_count, -1)[:, -1]
        return last_of_each.copy().view(np.uint64).reshape(-1, 2)

    def step(self, states: Words, blocks: Tokens) -> Words:
        """Extend each of many states by one block. `blocks` has a row of tokens for each state, or one for them all."""
        cipher_blocks = _padded(blocks.ravel(), blocks.shape[1]).view("V16").reshape(len(blocks), -1)
        if len(blocks) != len(states):
            cipher_blocks = cipher_blocks.repeat(len(states), axis=0)
        # numpy is several times faster on flat arrays, so the same cipher block of every chain is put in one row.
        words = states.ravel()
        for plaintext in cipher_blocks.T.copy().view(np.uint64):
            words = np.frombuffer(self._step_cipher.update((words ^ plaintext).tobytes()), np.uint64)
        return words.reshape(-1, 2)

    def with_lookahead(self, keys: Words, lookaheads: Words) -> Words:
        """Keys that also cover the tokens after each block. The cipher keeps those tokens out of what is stored."""
        return self.keyed_hashes(keys ^ lookaheads)

    def keyed_hashes(self, engine_hashes: Words) -> Words:
        """Encrypt engine hashes, so that they can be stored. Anyone could check a guessed prompt against a raw one."""
        plaintext = np.zeros((len(engine_hashes), 2), np.uint64)
        plaintext[:, 0] = engine_hashes
        ciphertext = self._hash_cipher.update(plaintext.tobytes())
        # The low bit is set because zero marks an empty position in a `Table`.
        return np.frombuffer(ciphertext, np.uint64)[::2] | np.uint64(1)


def _padded(tokens: Tokens, block_size: int) -> Tokens:
    """Pad each block of tokens to a whole number of cipher blocks."""
    padding = -block_size % _TOKENS_PER_CIPHER_BLOCK
    if not padding:
        return tokens
    blocks = np.full((len(tokens) // block_size, block_size + padding), _PADDING, np.uint32)
    blocks[:, :block_size] = tokens.reshape(-1, block_size)
    return blocks.ravel()
