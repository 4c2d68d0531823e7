"""The connection to Redis: where our keys live, a deadline on every call, and errors put into words."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

import redis.asyncio
import redis.exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from extproc.replication.seal import Envelope
from extproc.settings import Settings, SettingsError

T = TypeVar("T")
FORMAT_VERSION = 1
DEADLINE_SECONDS = 1.0


class RedisError(Exception):
    """The message gives the cause and its remedy, and never a password."""


class RedisClient:
    def __init__(self, settings: Settings, pool: str) -> None:
        assert settings.redis_url
        assert settings.index_secret
        self.seal = Envelope(settings.index_secret.encode())
        self.prefix = f"kvpick:v{FORMAT_VERSION}:{pool}:{self.seal.fingerprint}:"
        try:
            client: Any = redis.asyncio.Redis.from_url(
                settings.redis_url,
                password=settings.redis_password,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=None,  # Each call has a deadline of its own.
                max_connections=64,
            )
            client.connection_pool.make_connection()  # Refuses unknown options now and not at the first call.
        except (ValueError, TypeError, redis.exceptions.RedisError):
            # The library's message may quote the URL.
            raise SettingsError(
                "--redis-url must look like redis://[USER:PASSWORD@]HOST:PORT/DB, or rediss://"
            ) from None
        self.redis = client
        options = self.redis.connection_pool.connection_kwargs
        self.where = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"

    async def close(self) -> None:
        await self.redis.aclose()

    async def probe(self) -> None:
        """Do each kind of thing that sharing does, on a key of no importance. Raises LinkError."""
        key, subscription = f"{self.prefix}probe", self.redis.pubsub()
        await self.call(self.redis.hget(key, "head"))
        await self.call(self.redis.eval("redis.call('HSET', KEYS[1], 'head', '') redis.call('DEL', KEYS[1])", 1, key))
        await self.call(self.redis.publish(key, ""))
        try:
            await self.call(subscription.subscribe(key))
            await self.call(subscription.get_message(timeout=None))
        finally:
            await subscription.aclose()

    async def call(self, call: Awaitable[T], seconds: float = DEADLINE_SECONDS) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await call
        except (redis.exceptions.RedisError, OSError) as error:
            raise RedisError(f"Redis at {self.where} {_cause(error)}") from None


def _cause(error: Exception) -> str:
    if isinstance(error, redis.exceptions.AuthenticationError):
        return "refuses our password. Mend --redis-url or --redis-password."
    if isinstance(error, redis.exceptions.NoPermissionError):
        return "denies a command. Allow this user the keys and channels kvpick:* and scripts."
    if isinstance(error, redis.exceptions.OutOfMemoryError) or "OOM" in str(error):
        return "is full. Raise its maxmemory to 64 bytes for each block of the fleet's caches."
    if isinstance(error, TimeoutError | redis.exceptions.TimeoutError):
        return "does not answer in time. See that it runs and that the network lets the picker reach it."
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "has a certificate that we do not trust. Add ?ssl_ca_certs=FILE to --redis-url."
    if isinstance(error, redis.exceptions.ConnectionError | OSError):
        return "cannot be reached. See that it runs and that --redis-url is right."
    if isinstance(error, redis.exceptions.InvalidResponse):
        return "does not answer as Redis does. Mend the port in --redis-url."
    return f"refuses a command ({type(error).__name__}). It must be a writable primary, not in cluster mode."
