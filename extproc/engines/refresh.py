"""Has the engines' model lists read at once when a request shows that they may be out of date."""

import asyncio
from collections.abc import Sized

from extproc.engines.sinks import Readers

# Any client can name an unknown model, so these limit the calls that it can cause.
_MIN_PAUSE_SECONDS = 0.5
_MAX_CALLS_A_SECOND = 128


class ModelRefresher:
    """Any engine may have gained the adapter, so all are asked. A request during a pause is served after it."""

    def __init__(self, pool: Sized, readers: Readers) -> None:
        self._pool = pool
        self._readers = readers
        self._wanted = asyncio.Event()

    def request(self) -> None:
        self._wanted.set()

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            self._readers.read_models()
            await asyncio.sleep(max(len(self._pool) / _MAX_CALLS_A_SECOND, _MIN_PAUSE_SECONDS))
