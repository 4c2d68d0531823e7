"""ZeroMQ: a subscription to an engine's events, and requests to its replay buffer."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import zmq
import zmq.asyncio

MAX_MESSAGE_BYTES = 64 * 2**20
_INBOX_BYTES = 64 * 2**20
_MESSAGE_OVERHEAD = 200  # The bytes of its Python objects.
_MOST_AT_ONCE = 2000
_REDIAL_SECONDS = 3.0
_NO_WAIT = int(zmq.NOBLOCK)
_REPLAY_PATIENCE_MS = 2000
_END = b"\xff" * 8


def new_context() -> "zmq.Context[Any]":
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65535)  # The default of 1,023 is used up by 300 endpoints.
    return context


def _open(context: "zmq.Context[Any]", kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger, socket.ipv6, socket.maxmsgsize = 0, True, MAX_MESSAGE_BYTES
    socket.rcvhwm = 0  # A slow reader would otherwise lose batches, and a replay its end marker.
    # TCP keepalives find a peer that died without closing. ZeroMQ's own heartbeats have aborted processes.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 10, 5, 3
    socket.reconnect_ivl_max = 1000
    return socket


class Subscription:
    """Calls `wake` when there is news. Messages stay with ZeroMQ until they are taken, which costs the loop nothing."""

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
        self._redial: asyncio.TimerHandle | None = None
        loop = asyncio.get_running_loop()
        for socket, read in ((self._socket, self._notice), (self._monitor, self._read_monitor)):
            loop.add_reader(socket.fileno(), read)
            read()  # The descriptor signals only changes, and only after a read that found nothing.

    def close(self) -> None:
        if self._redial:
            self._redial.cancel()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            asyncio.get_running_loop().remove_reader(socket.fileno())
            socket.close(0)

    def take(self, most_bytes: int) -> list[list[bytes]]:
        if self._socket.closed:
            return []
        read = 0
        for frames in islice(_waiting(self._socket), _MOST_AT_ONCE):
            read += 1
            if self._inbox_bytes < _INBOX_BYTES:  # What is dropped here shows as a gap, and is replayed.
                self._inbox.append(frames)
                self._inbox_bytes += _size(frames)
        taken, left = [], self._inbox_bytes - most_bytes
        while self._inbox and self._inbox_bytes > left:
            taken.append(frames := self._inbox.popleft())
            self._inbox_bytes -= _size(frames)
        if self._inbox or read == _MOST_AT_ONCE:
            self._wake()
        return taken

    @property
    def behind(self) -> bool:
        return bool(self._inbox)

    def _notice(self) -> None:
        if self._socket.get(zmq.EVENTS):
            self._wake()

    def _read_monitor(self) -> None:
        for frames in _waiting(self._monitor):
            self.connected = int.from_bytes(frames[0][:2], "little") == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.connections += self.connected
            if self._redial:
                self._redial.cancel()
            if not self.connected:
                self._redial = asyncio.get_running_loop().call_later(_REDIAL_SECONDS, self._dial_again)
            self._wake()

    def _dial_again(self) -> None:
        """ZeroMQ reconnects by itself, except after a message that is too large or not in its protocol."""
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(self._url)
        self._socket.connect(self._url)
        self._notice()


def _size(frames: list[bytes]) -> int:
    return sum(map(len, frames)) + _MESSAGE_OVERHEAD


def _waiting(socket: "zmq.Socket[bytes]") -> Iterator[list[bytes]]:
    """As `recv_multipart` would give them, which takes three times as long."""
    frames = []
    with contextlib.suppress(zmq.Again):
        while True:
            frames.append((frame := socket.recv(_NO_WAIT, copy=False)).bytes)
            if not frame.more:
                yield frames
                frames = []


async def replay(context: "zmq.Context[Any]", address: str, start: int) -> tuple[list[tuple[int, bytes]], bool]:
    """The batches that the engine still has from `start` on, and whether that is all of them."""
    batches: list[tuple[int, bytes]] = []
    plain, size = _open(context, zmq.DEALER), 0
    socket = zmq.asyncio.Socket.from_socket(plain)
    try:
        socket.connect(f"tcp://{address}")
        await socket.send_multipart([b"", start.to_bytes(8)])
        while size < _INBOX_BYTES and await socket.poll(_REPLAY_PATIENCE_MS):
            for frames in _waiting(plain):
                # Counted from the end, since older engines send no topic frame.
                if len(frames) < 3 or len(frames[-2]) != 8:
                    return batches, False
                if frames[-2] == _END:
                    return batches, True
                batches.append((int.from_bytes(frames[-2]), frames[-1]))
                size += _size(frames)
        return batches, False
    finally:
        socket.close()
