"""Reads and writes snapshots in Redis.

Each endpoint has one hash with two fields. The large `body` is the snapshot. The small `head` is its position in the
engine's events, so that replicas can compare it with their own without fetching the body.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from extproc.index.snapshot import Position, Snapshot
from extproc.replication.client import RedisClient
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint

TTL_SECONDS = 24 * 3600
_TTL_AFTER_LEAVING = 300  # This keeps the snapshot of a pod that was unready for only a moment.
_TRANSFER_SECONDS = 5.0
_CONCURRENT_LOADS = 4
# This is a compare-and-set on the head, so a writer that stalled after reading it cannot overwrite a newer snapshot.
# A key of another type gives an error table, and is replaced.
_REPLACE = """
local head = redis.pcall('HGET', KEYS[1], 'head')
if type(head) == 'table' then redis.call('DEL', KEYS[1]) elseif (head or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'head', ARGV[2], 'body', ARGV[3])
return redis.call('EXPIRE', KEYS[1], ARGV[4])
"""


@dataclass(frozen=True, slots=True)
class Head:
    encrypted: bytes  # It differs for every write, and is empty if nothing is stored.
    position: Position | None  # It is None if the head is absent or cannot be decrypted.


class SnapshotStore:
    """The Redis commands for snapshots. Every method may raise RedisError."""

    def __init__(self, client: RedisClient, metrics: Metrics) -> None:
        self._client = client
        self._metrics = metrics
        self._loads = asyncio.Semaphore(_CONCURRENT_LOADS)

    async def heads(self, endpoints: Sequence[Endpoint]) -> list[Head]:
        keys = [self._key(endpoint) for endpoint in endpoints]
        pipeline = self._client.redis.pipeline(transaction=False)
        for key in keys:
            pipeline.hget(key, "head")
        replies = await self._client.call(pipeline.execute(raise_on_error=False))
        heads = []
        for key, reply in zip(keys, replies, strict=True):
            encrypted = reply if isinstance(reply, bytes) else b""
            heads.append(Head(encrypted, self._client.envelope.decrypt(encrypted, key, Position)))
        return heads

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        key = self._key(endpoint)
        async with self._loads:
            encrypted = await self._client.call(self._client.redis.hget(key, "body"), _TRANSFER_SECONDS)
        snapshot = self._client.envelope.decrypt(encrypted, key, Snapshot)
        if encrypted and snapshot is None:
            self._metrics.sharing_errors.inc()
            # While its head looks good, no replica would replace a damaged body.
            await self._client.call(self._client.redis.delete(key))
        return snapshot

    async def replace(self, endpoint: Endpoint, old: Head, snapshot: Snapshot) -> Head | None:
        """Returns the new head, or None if another replica has written since `old` was read."""
        key = self._key(endpoint)
        head = self._client.envelope.encrypt(snapshot.position, key)
        body = self._client.envelope.encrypt(snapshot, key)
        call = self._client.redis.eval(_REPLACE, 1, key, old.encrypted, head, body, TTL_SECONDS)
        return Head(head, snapshot.position) if await self._client.call(call, _TRANSFER_SECONDS) else None

    async def keep(self, endpoint: Endpoint) -> None:
        await self._client.call(self._client.redis.expire(self._key(endpoint), TTL_SECONDS))

    async def expire_soon(self, endpoint: Endpoint) -> None:
        await self._client.call(self._client.redis.expire(self._key(endpoint), _TTL_AFTER_LEAVING))

    def _key(self, endpoint: Endpoint) -> str:
        return self._client.prefix + snapshot_name(endpoint)


def snapshot_name(endpoint: Endpoint) -> str:
    return f"snapshot:{endpoint.id}:{endpoint.spec.uid}"
