"""Writes one stream's replies in order, and joins response chunks while the replica is behind.

A gRPC message costs the same whatever its size, and each streamed token is one. A write takes one pass of the event
loop, so slow writes show that the loop is saturated. Only then does a chunk wait, for those that follow it.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from extproc.gateway import messages

_SLOW_SECONDS = 0.002
_PASSES = 16
_LONGEST_WAIT = 0.2
_MOST_HELD = 32


class Outbox:
    def __init__(self, write: Callable[[Any], Awaitable[None]]) -> None:
        self._write = write
        self._lags = (0.0, 0.0)  # Of the last two chunks, since one slow write may be chance.
        self._held: list[bytes] = []
        self._timer: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None

    async def send(self, reply: Any) -> None:
        if self._timer or self._writing:
            await self.flush()
        await self._write(reply)

    def echo(self, chunk: bytes) -> Awaitable[None]:
        """Hand back a part of the response that is not its last."""
        keeping_up = not (self._timer or self._writing) and self._lags[1] < _SLOW_SECONDS
        return self._write_chunk(chunk) if keeping_up else self._echo_behind(chunk)

    async def flush(self) -> None:
        self._release()
        if self._writing:
            await self._writing
            self._writing = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _echo_behind(self, chunk: bytes) -> None:
        small = len(chunk) <= messages.CHUNK_BYTES // _MOST_HELD
        if self._timer and small and len(self._held) < _MOST_HELD:
            self._held.append(chunk)
            return
        await self.flush()
        if small and (lag := min(self._lags)) >= _SLOW_SECONDS:
            self._held = [chunk]
            self._timer = asyncio.get_running_loop().call_later(min(_PASSES * lag, _LONGEST_WAIT), self._release)
        else:
            await self._write_chunk(chunk)

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer, self._writing = None, asyncio.create_task(self._write_held(b"".join(self._held)))

    async def _write_held(self, chunk: bytes) -> None:
        with contextlib.suppress(Exception):  # A write fails only on a stream that has ended, which its reader sees.
            await self._write_chunk(chunk)

    async def _write_chunk(self, chunk: bytes) -> None:
        for reply in messages.echo("response_body", chunk, last=False):
            began = time.monotonic()
            await self._write(reply)
            self._lags = self._lags[1], time.monotonic() - began
