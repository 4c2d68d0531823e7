"""The pub/sub channel between the replicas of one pool.

A replica hears its own heartbeat too. When that stops coming, the subscription is dead whatever its socket says.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from extproc.fleet import Fleet
from extproc.replication.client import RedisClient, RedisError
from extproc.replication.load import SharedBookings
from extproc.replication.messages import PeerMessage
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics

_HEARTBEAT_SECONDS = 1.0
_DEAF_SECONDS = 3.0
_RETRY_SECONDS = 0.5
_MEANWHILE = "Until then each replica sees only its own load; cached blocks are still followed exactly."


class Channel:
    def __init__(self, link: RedisClient, fleet: Fleet, metrics: Metrics, checks: Checks) -> None:
        self._link, self._metrics, self._checks = link, metrics, checks
        self._key = link.prefix + "news"
        self._name = secrets.token_hex(8)
        self._due = asyncio.Event()
        self._next = PeerMessage(self._name, 0)
        self._heard_at = -_DEAF_SECONDS
        self.bookings = SharedBookings(self._name, fleet, self._wake)
        self.on_news: Callable[[PeerMessage], None] = lambda news: None
        self.tried = asyncio.Event()  # Set once the first attempt to join has worked or failed.
        self.joins = 0  # Each new one follows a time in which we may have missed news.
        self.listeners = 0  # Other replicas that got our last message.

    @property
    def up(self) -> bool:
        return time.monotonic() - self._heard_at < _DEAF_SECONDS

    def say(self, wanted: str | None = None, stored: str | None = None) -> None:
        self._next.wanted += filter(None, [wanted])
        self._next.stored += filter(None, [stored])
        self._wake()

    async def send(self) -> None:
        beat_at = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(beat_at - time.monotonic(), 0)):
                    await self._due.wait()
            if heartbeat := time.monotonic() >= beat_at:
                beat_at = time.monotonic() + _HEARTBEAT_SECONDS
                self.bookings.expire()
            with contextlib.suppress(RedisError):  # `listen` reports it, when our heartbeat does not come back.
                await self.flush(heartbeat)

    async def flush(self, heartbeat: bool = True) -> None:
        self._due.clear()
        news, self._next = self._next, PeerMessage(self._name, 0)
        news.sent_at = news.sent_at or time.time()
        self.bookings.fill(news, heartbeat)
        # With nobody to hear, a request costs no message. A replica that joins asks for what it has missed.
        if heartbeat or (self.up and (self.listeners or self.bookings.peers)):
            await self._publish(news)

    async def listen(self) -> None:
        while True:
            subscription = self._link.redis.pubsub()
            try:
                await self._join(subscription)
                while True:
                    message = await self._link.call(subscription.get_message(timeout=None), _DEAF_SECONDS)
                    if message and message["type"] == "message":
                        self._hear(message["data"])
            except RedisError as error:
                self._heard_at, self.listeners = -_DEAF_SECONDS, 0
                self._checks.report("redis", f"{error} {_MEANWHILE}")
                self.tried.set()
            finally:
                await subscription.aclose()
            await asyncio.sleep(_RETRY_SECONDS)

    def _wake(self) -> None:
        self._next.sent_at = self._next.sent_at or time.time()
        self._due.set()

    async def _join(self, subscription: Any) -> None:
        await self._link.call(subscription.subscribe(self._key))
        await self._link.call(subscription.get_message(timeout=None))
        await self._publish(PeerMessage(self._name, time.time(), hello=True))

    async def _publish(self, news: PeerMessage) -> None:
        reached = await self._link.call(self._link.redis.publish(self._key, self._link.seal.close(news, self._key)))
        self.listeners = max(reached - 1, 0)

    def _hear(self, sealed: bytes) -> None:
        if (news := self._link.seal.open(sealed, self._key, PeerMessage)) is None:
            self._metrics.sharing_errors.inc()
        elif news.sender == self._name:
            self.joins += not self.up
            self._heard_at = time.monotonic()
            self._checks.report("redis", None)
            self.tried.set()
        else:
            self.bookings.hear(news)
            self.on_news(news)
            self._metrics.sharing_seconds.observe(max(time.time() - news.sent_at, 0))
