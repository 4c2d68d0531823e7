"""Appends a row in Mooncake's format for each prompt. A row has times, lengths and keyed block ids, and no text."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from extproc.settings import SettingsError
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import BlockKeys

_WRITE_SECONDS = 0.1
_MAX_WAITING_BLOCKS = 2**20
_BLOCKS_FOR_A_ROW = 16  # A row with no block takes memory too.
_LEAST_BLOCK_SIZE = 16  # SGLang's blocks of one token would make each row longer than its prompt.
_DROPPED_BITS = np.uint64(11)  # Many JSON tools read a number as a float, which has 53 bits.

_Waiting = tuple[float, BlockKeys, int, str]


class TraceRecorder:
    """A thread writes the rows, so no request waits for the disk. A row that is not written is counted."""

    def __init__(self, path: Path, max_bytes: int, metrics: Metrics, checks: Checks) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._metrics = metrics
        self._checks = checks
        self._waiting: list[_Waiting] = []
        self._waiting_blocks = 0
        self._closing = asyncio.Event()
        try:
            os.close(self._open())
        except OSError as error:
            raise SettingsError(f"cannot write to --record-trace {path}: {error.strerror}") from error
        checks.report("trace", None)
        self._task = asyncio.create_task(self._run())

    def record(self, arrived_at: float, prompts: Sequence[BlockKeys], output_tokens: int, pool: str) -> None:
        """A prompt with no keys was not tokenized, unless it is shorter than a block."""
        for prompt in prompts:
            if len(prompt.keys) < prompt.tokens // prompt.block_size or self._waiting_blocks > _MAX_WAITING_BLOCKS:
                self._metrics.trace_rows.labels("dropped").inc()
            else:
                self._waiting.append((arrived_at, prompt, max(output_tokens // len(prompts), 1), pool))
                self._waiting_blocks += len(prompt.keys) + _BLOCKS_FOR_A_ROW

    async def close(self) -> None:
        self._closing.set()
        await self._task

    async def _run(self) -> None:
        while self._waiting or not self._closing.is_set():
            await asyncio.sleep(_WRITE_SECONDS)
            if self._waiting:
                await self._write_waiting()

    async def _write_waiting(self) -> None:
        rows = self._waiting
        self._waiting = []
        self._waiting_blocks = 0
        written = 0
        try:
            written = await asyncio.to_thread(self._write, rows)
        except OSError as error:
            self._checks.report("trace", f"Rows are dropped, because {self._path} cannot be written: {error.strerror}.")
        else:
            is_full = f"{self._path} has reached --record-trace-max-bytes, so nothing more is recorded."
            self._checks.report("trace", is_full if written < len(rows) else None, hint=True)
        self._metrics.trace_rows.labels("written").inc(written)
        self._metrics.trace_rows.labels("dropped").inc(len(rows) - written)

    def _open(self) -> int:
        """The file is opened for each write, so that it can be moved away. Several replicas may append to one."""
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)

    def _write(self, rows: list[_Waiting]) -> int:
        """Write the leading rows that fit within the limit, and return how many those are."""
        descriptor = self._open()
        try:
            size = os.fstat(descriptor).st_size
            data = bytearray()
            count = 0
            for line in (_line(*row) for row in rows):
                if size + len(data) + len(line) > self._max_bytes:
                    break
                data += line
                count += 1
            done = 0
            try:
                while done < len(data):
                    done += os.write(descriptor, data[done:])
            except OSError:
                # Half of a row would spoil the file.
                with contextlib.suppress(OSError):
                    if os.fstat(descriptor).st_size == size + done:
                        os.ftruncate(descriptor, size)
                raise
            return count
        finally:
            os.close(descriptor)


def _line(arrived_at: float, prompt: BlockKeys, output_tokens: int, pool: str) -> bytes:
    step = -(-_LEAST_BLOCK_SIZE // prompt.block_size)
    row = {
        "timestamp": round(1000 * arrived_at),
        "input_length": prompt.tokens,
        "output_length": output_tokens,
        "block_size": step * prompt.block_size,
        "hash_ids": (prompt.array()[step - 1 :: step] >> _DROPPED_BITS).tolist(),
    }
    return msgspec.json.encode(row | {"pool": pool} if pool else row) + b"\n"
