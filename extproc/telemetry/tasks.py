"""Background loops that cannot die in silence, and waiting on what they bring about."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

log = structlog.get_logger()
_RETRY_SECONDS = 1.0


def keep_running(loop: Callable[[], Awaitable[None]], name: str) -> asyncio.Task[None]:
    """Run `loop` until the task is cancelled. If it raises, log that and start it again."""

    async def run() -> None:
        while True:
            try:
                await loop()
            except Exception:
                log.exception("a background task failed and will start again", task=name)
            await asyncio.sleep(_RETRY_SECONDS)

    return asyncio.create_task(run(), name=name)


async def eventually(condition: Callable[[], object], seconds: float) -> bool:
    """Whether it came true in time."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (met := bool(condition())) and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.02)
    return met
