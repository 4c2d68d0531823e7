"""Sends KV events as vLLM does: encoded with msgpack, published over ZMQ, and replayed on request."""

import asyncio
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from extproc.sim.config import EngineConfig, join_address
from extproc.sim.groups import SPEC_KINDS, Group
from extproc.sim.pool import BlockRemoved, BlockStored, Event

HIGH_WATER_MARK = 100_000
END_OF_REPLAY = [b"", b"", b"\xff" * 8, b""]  # vLLM ends a replay with the sequence number -1.
# A map leaves out every null field but these, which have no default in vLLM.
NULLABLE_FIELDS = ("parent_block_hash", "lora_id", "lora_name")
# The first byte of the message that an XPUB socket receives when a subscriber comes or goes.
SUBSCRIBE = b"\x01"
UNSUBSCRIBE = b"\x00"


def to_wire(event: Event, config: EngineConfig) -> dict[str, Any] | list[Any]:
    """Return an event with vLLM's field names and values, ready for msgpack."""

    def wire_hash(digest: bytes) -> bytes | int:
        return digest if config.byte_hashes else int.from_bytes(digest[-8:], "big")

    # The array format has no field names, so these fields must stay in vLLM's order.
    fields: dict[str, Any] = {"type": type(event).__name__}
    if isinstance(event, BlockStored):
        group = Group.parse(config.cache_groups[event.group])
        fields |= {
            "block_hashes": [wire_hash(digest) for digest in event.hashes],
            "parent_block_hash": wire_hash(event.parent) if event.parent else None,
            "token_ids": event.tokens,
            "block_size": config.block_size,
            "lora_id": config.adapters.index(event.adapter) + 1 if event.adapter else None,
            "medium": "GPU",
            "lora_name": event.adapter,
            "extra_keys": event.extra_keys or None,
            "group_idx": event.group,
            "kv_cache_spec_kind": SPEC_KINDS[group.kind],
        }
        if group.kind == "window" or event.lookahead:
            fields["kv_cache_spec_sliding_window"] = group.span if group.kind == "window" else None
        if event.lookahead:
            fields |= {"locality": None, "ownership": None, "session_id": None, "lookahead_token_ids": event.lookahead}
    elif isinstance(event, BlockRemoved):
        fields |= {"block_hashes": [wire_hash(event.hash)], "medium": "GPU", "group_idx": event.group}
    if config.event_format == "array":
        return list(fields.values())
    return {name: value for name, value in fields.items() if value is not None or name in NULLABLE_FIELDS}


def _rank_port(port: int | None, rank: int) -> int | None:
    return port + rank if port else port


class Publisher:
    """One rank's event socket and replay socket.

    Each batch of events gets the next sequence number, and the latest batches are buffered, so that a subscriber that
    missed some can ask for them again. The event socket is XPUB where vLLM's is PUB. Subscribers see no difference, but
    XPUB reports subscriptions, so a test can wait for them.

    A publisher can be opened again after it is closed. It then binds the same ports and starts with an empty buffer.
    """

    def __init__(self, config: EngineConfig, rank: int = 0) -> None:
        self.port = _rank_port(config.events_port, rank)
        self.replay_port = None if self.port is None else _rank_port(config.replay_port, rank)
        self.sequence: int | None = None
        self.drop = False
        self._config = config
        self._rank = rank
        self._topic = ""
        self._buffer: deque[tuple[int, list[bytes]]] = deque(maxlen=config.replay_buffer)
        self._subscribers = 0
        self._subscribed = asyncio.Event()
        self._context: zmq.asyncio.Context | None = None
        self._socket: zmq.asyncio.Socket | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def open(self, topic: str) -> None:
        self._topic = topic
        self.sequence = None
        self._buffer.clear()
        if self.port is None:
            return
        # ZMQ closes sockets in the background, and only destroying their context waits until the ports are free.
        # A restart binds the same ports again, so each start gets a context of its own.
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.setsockopt(zmq.XPUB_VERBOSER, 1)  # Report each subscriber, even if its topic is not new.
        self.port = self._bind(self._socket, self.port)
        self._tasks.append(asyncio.create_task(self._count_subscribers(self._socket)))
        if self.replay_port is not None:
            router = self._context.socket(zmq.ROUTER)
            self.replay_port = self._bind(router, self.replay_port)
            self._tasks.append(asyncio.create_task(self._serve_replay(router)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._context is not None:
            self._context.destroy(linger=100)
        self._context = None
        self._socket = None
        self._tasks = []
        self._subscribers = 0

    def publish(self, events: list[Event]) -> None:
        if not events or self._socket is None:
            return
        self.sequence = 0 if self.sequence is None else self.sequence + 1
        wire_events = [to_wire(event, self._config) for event in events]
        payload = msgspec.msgpack.encode([time.time(), wire_events, self._rank])
        frames = [self._topic.encode(), self.sequence.to_bytes(8, "big"), payload]
        self._buffer.append((self.sequence, frames))
        if not self.drop:
            # A publishing socket drops a message instead of blocking, so this send needs no await.
            self._socket.send_multipart(frames, zmq.DONTWAIT)

    async def wait_for_subscribers(self, n: int) -> None:
        while self._subscribers < n:
            self._subscribed.clear()
            await self._subscribed.wait()

    def describe(self) -> dict[str, Any]:
        """Return this rank's part of the response to `/kv_event_sources`."""
        if self.port is None:
            return {}
        host = self._config.host
        # vLLM binds only to an endpoint that contains `*` or `::`, so one IPv4 address has to be in IPv6-mapped form.
        if host == "0.0.0.0":
            bound = "*"
        elif ":" in host:
            bound = host
        else:
            bound = f"::ffff:{host}"
        source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://{join_address(bound, self.port)}",
            "replay_endpoint": f"tcp://{join_address(host, self.replay_port)}" if self.replay_port else None,
            "buffer_steps": self._config.replay_buffer,
            "hwm": HIGH_WATER_MARK,
            "max_queue_size": HIGH_WATER_MARK,
            "topic": self._topic,
        }
        return {str(self._rank): source}

    def _bind(self, socket: zmq.asyncio.Socket, port: int) -> int:
        """Bind a socket and return its port, which the system chooses if `port` is 0."""
        socket.setsockopt(zmq.IPV6, ":" in self._config.host)
        socket.setsockopt(zmq.SNDHWM, HIGH_WATER_MARK)
        socket.bind(f"tcp://{join_address(self._config.host, port)}")
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    async def _count_subscribers(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            message = await socket.recv()
            if message.startswith(SUBSCRIBE):
                self._subscribers += 1
            elif message.startswith(UNSUBSCRIBE):  # ZMQ also reports a lost connection this way.
                self._subscribers -= 1
            self._subscribed.set()

    async def _serve_replay(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            request = await socket.recv_multipart()
            if len(request) != 3:
                continue
            client, _, start_bytes = request
            start = int.from_bytes(start_bytes, "big")
            # The batches are copied first, because the buffer can change while they are being sent.
            batches = [frames for sequence, frames in self._buffer if sequence >= start]
            for frames in batches:
                await socket.send_multipart([client, b"", *frames])
            await socket.send_multipart([client, *END_OF_REPLAY])
