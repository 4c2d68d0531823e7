"""The HTTP port to which a gateway mirrors requests. It answers each with 204, and forwards nothing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import structlog
from aiohttp import web

from extproc.settings import Settings
from extproc.settings.resources import listen
from extproc.telemetry.logs import unquoted
from extproc.telemetry.metrics import Metrics
from extproc.types import Request

log = structlog.get_logger()

_BYTES_FOR_A_REQUEST = 16 * 2**10  # This keeps many small requests within the budget too.


class ShadowServer:
    """A copy is answered before it is tokenized. One that does not fit in --max-buffered-bytes is skipped."""

    def __init__(self, settings: Settings, take: Callable[[Request], Awaitable[bool]], metrics: Metrics) -> None:
        """`take` returns whether the request had a prompt that could be counted."""
        self._settings = settings
        self._take = take
        self._metrics = metrics
        self._free_bytes = settings.max_buffered_bytes
        self._tasks: set[asyncio.Task[None]] = set()
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=1)
        self.port = 0

    async def start(self) -> None:
        listener = listen(
            "--shadow-port or --bind-address", self._settings.listen_host, self._settings.shadow_port or 0
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()
        self.port = listener.getsockname()[1]

    async def stop(self) -> None:
        await self._runner.cleanup()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _handle(self, http: web.BaseRequest) -> web.Response:
        body = bytearray()
        self._free_bytes -= _BYTES_FOR_A_REQUEST
        is_whole = False
        try:
            with contextlib.suppress(OSError, web.RequestPayloadError):
                async with asyncio.timeout(self._settings.body_timeout):
                    is_whole = await self._read(http, body)
        finally:
            if not is_whole:
                self._done(len(body), counted=False)
        if is_whole:
            headers = {name.lower(): value for name, value in http.headers.items()}
            task = asyncio.create_task(self._count(Request(http.path_qs, bytes(body), headers)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return web.Response(status=204)

    async def _read(self, http: web.BaseRequest, body: bytearray) -> bool:
        if http.headers.get("expect", "").lower() == "100-continue":
            await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for chunk in http.content.iter_any():
            body += chunk
            self._free_bytes -= len(chunk)
            if self._free_bytes < 0 or len(body) > self._settings.max_body_bytes:
                return False
        return True

    async def _count(self, request: Request) -> None:
        size = len(request.body)
        counted = False
        try:
            counted = await self._take(request)
        except Exception as error:
            log.error("a mirrored request could not be counted", exception=unquoted(error))
        finally:
            self._done(size, counted)

    def _done(self, size: int, counted: bool) -> None:
        self._free_bytes += size + _BYTES_FOR_A_REQUEST
        self._metrics.shadow_requests.labels("counted" if counted else "skipped").inc()
