"""Runs requests against the block cache in real time.

Prefill serves one request at a time in order of arrival, so a queue forms under load. Decoding overlaps freely.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from extproc.sim.blocks import Allocation, BlockCache, Event
from extproc.sim.config import EngineConfig
from extproc.sim.images import Image


@dataclass(eq=False)
class Job:
    """One prompt, and the tokens that it will be answered with."""

    prompt: list[int]
    output: list[int]
    adapter: str | None
    salt: str | None
    cached_tokens: int = 0
    images: Sequence[Image] = ()


class Scheduler:
    """Queues jobs for one rank's cache, paces their tokens, and keeps the counts that `/metrics` shows."""

    def __init__(self, config: EngineConfig, publish: Callable[[list[Event]], None], gate: asyncio.Event) -> None:
        self.cache = BlockCache(
            config.num_blocks,
            config.block_size,
            prefix_caching=config.prefix_caching,
            groups=config.groups,
            retention_interval=config.retention_interval,
            speculation=config.speculation,
        )
        self.started = time.time()
        self.waiting: set[Job] = set()
        self.running: set[Job] = set()
        self.queried_tokens = 0
        self.hit_tokens = 0
        self.decode_steps = 0
        # vLLM has one series for each combination of running and waiting adapters, and never removes any. The value is
        # the time at which that combination last occurred, so the highest value marks the current one.
        self.adapter_states = {("", ""): self.started}
        self._config = config
        self._publish = publish
        self._gate = gate
        self._prefill_lock = asyncio.Lock()
        self._blocks_released = asyncio.Event()

    async def run(self, job: Job, on_token: Callable[[int], Awaitable[None]]) -> None:
        """Call `on_token` with the position of each output token when it is due. Cancelling this aborts the job."""
        allocation = None
        self.waiting.add(job)
        self._update_adapter_states(job)
        try:
            async with self._prefill_lock:
                allocation = await self._admit(job)
                uncached_tokens = len(job.prompt) - job.cached_tokens
                await asyncio.sleep(uncached_tokens * self._config.seconds_per_prefill_token)
            await on_token(0)
            await self._decode(job, allocation, on_token)
        finally:
            self.waiting.discard(job)
            self.running.discard(job)
            self._update_adapter_states(job)
            if allocation is not None:
                self.cache.release(allocation)
                self._blocks_released.set()

    async def _admit(self, job: Job) -> Allocation:
        """Wait for room in the cache, and then mark the job as running.

        As in vLLM, the prompt's blocks are stored and announced when its prefill starts, not when it ends.
        """
        while True:
            allocation = self.cache.admit(job.prompt, job.adapter, job.salt, job.images, max_tokens=len(job.output))
            if allocation is not None:
                break
            self._blocks_released.clear()
            await self._blocks_released.wait()
        job.cached_tokens = allocation.cached_tokens
        self.waiting.remove(job)
        self.running.add(job)
        self._update_adapter_states(job)
        if self._config.prefix_caching:
            self.queried_tokens += len(job.prompt)
            self.hit_tokens += job.cached_tokens
        self._publish(self.cache.take_events())
        return allocation

    async def _decode(self, job: Job, allocation: Allocation, on_token: Callable[[int], Awaitable[None]]) -> None:
        await self._gate.wait()
        started = time.monotonic()
        for position in range(1, len(job.output)):
            # Each token is timed from the start of decoding, so that the lateness of each sleep does not add up.
            due = started + position * self._config.seconds_per_output_token
            await asyncio.sleep(due - time.monotonic())
            await self._gate.wait()
            self.cache.extend(allocation, job.output[position - 1])
            self.decode_steps += 1
            self._publish(self.cache.take_events())
            await on_token(position)

    def _update_adapter_states(self, changed: Job) -> None:
        if changed.adapter:
            self.adapter_states[_adapter_names(self.running), _adapter_names(self.waiting)] = time.time()


def _adapter_names(jobs: set[Job]) -> str:
    return ",".join(sorted({job.adapter for job in jobs if job.adapter}))
