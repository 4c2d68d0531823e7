"""The two ZeroMQ sockets of an engine: a subscription to its KV events, and requests to its replay buffer."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

MAX_MESSAGE_BYTES = 64 * 2**20
_INBOX_BYTES = 64 * 2**20
_MESSAGE_OVERHEAD_BYTES = 200  # A message's Python objects take this much, whatever its size.
_MAX_MESSAGES_PER_READ = 2000
_RECONNECT_SECONDS = 3.0
_REPLAY_TIMEOUT_MS = 2000
_END_OF_REPLAY = b"\xff" * 8
_NO_WAIT = int(zmq.NOBLOCK)


def new_context() -> "zmq.Context[Any]":
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65535)  # About 300 endpoints would use up the default of 1,023.
    return context


def _open(context: "zmq.Context[Any]", kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.rcvhwm = 0  # With a high-water mark, a slow reader would lose batches, and a replay its end marker.
    # TCP keepalives find an engine that died without closing. ZeroMQ's own heartbeats have aborted processes.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 3
    socket.reconnect_ivl_max = 1000
    return socket


class Subscription:
    """A SUB socket that calls `wake` when a message comes or the connection changes.

    Messages stay in ZeroMQ's own queue until `take` is called, so letting them gather costs the event loop nothing.
    """

    def __init__(self, context: "zmq.Context[Any]", address: str, wake: Callable[[], None]) -> None:
        self.connected = False
        self.connections = 0
        self._inbox: deque[list[bytes]] = deque()
        self._inbox_bytes = 0
        self._wake = wake
        self._socket = _open(context, zmq.SUB)
        self._socket.subscribe(b"")
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._url = f"tcp://{address}"
        self._socket.connect(self._url)
        self._reconnect_timer: asyncio.TimerHandle | None = None
        loop = asyncio.get_running_loop()
        for socket, read in ((self._socket, self._wake_if_readable), (self._monitor, self._read_monitor)):
            loop.add_reader(socket.fileno(), read)
            read()  # ZeroMQ's file descriptor is edge-triggered, so it signals only after a read that found nothing.

    @property
    def behind(self) -> bool:
        return bool(self._inbox)

    def close(self) -> None:
        if self._reconnect_timer:
            self._reconnect_timer.cancel()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            asyncio.get_running_loop().remove_reader(socket.fileno())
            socket.close(0)

    def take(self, max_bytes: int) -> list[list[bytes]]:
        """The frames of the oldest messages, up to about `max_bytes`."""
        if self._socket.closed:
            return []
        read = 0
        for frames in islice(_messages(self._socket), _MAX_MESSAGES_PER_READ):
            read += 1
            if self._inbox_bytes < _INBOX_BYTES:  # A message that is dropped here shows as a gap, and is replayed.
                self._inbox.append(frames)
                self._inbox_bytes += _size(frames)
        taken = []
        bytes_to_leave = self._inbox_bytes - max_bytes
        while self._inbox and self._inbox_bytes > bytes_to_leave:
            frames = self._inbox.popleft()
            self._inbox_bytes -= _size(frames)
            taken.append(frames)
        if self._inbox or read == _MAX_MESSAGES_PER_READ:
            self._wake()
        return taken

    def _wake_if_readable(self) -> None:
        if self._socket.get(zmq.EVENTS):
            self._wake()

    def _read_monitor(self) -> None:
        for frames in _messages(self._monitor):
            self.connected = parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if self._reconnect_timer:
                self._reconnect_timer.cancel()
            if self.connected:
                self.connections += 1
            else:
                self._reconnect_timer = asyncio.get_running_loop().call_later(_RECONNECT_SECONDS, self._reconnect)
            self._wake()

    def _reconnect(self) -> None:
        """ZeroMQ reconnects by itself, except after a message that is too large or not in its protocol."""
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(self._url)
        self._socket.connect(self._url)
        self._wake_if_readable()


async def replay(context: "zmq.Context[Any]", address: str, start: int) -> tuple[list[tuple[int, bytes]], bool]:
    """The numbered batches that the engine still has from `start` on, and whether it finished its answer."""
    batches: list[tuple[int, bytes]] = []
    size = 0
    blocking = _open(context, zmq.DEALER)
    socket = zmq.asyncio.Socket.from_socket(blocking)
    try:
        socket.connect(f"tcp://{address}")
        await socket.send_multipart([b"", start.to_bytes(8)])
        while size < _INBOX_BYTES and await socket.poll(_REPLAY_TIMEOUT_MS):
            for frames in _messages(blocking):
                # Frames are counted from the end, because older engines send no topic frame.
                if len(frames) < 3 or len(frames[-2]) != 8:
                    return batches, False
                if frames[-2] == _END_OF_REPLAY:
                    return batches, True
                batches.append((int.from_bytes(frames[-2]), frames[-1]))
                size += _size(frames)
        return batches, False
    finally:
        socket.close()


def _size(frames: list[bytes]) -> int:
    return sum(map(len, frames)) + _MESSAGE_OVERHEAD_BYTES


def _messages(socket: "zmq.Socket[bytes]") -> Iterator[list[bytes]]:
    """Yields the frames of each message that is waiting. `recv_multipart` would take three times as long."""
    frames = []
    with contextlib.suppress(zmq.Again):
        while True:
            frame = socket.recv(_NO_WAIT, copy=False)
            frames.append(frame.bytes)
            if not frame.more:
                yield frames
                frames = []
