"""Writes one stream's replies in order, and joins response chunks when the event loop is overloaded.

In duplex mode we must send every chunk of the response back, and each streamed token is a chunk. A gRPC message costs
about the same CPU whatever its size, so joining chunks saves CPU, but it delays tokens. We therefore join them only
under overload.

The time that a write takes is the signal. A write needs one pass of the event loop, so it is slow when the loop is
busy. After two slow writes in a row, the next chunk starts a batch, and a timer writes the batch as one message. The
first fast write ends the batching.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from extproc.gateway import messages
from extproc.gateway.wire import ProcessingResponse

_SLOW_WRITE_SECONDS = 0.002
# A batch stays open for as long as this many writes would take, up to the maximum delay.
_DELAY_IN_WRITES = 16
_MAX_DELAY_SECONDS = 0.2
_MAX_BATCH_CHUNKS = 32
# Only chunks up to this size are batched, so that a full batch fits in one message.
_SMALL_CHUNK_BYTES = messages.CHUNK_BYTES // _MAX_BATCH_CHUNKS


class Outbox:
    """The writing side of one stream. gRPC allows one write at a time, so await each call before making the next."""

    def __init__(self, write: Callable[[ProcessingResponse], Awaitable[None]]) -> None:
        self._write = write
        # Two writes are remembered, because a single slow one may be chance.
        self._last_write_seconds = 0.0
        self._previous_write_seconds = 0.0
        self._batch: list[bytes] = []
        self._batch_timer: asyncio.TimerHandle | None = None  # This is set while a batch is open.
        self._batch_writer: asyncio.Task[None] | None = None  # This is set from closing a batch until the next flush.

    async def send(self, reply: ProcessingResponse) -> None:
        """Write a reply, after any chunks that are waiting."""
        if self._batch_timer or self._batch_writer:
            await self.flush()
        await self._write(reply)

    def echo(self, chunk: bytes) -> Awaitable[None]:
        """Send back a chunk of the response body, other than the last. It may wait in a batch."""
        # This method is not `async`, which saves creating a coroutine for every token.
        if self._batch_timer or self._batch_writer or self._last_write_seconds >= _SLOW_WRITE_SECONDS:
            return self._batch_or_write(chunk)
        return self._write_chunk(chunk)

    async def flush(self) -> None:
        """Write the open batch now, and wait until it has been written."""
        self._close_batch()
        if self._batch_writer:
            await self._batch_writer
            self._batch_writer = None

    def close(self) -> None:
        """Discard the open batch, because the stream has ended."""
        if self._batch_timer:
            self._batch_timer.cancel()

    async def _batch_or_write(self, chunk: bytes) -> None:
        small = len(chunk) <= _SMALL_CHUNK_BYTES
        if self._batch_timer and small and len(self._batch) < _MAX_BATCH_CHUNKS:
            self._batch.append(chunk)
            return
        await self.flush()
        write_seconds = min(self._previous_write_seconds, self._last_write_seconds)
        if small and write_seconds >= _SLOW_WRITE_SECONDS:
            delay = min(_DELAY_IN_WRITES * write_seconds, _MAX_DELAY_SECONDS)
            self._batch = [chunk]
            self._batch_timer = asyncio.get_running_loop().call_later(delay, self._close_batch)
        else:
            await self._write_chunk(chunk)

    def _close_batch(self) -> None:
        """Start to write the open batch, if there is one. That takes a task, because a timer cannot await."""
        if self._batch_timer:
            self._batch_timer.cancel()
            self._batch_timer = None
            self._batch_writer = asyncio.create_task(self._write_batch(b"".join(self._batch)))

    async def _write_batch(self, joined: bytes) -> None:
        # A write fails only when the stream has ended, and the stream's read loop finds that out for itself.
        with contextlib.suppress(Exception):
            await self._write_chunk(joined)

    async def _write_chunk(self, chunk: bytes) -> None:
        for reply in messages.echo("response_body", chunk, last=False):
            started = time.monotonic()
            await self._write(reply)
            self._previous_write_seconds = self._last_write_seconds
            self._last_write_seconds = time.monotonic() - started
