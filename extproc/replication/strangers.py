"""Finds replicas of this pool that have another index secret, and so share nothing with this one."""

import asyncio
import contextlib
from collections.abc import Iterable
from itertools import islice

from extproc.replication.client import RedisClient, RedisError
from extproc.replication.store import snapshot_name
from extproc.telemetry.checks import Checks
from extproc.types import Endpoint

_SECONDS = 2.0
_MAX_COMPARED = 16
_OTHER_SECRET = (
    "Another replica follows these engines with a different index secret, so the two share neither load nor cached "
    "blocks. Give all replicas the same --index-secret. This is normal only while a new secret rolls out."
)


class StrangerCheck:
    """Each secret has a channel of its own, and Redis lists the channels that have a subscriber.

    Unrelated pools may have the same name. So a channel counts only if a snapshot of one of our engines goes with it.
    """

    def __init__(self, client: RedisClient, pool: Iterable[Endpoint], checks: Checks) -> None:
        self._client = client
        self._pool = pool
        self._checks = checks
        checks.report("index-secret", None)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(RedisError):  # The `redis` check reports an outage.
                self._checks.report("index-secret", _OTHER_SECRET if await self._has_stranger() else None)
            await asyncio.sleep(_SECONDS)

    async def _has_stranger(self) -> bool:
        client = self._client
        channels = await client.call(client.redis.pubsub_channels(f"{client.pool_prefix}*:news"))
        prefixes = {channel.removesuffix(b"news") for channel in channels} - {client.prefix.encode()}
        names = [snapshot_name(endpoint).encode() for endpoint in islice(self._pool, _MAX_COMPARED)]
        keys = [prefix + name for prefix in islice(prefixes, _MAX_COMPARED) for name in names]
        return bool(keys and await client.call(client.redis.exists(*keys)))
