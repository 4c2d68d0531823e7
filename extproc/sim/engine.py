"""Starts, stops and restarts one simulated engine, inside the caller's event loop."""

import asyncio
import ssl
from typing import Any, Self

from aiohttp import web

from extproc.sim.api import Api, Controls
from extproc.sim.config import EngineConfig, join_address
from extproc.sim.events import Publisher
from extproc.sim.model import load_model
from extproc.sim.scheduler import Scheduler

MAX_BODY_BYTES = 128 * 2**20


class Engine(Controls):
    """A simulated vLLM server. Use it with `async with`.

    A restart looks to clients like a new process on the same ports: the prefix cache is empty, event batches are
    numbered from zero, and the start time changes. Tests inject faults with `gate`, `drop_events` and the fields of
    `Controls`. `events_port`, `replay_port` and `sequence` are those of rank 0, and their plurals list every rank's.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.config = config
        self.port = config.port
        # While the gate is cleared, every request pauses after its first output token, and so stays in flight.
        self.gate = asyncio.Event()
        self.gate.set()
        self._publishers = [Publisher(config, rank) for rank in range(config.ranks)]
        self._runner: web.AppRunner | None = None
        # This maps the task of each request in progress to its connection.
        self._handlers: dict[asyncio.Task[Any], web.RequestHandler] = {}

    @property
    def address(self) -> str:
        return join_address(self.config.host, self.port)

    @property
    def events_port(self) -> int | None:
        return self._publishers[0].port

    @property
    def replay_port(self) -> int | None:
        return self._publishers[0].replay_port

    @property
    def sequence(self) -> int | None:
        """The sequence number of the last event batch since the engine started, even if that batch was dropped."""
        return self._publishers[0].sequence

    @property
    def events_ports(self) -> list[int | None]:
        return [publisher.port for publisher in self._publishers]

    @property
    def replay_ports(self) -> list[int | None]:
        return [publisher.replay_port for publisher in self._publishers]

    @property
    def sequences(self) -> list[int | None]:
        return [publisher.sequence for publisher in self._publishers]

    @property
    def drop_events(self) -> bool:
        """While this is true, event batches are numbered and kept for replay, but not published."""
        return self._publishers[0].drop

    @drop_events.setter
    def drop_events(self, drop: bool) -> None:
        for publisher in self._publishers:
            publisher.drop = drop

    async def wait_for_subscribers(self, n: int = 1) -> None:
        """Wait until every rank has had `n` subscribers."""
        for publisher in self._publishers:
            await publisher.wait_for_subscribers(n)

    async def start(self) -> None:
        model = await asyncio.to_thread(load_model, self.config.model)
        schedulers = [Scheduler(self.config, publisher.publish, self.gate) for publisher in self._publishers]
        api = Api(self.config, model, schedulers, self._publishers, self)

        async def handle(request: web.Request) -> web.StreamResponse:
            task = asyncio.current_task()
            if task:
                self._handlers[task] = request.protocol
                task.add_done_callback(self._handlers.pop)
            return await api.handle(request)

        async def add_engine_header(_: web.Request, response: web.StreamResponse) -> None:
            response.headers["x-sim-engine"] = self.address

        # aiohttp also refuses a body of exactly its limit, so the limit is one byte higher.
        app = web.Application(client_max_size=MAX_BODY_BYTES + 1)
        app.router.add_route("*", "/{path:.*}", handle)
        app.on_response_prepare.append(add_engine_header)
        tls = None
        if self.config.ssl_certfile:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(self.config.ssl_certfile)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, auto_decompress=False)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self.config.host, self.port, backlog=1024, ssl_context=tls).start()
            self.port = self._runner.addresses[0][1]
            for publisher in self._publishers:
                publisher.open(f"kv@{self.address}@{self.config.names[0]}")
        except BaseException:
            await self.stop()
            raise

    async def stop(self, drain: bool = False) -> None:
        """Cut every connection, as when a process dies. With `drain`, let running requests finish first."""
        runner = self._runner
        if runner is None or runner.server is None:
            return
        server = runner.server
        for site in runner.sites:
            await site.stop()
        busy = set(self._handlers.values())
        for connection in server.connections:
            if drain and connection in busy:
                connection.close()  # aiohttp closes the connection after it has sent the response.
            elif drain:
                connection.force_close()
            elif connection.transport is not None:
                connection.transport.abort()
        if self._handlers:
            await asyncio.wait(list(self._handlers))
        # Another call to `stop` may have interrupted this drain and cleaned up already.
        if self._runner is runner:
            self._runner = None
            await runner.cleanup()
            for publisher in self._publishers:
                await publisher.close()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
