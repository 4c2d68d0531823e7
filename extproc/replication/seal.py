"""Everything that goes through Redis is encrypted and signed with the index secret.

So a reader of Redis learns nothing, and a damaged or planted value is refused before any of it is parsed.
"""

import functools
import hmac
import itertools
import secrets
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

T = TypeVar("T")
_SALT, _NONCE = 16, 12


class Envelope:
    def __init__(self, secret: bytes) -> None:
        self.fingerprint = hmac.digest(secret, b"kvpick fingerprint", "sha256")[:6].hex()
        # A key for each process and a counter, since a busy pool would send too many messages for random nonces.
        self._cipher = functools.lru_cache(256)(
            lambda salt: AESGCM(hmac.digest(secret, b"kvpick seal" + salt, "sha256"))
        )
        self._salt = secrets.token_bytes(_SALT)
        self._nonces = itertools.count()

    def close(self, value: msgspec.Struct, place: str) -> bytes:
        """`place` is where the value belongs. It will not open anywhere else."""
        nonce = next(self._nonces).to_bytes(_NONCE)
        return (
            self._salt + nonce + self._cipher(self._salt).encrypt(nonce, msgspec.msgpack.encode(value), place.encode())
        )

    def open(self, sealed: bytes | None, place: str, kind: type[T]) -> T | None:
        if not sealed:
            return None
        try:
            nonce, body = sealed[_SALT : _SALT + _NONCE], memoryview(sealed)[_SALT + _NONCE :]
            return msgspec.msgpack.decode(self._cipher(sealed[:_SALT]).decrypt(nonce, body, place.encode()), type=kind)
        except (InvalidTag, ValueError):
            return None
