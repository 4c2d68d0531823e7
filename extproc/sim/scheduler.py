"""Runs requests against the block cache in real time.

Prefill serves one request at a time in order of arrival, so a queue forms under load. Decoding overlaps freely.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from extproc.sim.blocks import BlockCache, Event, Lease
from extproc.sim.config import EngineConfig


@dataclass(eq=False)
class Job:
    """One prompt, and the tokens that it will be answered with."""

    prompt: list[int]
    output: list[int]
    adapter: str | None
    salt: str | None
    cached_tokens: int = 0


class Scheduler:
    def __init__(self, config: EngineConfig, publish: Callable[[list[Event]], None], gate: asyncio.Event) -> None:
        self.cache = BlockCache(config.num_blocks, config.block_size, prefix_caching=config.prefix_caching)
        self.started = time.time()
        self.waiting: set[Job] = set()
        self.running: set[Job] = set()
        self.queried_tokens = 0
        self.hit_tokens = 0
        # Pairs of running and waiting adapters, each with the time it last held: vLLM never drops a series.
        self.adapter_states = {("", ""): self.started}
        self._config = config
        self._publish = publish
        self._gate = gate
        self._prefill = asyncio.Lock()
        self._released = asyncio.Event()

    async def run(self, job: Job, emit: Callable[[int], Awaitable[None]]) -> None:
        """Call `emit` with the position of each output token as it is due. Cancelling aborts the job."""
        lease = None
        self.waiting.add(job)
        self._note_adapters(job)
        try:
            async with self._prefill:
                lease = await self._admit(job)
                await asyncio.sleep((len(job.prompt) - job.cached_tokens) * self._config.seconds_per_prefill_token)
            await emit(0)
            await self._gate.wait()
            began = time.monotonic()
            for position in range(1, len(job.output)):
                # Paced from the start, so that the timer's overshoot does not add up.
                await asyncio.sleep(began + position * self._config.seconds_per_output_token - time.monotonic())
                await self._gate.wait()
                self.cache.extend(lease, job.output[position - 1])
                self._publish(self.cache.take_events())
                await emit(position)
        finally:
            self.waiting.discard(job)
            self.running.discard(job)
            self._note_adapters(job)
            if lease is not None:
                self.cache.release(lease)
                self._released.set()

    async def _admit(self, job: Job) -> Lease:
        while (lease := self.cache.admit(job.prompt, job.adapter, job.salt, max_tokens=len(job.output))) is None:
            self._released.clear()
            await self._released.wait()
        job.cached_tokens = lease.cached_tokens
        self.waiting.remove(job)
        self.running.add(job)
        self._note_adapters(job)
        if self._config.prefix_caching:
            self.queried_tokens += len(job.prompt)
            self.hit_tokens += job.cached_tokens
        self._publish(self.cache.take_events())
        return lease

    def _note_adapters(self, changed: Job) -> None:
        def names(jobs: set[Job]) -> str:
            return ",".join(sorted({job.adapter for job in jobs if job.adapter}))

        if changed.adapter:
            self.adapter_states[names(self.running), names(self.waiting)] = time.time()
