"""Snapshots in Redis: one hash for each endpoint, with a small `head` that says what its large `body` holds."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from extproc.index.snapshot import Position, Snapshot
from extproc.replication.client import RedisClient
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint

KEPT_SECONDS = 24 * 3600
_KEPT_AFTER_LEAVING = 300  # Long enough for a pod that was only unready for a moment.
_TRANSFER_SECONDS = 5.0
_TRANSFERS_AT_ONCE = 4
# The writer names the head that it judged, so one that stalled in between cannot overwrite what came since.
_REPLACE = """
local head = redis.pcall('HGET', KEYS[1], 'head')
if type(head) == 'table' then redis.call('DEL', KEYS[1]) elseif (head or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'head', ARGV[2], 'body', ARGV[3])
return redis.call('EXPIRE', KEYS[1], ARGV[4])
"""


@dataclass(frozen=True, slots=True)
class Head:
    sealed: bytes  # Different for every write, and empty if nothing is stored.
    position: Position | None  # None if it cannot be read.


class Store:
    def __init__(self, link: RedisClient, metrics: Metrics) -> None:
        self._link, self._metrics = link, metrics
        self._transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)

    async def heads(self, endpoints: Sequence[Endpoint]) -> list[Head]:
        keys, pipeline = list(map(self._key, endpoints)), self._link.redis.pipeline(transaction=False)
        for key in keys:
            pipeline.hget(key, "head")
        replies = await self._link.call(pipeline.execute(raise_on_error=False))
        sealed = [reply if isinstance(reply, bytes) else b"" for reply in replies]
        return [Head(each, self._link.seal.open(each, key, Position)) for each, key in zip(sealed, keys, strict=True)]

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        key = self._key(endpoint)
        async with self._transfers:
            sealed = await self._link.call(self._link.redis.hget(key, "body"), _TRANSFER_SECONDS)
        snapshot = self._link.seal.open(sealed, key, Snapshot)
        if sealed and snapshot is None:
            self._metrics.sharing_errors.inc()
            await self._link.call(self._link.redis.delete(key))  # So that a good one is written in its place.
        return snapshot

    async def replace(self, endpoint: Endpoint, old: Head, snapshot: Snapshot) -> Head | None:
        """Returns the new head, or None if another replica wrote first."""
        key, seal = self._key(endpoint), self._link.seal
        head, body = seal.close(snapshot.position, key), seal.close(snapshot, key)
        call = self._link.redis.eval(_REPLACE, 1, key, old.sealed, head, body, KEPT_SECONDS)
        return Head(head, snapshot.position) if await self._link.call(call, _TRANSFER_SECONDS) else None

    async def keep(self, endpoint: Endpoint) -> None:
        await self._link.call(self._link.redis.expire(self._key(endpoint), KEPT_SECONDS))

    async def retire(self, endpoint: Endpoint) -> None:
        await self._link.call(self._link.redis.expire(self._key(endpoint), _KEPT_AFTER_LEAVING))

    def _key(self, endpoint: Endpoint) -> str:
        return f"{self._link.prefix}snapshot:{endpoint.address}:{endpoint.spec.uid}"
