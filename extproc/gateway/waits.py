"""Measures the two waits that a stream cannot time for itself: in gRPC's queue of new calls, and for the router.

grpcio accepts one call in a pass of the event loop. The others wait in a native queue, and nothing shows its length or
when a call joined it. So while calls are coming, we add marker calls of our own to that queue, through a private
socket. The queue is first in, first out. A call that is accepted while a marker is still in it arrived before that
marker, and has waited at least as long.

With workers, a pick also waits for the router. That wait is known only afterwards, so the last one stands for the next.
"""

import asyncio
import contextlib
import math
import secrets
import sys
import tempfile
import time
from typing import Any

import grpc

# A marker costs as much as a small call, so there is at most one in this many calls, and in this much time.
_CALLS_PER_MARKER = 16
_MARKER_SECONDS = 0.05
_MARKER_SERVICE = "kvpick.AcceptQueue"
_ROUTER_MEMORY_SECONDS = 1.0


class AcceptQueue:
    """Tells how long each call waited to be accepted. Until `watch` is called, that is always 0."""

    def __init__(self) -> None:
        self._channel: Any = None
        self._markers: dict[asyncio.Task[None], float] = {}  # When each unanswered marker was sent, oldest first.
        self._marked_at = -math.inf
        self._calls_since_marker = 0

    def watch(self, server: Any) -> None:
        """Give a gRPC server the private socket. The server must not have started."""
        name = f"kvpick-{secrets.token_hex(8)}"
        # An abstract socket needs no writable folder, but only Linux has them.
        address = f"unix-abstract:{name}" if sys.platform == "linux" else f"unix:{tempfile.gettempdir()}/{name}"
        server.add_insecure_port(address)
        # Each registered method has a queue of its own. Generic handlers, such as that of ext-proc, share one.
        methods = {"Mark": grpc.unary_unary_rpc_method_handler(_answer_marker)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_MARKER_SERVICE, methods)])
        self._channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    async def close(self) -> None:
        channel = self._channel
        self._channel = None
        if channel:
            await channel.close()

    def accepted(self) -> float:
        """Call this as each call's handler starts. Returns the seconds that it has waited, rounded down."""
        now = time.monotonic()
        self._calls_since_marker += 1
        due = self._calls_since_marker >= _CALLS_PER_MARKER and now - self._marked_at >= _MARKER_SECONDS
        if due and self._channel:
            self._calls_since_marker = 0
            self._marked_at = now
            marker = asyncio.create_task(_send_marker(self._channel))
            self._markers[marker] = now
            marker.add_done_callback(self._markers.pop)
        return now - next(iter(self._markers.values()), now)


async def _send_marker(channel: Any) -> None:
    # A marker fails only when the server is stopping.
    with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):
        await channel.unary_unary(f"/{_MARKER_SERVICE}/Mark")(b"")


async def _answer_marker(_request: bytes, _context: Any) -> bytes:
    return b""


class RouterWait:
    """How long the last pick took from having its token ids to having its route, apart from flow control."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._measured_at = -math.inf

    def record(self, seconds: float, now: float) -> None:
        self._seconds = seconds
        self._measured_at = now

    def expected(self, now: float) -> float:
        return self._seconds if now - self._measured_at < _ROUTER_MEMORY_SECONDS else 0.0
