"""Helpers for a long-running process: loops that restart, waits with a limit, and the garbage collector."""

import asyncio
import gc
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()

_RESTART_DELAY_SECONDS = 1.0
# At Python's default of 700, one pass over a few hundred streams sets off garbage collections that free nothing.
_GC_THRESHOLD = 10_000


def keep_running(loop: Callable[[], Awaitable[None]], name: str) -> asyncio.Task[None]:
    """Run `loop` until the returned task is cancelled. If it returns or raises, start it again after a short delay."""

    async def run() -> None:
        while True:
            try:
                await loop()
            except Exception:
                log.exception("a background task failed and will start again", task=name)
            await asyncio.sleep(_RESTART_DELAY_SECONDS)

    return asyncio.create_task(run(), name=name)


async def at_most(seconds: float, wait: Awaitable[object]) -> bool:
    """Returns whether the wait ended in time."""
    try:
        async with asyncio.timeout(seconds):
            await wait
    except TimeoutError:
        return False
    return True


def settle_garbage_collector() -> None:
    """Call this after start-up. Little that was loaded by then becomes garbage, so collections need not visit it."""
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
