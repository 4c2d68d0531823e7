"""Calls between the router and one worker, over a socket pair.

Both ends are our own processes, and nothing else can reach the socket, so messages are pickled. Waking the other
process costs more than most messages do, so they travel in batches. A call or an answer goes at the end of the current
turn of the event loop. A notification, or a call that is not urgent, goes with the next of those, or after a few
milliseconds.
"""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Callable, Coroutine, Mapping
from types import CoroutineType
from typing import Any

import structlog

from extproc.settings import SettingsError
from extproc.telemetry.logs import unquoted
from extproc.types import RefusedError

log = structlog.get_logger()

Handlers = Mapping[str, Callable[..., Any]]

_LENGTH_BYTES = 4
_MAX_DELAY_SECONDS = 0.01
# These two names are answers to a call. Any other name is that of a handler.
_RESULT = ""
_ERROR = "!"


class LinkError(Exception):
    """The other process has gone, or its handler failed."""


class Link(asyncio.Protocol):
    """One end of the socket pair. Messages are handled in the order in which they were sent.

    A handler that returns a coroutine is answered when that ends. If it raises RefusedError or SettingsError, the
    caller gets the same error.
    """

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._handlers: Handlers = {}
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._outgoing: list[tuple[str, int, Any]] = []  # Each is a name, a call's id or 0, and the arguments.
        self._urgent = False  # Whether any outgoing message is urgent.
        self._timer: asyncio.TimerHandle | None = None
        self._call_ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, connected: socket.socket, handlers: Handlers) -> None:
        self._handlers = handlers
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connected)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def notify(self, name: str, *arguments: Any) -> None:
        """Call a handler of the other process, without waiting for it."""
        self._send(name, 0, arguments, urgent=False)

    def call(self, name: str, *arguments: Any, urgent: bool = True) -> asyncio.Future[Any]:
        """Call a handler of the other process. The future gives its result, or raises LinkError."""
        future = asyncio.get_running_loop().create_future()
        if self.closed.is_set():
            future.set_exception(LinkError("the other process has gone"))
            return future
        call_id = next(self._call_ids)
        self._calls[call_id] = future
        self._send(name, call_id, arguments, urgent)
        return future

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._flush()

    def connection_lost(self, _: Exception | None) -> None:
        self.closed.set()
        self._transport = None
        self._outgoing.clear()
        for task in self._tasks:
            task.cancel()
        for future in self._calls.values():
            if not future.done():
                future.set_exception(LinkError("the other process has gone"))
        self._calls.clear()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])
            if len(received) < end:
                break
            with memoryview(received) as view:
                messages = pickle.loads(view[_LENGTH_BYTES:end])
            del received[:end]
            for name, call_id, payload in messages:
                if name in (_RESULT, _ERROR):
                    self._resolve(call_id, name, payload)
                else:
                    self._handle(name, call_id, payload)
        if self._urgent:
            self._flush()  # Answers go at once, which saves a turn of the event loop.

    def _resolve(self, call_id: int, name: str, payload: Any) -> None:
        future = self._calls.pop(call_id)
        if future.done():
            return  # The caller was cancelled.
        if name == _RESULT:
            future.set_result(payload)
        else:
            future.set_exception(payload)

    def _handle(self, name: str, call_id: int, arguments: tuple[Any, ...]) -> None:
        try:
            result = self._handlers[name](*arguments)
        except Exception as error:
            self._send_error(name, call_id, error)
            return
        if isinstance(result, CoroutineType):
            task = asyncio.create_task(self._answer_later(name, call_id, result))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif call_id:
            self._send(_RESULT, call_id, result)

    async def _answer_later(self, name: str, call_id: int, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            result = await coroutine
        except Exception as error:
            self._send_error(name, call_id, error)
        else:
            if call_id:
                self._send(_RESULT, call_id, result)

    def _send_error(self, name: str, call_id: int, error: Exception) -> None:
        if not isinstance(error, RefusedError | SettingsError):
            log.error("a call between the router and a worker failed", call=name, exception=unquoted(error))
            error = LinkError(f"{name} raised {type(error).__name__}")
        if call_id:
            self._send(_ERROR, call_id, error)

    def _send(self, name: str, call_id: int, payload: Any, urgent: bool = True) -> None:
        if self.closed.is_set():
            return
        self._outgoing.append((name, call_id, payload))
        if urgent and not self._urgent:
            self._urgent = True
            asyncio.get_running_loop().call_soon(self._flush)
        elif not self._urgent and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_MAX_DELAY_SECONDS, self._flush)

    def _flush(self) -> None:
        self._urgent = False
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._outgoing and self._transport and not self._transport.is_closing():
            messages = self._outgoing
            self._outgoing = []
            frame = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines([len(frame).to_bytes(_LENGTH_BYTES), frame])


class PoolLink:
    """The calls about one pool. The other end names its handlers with `for_pool`."""

    def __init__(self, link: Link, pool: str) -> None:
        self._link = link
        self._prefix = f"{pool}/"

    def notify(self, name: str, *arguments: Any) -> None:
        self._link.notify(self._prefix + name, *arguments)

    def call(self, name: str, *arguments: Any, urgent: bool = True) -> asyncio.Future[Any]:
        return self._link.call(self._prefix + name, *arguments, urgent=urgent)


def for_pool(pool: str, handlers: Handlers) -> dict[str, Callable[..., Any]]:
    return {f"{pool}/{name}": handler for name, handler in handlers.items()}
