"""The Redis pub/sub channel between the replicas of one pool."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from extproc.replication.client import RedisClient, RedisError
from extproc.replication.load import SharedLoad
from extproc.replication.messages import PeerMessage
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics

_HEARTBEAT_SECONDS = 1.0
# A message costs every replica about the same whatever it holds, so after each one the next changes may gather. This
# must stay below the part of a flow control time slice in which reservations reach the other replicas.
_GATHER_SECONDS = 0.01
_TIMEOUT_SECONDS = 3.0
_RETRY_SECONDS = 0.5
_EFFECT = "Until then each replica sees only its own load. Cached blocks are still tracked exactly."


class Channel:
    """Sends whatever has gathered as one message, and passes received messages on.

    A replica also receives its own heartbeat. If that stops coming, the subscription is dead, whatever its socket says.
    """

    def __init__(self, client: RedisClient, load: SharedLoad, metrics: Metrics, checks: Checks) -> None:
        self._client = client
        self._load = load
        self._metrics = metrics
        self._checks = checks
        self._channel = client.prefix + "news"
        self._has_news = asyncio.Event()
        self._next = PeerMessage(load.name, 0)
        self._own_message_at = -_TIMEOUT_SECONDS
        self.on_message: Callable[[PeerMessage], None] = lambda message: None
        self.attempted = asyncio.Event()  # It is set once the first attempt to subscribe has worked or failed.
        self.connections = 0  # Each connection after the first follows a time in which we may have missed messages.
        self.listeners = 0  # The number of other replicas that got our last message.
        load.on_change = self._wake

    @property
    def up(self) -> bool:
        return time.monotonic() - self._own_message_at < _TIMEOUT_SECONDS

    def ask_for_snapshot(self, address: str) -> None:
        self._next.wanted.append(address)
        self._wake()

    def confirm_snapshot(self, address: str) -> None:
        self._next.stored.append(address)
        self._wake()

    async def send(self) -> None:
        next_heartbeat = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(next_heartbeat - time.monotonic(), 0)):
                    await self._has_news.wait()
            heartbeat = time.monotonic() >= next_heartbeat
            if heartbeat:
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
                self._load.expire()
            with contextlib.suppress(RedisError):  # `listen` reports the failure when our heartbeat does not come back.
                await self.flush(heartbeat)
            await asyncio.sleep(_GATHER_SECONDS)

    async def flush(self, heartbeat: bool = True) -> None:
        self._has_news.clear()
        message = self._next
        self._next = PeerMessage(self._load.name, 0)
        message.sent_at = message.sent_at or time.time()
        self._load.fill(message, heartbeat)
        # A lone replica sends only heartbeats. One that joins later asks for the requests that it has missed.
        if heartbeat or (self.up and (self.listeners or self._load.peers)):
            await self._publish(message)

    async def listen(self) -> None:
        while True:
            subscription = self._client.redis.pubsub()
            try:
                await self._subscribe(subscription)
                while True:
                    item = await self._client.call(subscription.get_message(timeout=None), _TIMEOUT_SECONDS)
                    if item and item["type"] == "message":
                        self._receive(item["data"])
            except RedisError as error:
                self._own_message_at = -_TIMEOUT_SECONDS
                self.listeners = 0
                self._checks.report("redis", f"{error} {_EFFECT}")
                self.attempted.set()
            finally:
                await subscription.aclose()
            await asyncio.sleep(_RETRY_SECONDS)

    def _wake(self) -> None:
        self._next.sent_at = self._next.sent_at or time.time()
        self._has_news.set()

    async def _subscribe(self, subscription: Any) -> None:
        await self._client.call(subscription.subscribe(self._channel))
        await self._client.call(subscription.get_message(timeout=None))  # This is Redis's confirmation.
        await self._publish(PeerMessage(self._load.name, time.time(), hello=True))

    async def _publish(self, message: PeerMessage) -> None:
        encrypted = self._client.envelope.encrypt(message, self._channel)
        receivers = await self._client.call(self._client.redis.publish(self._channel, encrypted))
        self.listeners = max(receivers - 1, 0)

    def _receive(self, encrypted: bytes) -> None:
        message = self._client.envelope.decrypt(encrypted, self._channel, PeerMessage)
        if message is None:
            self._metrics.sharing_errors.inc()
        elif message.sender == self._load.name:
            if not self.up:
                self.connections += 1
            self._own_message_at = time.monotonic()
            self._checks.report("redis", None)
            self.attempted.set()
        else:
            self._load.receive(message)
            self.on_message(message)
            self._metrics.sharing_seconds.observe(max(time.time() - message.sent_at, 0))
