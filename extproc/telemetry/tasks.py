"""Background loops that log a failure and restart. A plain asyncio task would stop with nobody noticing."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()

_RESTART_DELAY_SECONDS = 1.0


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
