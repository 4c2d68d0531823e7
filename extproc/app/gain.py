"""Builds what measures the gain: shadow mode, the trace recorder and the access log."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence

import structlog

from extproc.app.served_pool import ServedPool
from extproc.index.prefix_index import Index
from extproc.scheduling.journal import RequestRecord, likely_output
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import TokenizedRequest
from extproc.scheduling.targets import ANY_NAME
from extproc.settings import Settings
from extproc.shadow.estimate import ShadowEstimate
from extproc.shadow.recorder import TraceRecorder
from extproc.shadow.server import ShadowServer
from extproc.telemetry.checks import EveryPoolsChecks
from extproc.telemetry.logs import safe_request_id
from extproc.types import BlockKeys, Request

log = structlog.get_logger()


class GainMeters:
    """`stack` stops what it starts."""

    def __init__(
        self, settings: Settings, secret: bytes, pools: Sequence[ServedPool], stack: contextlib.AsyncExitStack
    ) -> None:
        self._settings = settings
        self._pools = {pool.name: pool for pool in pools}
        self._metrics = pools[0].metrics
        self._stack = stack
        self._recorder: TraceRecorder | None = None
        self.shadow_server: ShadowServer | None = None
        if settings.record_trace:
            checks = EveryPoolsChecks([pool.checks for pool in pools])
            self._recorder = TraceRecorder(
                settings.record_trace, settings.record_trace_max_bytes, self._metrics, checks
            )
            stack.push_async_callback(self._recorder.close)
            if not settings.index_secret and settings.record_trace.stat().st_size:
                problem = (
                    f"The rows already in {settings.record_trace} will match no new ones, so a replay will find too "
                    "few hits. Set --index-secret and begin a new file."
                )
                checks.report("trace", problem, "--index-secret", hint=True)
        for pool in pools:
            parts = pool.parts
            if settings.record_trace or settings.access_log:
                parts.journal.on_end.append(functools.partial(self._request_ended, pool.name))
            if settings.shadow_port is not None:
                pooled = Index(secret, time.monotonic, settings.max_index_memory)
                pool.shadow = ShadowEstimate(
                    parts.pool, parts.index, pooled, parts.capacity, pool.metrics, time.monotonic
                )
                parts.caches.on_stored = pool.shadow.blocks_stored

    async def start_shadow_server(self, choose_pool: Callable[[Request], Awaitable[str]]) -> None:
        self.shadow_server = ShadowServer(
            self._settings, functools.partial(self._take_copy, choose_pool), self._metrics
        )
        self._stack.push_async_callback(self.shadow_server.stop)
        await self.shadow_server.start()

    async def _take_copy(self, choose_pool: Callable[[Request], Awaitable[str]], http: Request) -> bool:
        arrived_at = time.time()
        pool = self._pools[await choose_pool(http) if len(self._pools) > 1 else next(iter(self._pools))]
        request = await pool.parts.picker.prepare(http)
        if not pool.shadow or not request.keys.sequences or not _would_be_accepted(request, pool.parts.pool):
            return False
        prompts = pool.shadow.add(request.keys, request.prompt.output)
        if self._recorder:
            self._recorder.record(arrived_at, prompts, likely_output(request), pool.name)
        return True

    def _request_ended(self, pool: str, record: RequestRecord, prompts: Sequence[BlockKeys]) -> None:
        if self._recorder:
            self._recorder.record(record.arrived_at - record.route.held_seconds, prompts, record.output_tokens, pool)
        if self._settings.access_log:
            fields = record.json() | {"request_id": safe_request_id(record.request_id or "")}
            log.info("request", pool=pool or None, **fields)


def _would_be_accepted(request: TokenizedRequest, pool: Pool) -> bool:
    """We never see a mirrored request's response, but an unknown model or too long a prompt is sure to be refused."""
    name = request.served_name
    is_listed = not pool.base_models or name in (None, ANY_NAME) or name in pool.base_models or name in pool.adapters
    longest = max(map(len, request.prompt.sequences)) if request.prompt.exact else 0
    return is_listed and any(longest < (endpoint.info.context or longest + 1) for endpoint in pool)
