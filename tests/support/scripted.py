"""An engine that publishes exactly the events that a test gives it, to each replica on a socket of its own."""

import asyncio
import time
from collections import deque

import zmq
import zmq.asyncio
from aiohttp import web

from tests.support import free_port
from tests.support.fleets import payload


class ScriptedEngine:
    def __init__(self, listeners=1, replay_buffer=0, tells_start=True, middlewares=()):
        self.port, self._first, self._listeners = free_port(), free_port(listeners + 1), listeners
        self.address = f"127.0.0.1:{self.port}"
        self._buffer, self._tells_start = deque(maxlen=replay_buffer), tells_start
        self.middlewares = middlewares
        self.events_port = self._first
        self.page, self.routes = "", []

    def spec(self, listener=0):
        replay = f",replay={self._first + self._listeners}" if self._buffer.maxlen else ""
        return f"{self.address},events={self._first + listener}{replay}"

    async def __aenter__(self):
        async def metrics(_):
            started = f"process_start_time_seconds {self._started}\n" * self._tells_start
            # An engine whose page never changes is scraped less often.
            return web.Response(text=f"{started}vllm:generation_tokens_total {self.sequence or 0}\n{self.page}")

        async def answer(_):
            return web.json_response({}, headers={"x-sim-engine": self.address})

        self._open()
        application = web.Application(middlewares=self.middlewares)
        application.add_routes([web.get("/metrics", metrics), web.post("/v1/completions", answer), *self.routes])
        self._runner = web.AppRunner(application, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        self._close()
        await self._runner.cleanup()

    def restart(self):
        self._close()
        self._open()

    async def subscribed(self, listener=0):
        """Wait for the next subscription to this socket."""
        while await asyncio.wait_for(self._sockets[listener].recv(), 30) != b"\x01":
            pass

    async def publish(self, *events, to=None):
        await self.send(payload(*events, stamp=time.time()), to)

    async def send(self, batch, to=None):
        self.sequence = 0 if self.sequence is None else self.sequence + 1
        frames = [b"", self.sequence.to_bytes(8), batch]
        self._buffer.append(frames)
        for listener in range(self._listeners) if to is None else to:
            await self._sockets[listener].send_multipart(frames)

    def _open(self):
        self._started, self.sequence = time.time(), None
        self._buffer.clear()
        self._context = zmq.asyncio.Context()
        self._sockets = [self._context.socket(kind) for kind in [zmq.XPUB] * self._listeners + [zmq.ROUTER]]
        for number, socket in enumerate(self._sockets):
            if socket.type == zmq.XPUB:
                socket.xpub_verbose = True
            socket.bind(f"tcp://127.0.0.1:{self._first + number}")
        self._replaying = asyncio.create_task(self._replay(self._sockets[-1]))

    def _close(self):
        self._replaying.cancel()
        self._context.destroy(0)

    async def _replay(self, router):
        while True:
            sender, _, start = await router.recv_multipart()
            for frames in [*(each for each in self._buffer if each[1] >= start), [b"", b"\xff" * 8, b""]]:
                await router.send_multipart([sender, b"", *frames])
