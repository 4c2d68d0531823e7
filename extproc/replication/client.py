"""The connection to Redis, and the encryption of everything that goes through it."""

import asyncio
import functools
import hmac
import itertools
import secrets
from collections.abc import Awaitable
from typing import Any, TypeVar

import msgspec
import redis.asyncio
import redis.exceptions
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from extproc.settings import Settings, SettingsError

T = TypeVar("T")

_FORMAT_VERSION = 1
_TIMEOUT_SECONDS = 1.0
_SALT_BYTES = 16
_NONCE_BYTES = 12


class RedisError(Exception):
    """A call to Redis failed. The message gives the cause and its remedy, and never a password."""


class Envelope:
    """Encrypts and authenticates values with the index secret.

    So whoever can read Redis learns nothing, and a damaged or forged value is refused before any of it is parsed.
    """

    def __init__(self, secret: bytes) -> None:
        self.fingerprint = hmac.digest(secret, b"kvpick fingerprint", "sha256")[:6].hex()
        self._cipher = functools.lru_cache(256)(
            lambda salt: AESGCM(hmac.digest(secret, b"kvpick seal" + salt, "sha256"))
        )
        # A busy pool sends too many messages for random nonces. So each process derives a key of its own from a random
        # salt, and counts its nonces.
        self._salt = secrets.token_bytes(_SALT_BYTES)
        self._nonces = itertools.count()

    def encrypt(self, value: msgspec.Struct, name: str) -> bytes:
        """`name` is the Redis key or channel that the value is for. It cannot be decrypted under any other."""
        nonce = next(self._nonces).to_bytes(_NONCE_BYTES)
        body = self._cipher(self._salt).encrypt(nonce, msgspec.msgpack.encode(value), name.encode())
        return self._salt + nonce + body

    def decrypt(self, encrypted: bytes | None, name: str, kind: type[T]) -> T | None:
        """Returns None for a value that is absent, damaged, or not ours."""
        if not encrypted:
            return None
        salt = encrypted[:_SALT_BYTES]
        nonce = encrypted[_SALT_BYTES : _SALT_BYTES + _NONCE_BYTES]
        body = memoryview(encrypted)[_SALT_BYTES + _NONCE_BYTES :]
        try:
            return msgspec.msgpack.decode(self._cipher(salt).decrypt(nonce, body, name.encode()), type=kind)
        except (InvalidTag, ValueError):
            return None


class RedisClient:
    """Knows the prefix of this pool's keys, puts a timeout on every call, and turns errors into plain words."""

    def __init__(self, settings: Settings, pool_id: str) -> None:
        assert settings.redis_url
        assert settings.index_secret
        self.envelope = Envelope(settings.index_secret.encode())
        self.pool_prefix = f"kvpick:v{_FORMAT_VERSION}:{pool_id}:"
        self.prefix = f"{self.pool_prefix}{self.envelope.fingerprint}:"
        try:
            client: Any = redis.asyncio.Redis.from_url(
                settings.redis_url,
                password=settings.redis_password,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=None,  # `call` sets the timeouts.
                max_connections=64,
            )
            client.connection_pool.make_connection()  # This refuses an unknown option now, not at the first call.
        except (ValueError, TypeError, redis.exceptions.RedisError):
            # The library's message may quote the URL, which may hold the password.
            raise SettingsError(
                "--redis-url must look like redis://[USER:PASSWORD@]HOST:PORT/DB, or rediss://"
            ) from None
        self.redis = client
        options = self.redis.connection_pool.connection_kwargs
        self.address = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"

    async def close(self) -> None:
        await self.redis.aclose()

    async def call(self, call: Awaitable[T], seconds: float = _TIMEOUT_SECONDS) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except (redis.exceptions.RedisError, OSError) as error:
            raise RedisError(f"Redis at {self.address} {_describe(error)}") from None

    async def probe(self) -> None:
        """Try each kind of command that replication uses, on a scratch key. Raises RedisError."""
        key = f"{self.prefix}probe"
        await self.call(self.redis.hget(key, "head"))
        await self.call(self.redis.eval("redis.call('HSET', KEYS[1], 'head', '') redis.call('DEL', KEYS[1])", 1, key))
        await self.call(self.redis.publish(key, ""))
        subscription = self.redis.pubsub()
        try:
            await self.call(subscription.subscribe(key))
            await self.call(subscription.get_message(timeout=None))
        finally:
            await subscription.aclose()


def _describe(error: Exception) -> str:
    if isinstance(error, redis.exceptions.AuthenticationError):
        return "refuses our password. Fix --redis-url or --redis-password."
    if isinstance(error, redis.exceptions.NoPermissionError):
        return "denies a command. Allow this user to run scripts, and to use the keys and channels kvpick:*."
    if isinstance(error, redis.exceptions.OutOfMemoryError) or "OOM" in str(error):
        return "is full. Raise its maxmemory to 64 bytes for each KV cache block in the pool."
    if isinstance(error, TimeoutError | redis.exceptions.TimeoutError):
        return "does not answer in time. Check that it runs and that the network lets the picker reach it."
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "has a certificate that we do not trust. Add ?ssl_ca_certs=FILE to --redis-url."
    if isinstance(error, redis.exceptions.ConnectionError | OSError):
        return "cannot be reached. Check that it runs and that --redis-url is right."
    if isinstance(error, redis.exceptions.InvalidResponse):
        return "does not answer as Redis does. Fix the port in --redis-url."
    return f"refuses a command ({type(error).__name__}). It must be a writable primary, not in cluster mode."
