"""Waiting for admission: the part of holding that awaits."""

import asyncio

from extproc.scheduling.flow_control import PUMP_SECONDS, FlowControl
from extproc.scheduling.request import TokenizedRequest
from extproc.scheduling.reservations import Pick
from extproc.types import Outcome, RefusedError


class Holding:
    def __init__(self, admission: FlowControl) -> None:
        self._admission, self._any = admission, asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._any.wait()
            self._admission.pump()
            if not self._admission.queue:
                self._any.clear()
            await asyncio.sleep(PUMP_SECONDS)

    async def wait(self, job: TokenizedRequest) -> Pick:
        """Raises RefusedError."""
        results: asyncio.Queue[Pick | RefusedError] = asyncio.Queue()
        waiter = self._admission.hold(job, results.put_nowait)
        self._any.set()
        try:
            result = await results.get()
        except asyncio.CancelledError:
            self._admission.withdraw(waiter)
            if not results.empty() and isinstance(late := results.get_nowait(), Pick):
                late.finish(Outcome.ABORTED)
            raise
        if isinstance(result, RefusedError):
            raise result
        return result
