"""Version 1 of the stored format, as docs/replicas.md gives it. It judges the picker, so it shares no code with it."""

import hmac
import os

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

SECRET = "the secret of the recordings"
PREFIX = f"kvpick:v1:-:{hmac.digest(SECRET.encode(), b'kvpick fingerprint', 'sha256')[:6].hex()}:"
NEWS = f"{PREFIX}news"


def snapshot_key(address):
    return f"{PREFIX}snapshot:{address}:"


def seal(value, name):
    salt = os.urandom(16)
    nonce = os.urandom(12)
    return salt + nonce + _cipher(salt).encrypt(nonce, msgspec.msgpack.encode(value), name.encode())


def unseal(sealed, name):
    return msgspec.msgpack.decode(_cipher(sealed[:16]).decrypt(sealed[16:28], sealed[28:], name.encode()))


def _cipher(salt):
    return AESGCM(hmac.digest(SECRET.encode(), b"kvpick seal" + salt, "sha256"))
