"""The two ZeroMQ sockets of an engine: a subscription to its KV events, and requests to its replay buffer."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sized
from itertools import islice
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from extproc.engines.budget import REPLAY_BYTES, Account
from extproc.engines.low_water import LowWaterMark
from extproc.engines.schedule import ReadSchedule
from extproc.load.pace import event_seconds
from extproc.telemetry.tasks import at_most

MAX_MESSAGE_BYTES = 64 * 2**20
_MESSAGE_OVERHEAD_BYTES = 600  # A decoded message's Python objects take this much, whatever its size.
_MAX_MESSAGES_PER_READ = 2000
_MIN_HOLD_SECONDS = 0.2  # With a shorter time, too few messages gather for `LowWaterMark` to pay.
_HANDOVER_SECONDS = 0.004  # ZeroMQ gets this long to fetch the messages that the kernel has held.
# ZeroMQ queues no more messages than this. Further ones wait in the connection, and then in the engine.
_QUEUED_MESSAGES = 256
_FLOOD_BYTES = 2**20
_FLOOD_PAUSE_SECONDS = 1.0
_RECONNECT_SECONDS = 3.0
_REPLAY_TIMEOUT_SECONDS = 2.0
_END_OF_REPLAY = b"\xff" * 8
_NO_WAIT = int(zmq.NOBLOCK)

# A sequence number and a batch. The batch is None if it was dropped, and then later ones may be missing too.
Message = tuple[int, bytes | None]


def new_context() -> "zmq.Context[Any]":
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65535)  # About 300 endpoints would use up the default of 1,023.
    return context


def _open(context: "zmq.Context[Any]", kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    # TCP keepalives find an engine that died without closing. ZeroMQ's own heartbeats have aborted processes.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 3
    socket.reconnect_ivl_max = 1000
    return socket


class Subscription:
    """A SUB socket that moves its messages to an inbox, and calls `wake` when some have come or the connection changes.

    An idle socket is watched, so its first message is read at once. A busy one is read on a timer, and its messages
    gather in ZeroMQ's queue at no cost to the event loop. That queue is limited in messages and not in bytes, so under
    a flood the socket is watched again, and at the first message that exceeds the budget it is disconnected for a
    moment. That frees the queue, and the missed messages are a gap.

    Raises zmq.ZMQError if the sockets cannot be made.
    """

    def __init__(self, context: "zmq.Context[Any]", address: str, wake: Callable[[], None], account: Account) -> None:
        self.connected = False
        self.connections = 0
        self.malformed = 0  # The number of messages without the three frames. The reader resets it.
        self._wake = wake
        self._account = account
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Message] = deque()
        self._inbox_bytes = 0
        self._taken_bytes = 0
        self._watching = False
        self._schedule = ReadSchedule(account.budget.read_here)
        self._timer: asyncio.TimerHandle | None = None
        self._reconnect_timer: asyncio.TimerHandle | None = None
        self._pause_timer: asyncio.TimerHandle | None = None
        # These two count what has come since the timer last fired.
        self._recent_messages = 0
        self._recent_bytes = 0
        self._url = f"tcp://{address}"
        self._mark = LowWaterMark(int(address.rpartition(":")[2]))
        with contextlib.ExitStack() as on_failure:
            self._socket = on_failure.enter_context(_open(context, zmq.SUB))
            self._socket.rcvhwm = _QUEUED_MESSAGES
            self._socket.subscribe(b"")
            events = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            # pyzmq's default address is made from a file descriptor, which a later socket may get while it is in use.
            monitor_url = f"inproc://monitor-{secrets.token_hex(8)}"
            self._monitor = on_failure.enter_context(self._socket.get_monitor_socket(events, monitor_url))
            self._socket.connect(self._url)
            on_failure.pop_all()
        # ZeroMQ's file descriptors are edge-triggered, so they signal only after a read that found nothing.
        self._loop.add_reader(self._monitor.fileno(), self._read_monitor)
        self._read_monitor()
        self._on_timer()

    def close(self) -> None:
        for timer in (self._timer, self._reconnect_timer, self._pause_timer):
            if timer:
                timer.cancel()
        self._mark.detach()
        self._socket.disable_monitor()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
            socket.close(0)
        self._inbox.clear()
        self._taken_bytes += self._inbox_bytes
        self._inbox_bytes = 0
        self.release()

    def take(self, max_bytes: int) -> list[Message]:
        """The oldest messages, up to about `max_bytes`. They count against the budget until `release` is called."""
        taken = []
        size = 0
        if self._inbox_bytes < max_bytes:
            taken = list(self._inbox)
            size = self._inbox_bytes
            self._inbox.clear()
        while self._inbox and size < max_bytes:
            _, payload = message = self._inbox.popleft()
            taken.append(message)
            if payload is not None:
                size += held_bytes(payload)
        self._inbox_bytes -= size
        self._taken_bytes += size
        if self._inbox:
            self._wake()
        return taken

    def release(self) -> None:
        self._account.release_live(self._taken_bytes)
        self._taken_bytes = 0

    def _on_timer(self) -> None:
        if self._mark.holding:
            self._mark.hold(False)
            self._timer = self._loop.call_later(_HANDOVER_SECONDS, self._on_timer)
            return
        self._timer = None
        self._read()
        if self._recent_messages:
            self._start_timer()
        else:
            self._watch(True)

    def _on_readable(self) -> None:
        self._read()
        if self._recent_messages and not self._timer:
            self._start_timer()

    def _start_timer(self) -> None:
        self._watch(self._recent_messages >= _QUEUED_MESSAGES or self._recent_bytes >= _FLOOD_BYTES)
        self._recent_messages = 0
        self._recent_bytes = 0
        period = event_seconds(len(self._account.budget.pool))
        self._mark.hold(self.connected and period >= _MIN_HOLD_SECONDS and not self._watching)
        self._timer = self._loop.call_later(self._schedule.delay(period), self._on_timer)

    def _watch(self, wanted: bool) -> None:
        if wanted and not self._watching:
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        elif self._watching and not wanted:
            self._loop.remove_reader(self._socket.fileno())
        self._watching = wanted

    def _read(self) -> None:
        if self._socket.closed:
            return
        count = 0
        for message in islice(_live_messages(self._socket), _MAX_MESSAGES_PER_READ):
            count += 1
            if message is None:
                self.malformed += 1
                continue
            size = held_bytes(message[1])
            self._recent_bytes += size
            if self._pause_timer:
                continue
            if self._account.admit_live(size):
                self._inbox.append(message)
                self._inbox_bytes += size
            else:
                self._inbox.append((message[0], None))
                self._disconnect()
                self._pause_timer = self._loop.call_later(_FLOOD_PAUSE_SECONDS, self._end_pause)
        self._recent_messages += count
        if count:
            self._wake()
        if count == _MAX_MESSAGES_PER_READ:
            self._loop.call_soon(self._on_readable)

    def _read_monitor(self) -> None:
        for frames in _messages(self._monitor):
            message = parse_monitor_message([frame.bytes for frame in frames])
            if message["event"] == zmq.EVENT_CONNECTED:
                self._mark.attach(message["value"])
                continue
            self.connected = message["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if self._reconnect_timer:
                self._reconnect_timer.cancel()
            if self.connected:
                self.connections += 1
            else:
                self._mark.detach()
                self._reconnect_timer = self._loop.call_later(_RECONNECT_SECONDS, self._reconnect)
            self._wake()

    def _reconnect(self) -> None:
        """ZeroMQ reconnects by itself, except after a message that is too large or not in its protocol."""
        self._disconnect()
        self._socket.connect(self._url)
        self._on_readable()

    def _end_pause(self) -> None:
        self._pause_timer = None
        self._reconnect()

    def _disconnect(self) -> None:
        self._mark.detach()
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(self._url)


async def replay(
    context: "zmq.Context[Any]", address: str, start: int, reserve: Callable[[], Awaitable[int]] | None = None
) -> tuple[list[tuple[int, bytes]], bool]:
    """The numbered batches that the engine still has from `start` on, and whether it finished its answer.

    `reserve` gives the bytes that they may take. It is called only once connected, so a dead port holds up no other.
    `context` must not be destroyed until this has returned, because the event loop watches a descriptor of it.
    """
    batches: list[tuple[int, bytes]] = []
    socket = _open(context, zmq.DEALER)
    socket.immediate = True  # The socket is then writable only once it is connected.
    socket.rcvhwm = 0  # The engine drops what it cannot send at once, even its end marker.
    try:
        socket.connect(f"tcp://{address}")
        if not await _becomes_ready(socket, zmq.POLLOUT):
            return batches, False
        room = await reserve() if reserve else REPLAY_BYTES
        if not room:
            return batches, False
        socket.send_multipart([b"", start.to_bytes(8)], _NO_WAIT)
        while await _becomes_ready(socket, zmq.POLLIN):
            for frames in _messages(socket):
                # Frames are counted from the end, because older engines send no topic frame.
                if len(frames) < 3 or len(frames[-2]) != 8:
                    return batches, False
                if frames[-2].bytes == _END_OF_REPLAY:
                    return batches, True
                if room <= 0:
                    return batches, False
                batches.append((int.from_bytes(frames[-2].bytes), frames[-1].bytes))
                room -= held_bytes(batches[-1][1])
        return batches, False
    except zmq.Again:
        return batches, False  # The connection was lost while we waited for room.
    finally:
        socket.close()


async def _becomes_ready(socket: "zmq.Socket[bytes]", event: int) -> bool:
    """Returns whether the socket has the event before the replay's timeout.

    `zmq.asyncio` is not used, because it keeps a second Python object for each socket. That object can act on the
    socket's memory after it is closed, when ZeroMQ may have reused the memory for another engine's socket.
    """
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    deadline = loop.time() + _REPLAY_TIMEOUT_SECONDS
    descriptor = socket.fileno()
    loop.add_reader(descriptor, signalled.set)
    try:
        await asyncio.sleep(0)  # Other tasks get a turn even if the engine always has more to send.
        while not socket.poll(0, event):
            if loop.time() >= deadline:
                return False
            signalled.clear()
            await at_most(deadline - loop.time(), signalled.wait())
        return True
    finally:
        loop.remove_reader(descriptor)


def held_bytes(payload: Sized) -> int:
    return len(payload) + _MESSAGE_OVERHEAD_BYTES


def _live_messages(socket: "zmq.Socket[bytes]") -> Iterator[tuple[int, bytes] | None]:
    """Yields the sequence number and the batch of each waiting message, or None for one that is malformed.

    A message has three frames: a topic, an 8-byte sequence number and the batch. Only a `zmq.Frame` says whether its
    message goes on, and it costs three times as much as plain bytes. So only every third frame is read as one.
    """
    receive = socket.recv
    incomplete = False
    with contextlib.suppress(zmq.Again):
        while True:
            receive(_NO_WAIT)
            incomplete = True
            sequence = receive(_NO_WAIT)
            last = receive(_NO_WAIT, False)
            if last.more:
                # A message had another number of frames. Reading to the next end of a message puts us in step again.
                while last.more:
                    sequence = last.bytes
                    last = receive(_NO_WAIT, False)
                yield None
            incomplete = False
            yield (int.from_bytes(sequence), last.bytes) if len(sequence) == 8 else None
    if incomplete:
        yield None


def _messages(socket: "zmq.Socket[bytes]") -> Iterator[list[zmq.Frame]]:
    """Yields the frames of each message that is waiting. `recv_multipart` would take three times as long."""
    frames = []
    with contextlib.suppress(zmq.Again):
        while True:
            frame = socket.recv(_NO_WAIT, False)
            frames.append(frame)
            if not frame.more:
                yield frames
                frames = []
