"""Sends the same chats through Envoy twice: once with Envoy's own round robin, and once with the picker.

Each pass gets new simulated engines, so that both start with empty caches.
"""

import asyncio
import contextlib
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from extproc.app import App
from extproc.demo.chats import Result, run_chats
from extproc.gateway.envoy_config import round_robin_config
from extproc.gateway.proxy import Envoy
from extproc.settings import Settings
from extproc.sim import Engine, EngineConfig, write_demo_model

_MODEL = "demo"

# A router serves the given engines on the given port for as long as its context is open.
_Router = Callable[[list[Engine], int], contextlib.AbstractAsyncContextManager[None]]


async def compare(engines: int, chats: int, turns: int, begins: Callable[[str], None]) -> dict[str, Result]:
    """Return the results by kind of routing, and call `begins` with each kind before its pass.

    SIGINT and SIGTERM cancel this, which stops all that it started.
    """
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_demo_model(Path(folder)))
        results = {}
        for name, router in ("round robin", _round_robin), ("kvpick", _picker):
            begins(name)
            results[name] = await _measure(router, model, engines, chats, turns)
        return results


async def _measure(router: _Router, model: str, engine_count: int, chats: int, turns: int) -> Result:
    config = EngineConfig(model, served_names=(_MODEL,), seconds_per_prefill_token=1e-4, seconds_per_output_token=5e-3)
    async with contextlib.AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine(config)) for _ in range(engine_count)]
        port = _free_port()
        async with router(engines, port):
            return await run_chats(f"http://127.0.0.1:{port}", _MODEL, chats, turns, at_once=engine_count)


@contextlib.asynccontextmanager
async def _round_robin(engines: list[Engine], port: int) -> AsyncIterator[None]:
    upstreams = [("127.0.0.1", engine.port) for engine in engines]
    envoy = Envoy(round_robin_config("127.0.0.1", port, upstreams))
    await envoy.start()
    try:
        yield
    finally:
        await envoy.stop()


@contextlib.asynccontextmanager
async def _picker(engines: list[Engine], port: int) -> AsyncIterator[None]:
    endpoints = [f"{engine.address},events={engine.events_port},replay={engine.replay_port}" for engine in engines]
    settings = Settings(
        endpoint=tuple(endpoints),
        tokenizer=engines[0].config.model,
        proxy_port=port,  # With this set, the picker starts an Envoy of its own.
        grpc_port=0,
        grpc_health_port=0,
        metrics_port=0,
        admin_port=0,
    )
    async with App(settings):
        await asyncio.gather(*(engine.wait_for_subscribers() for engine in engines))
        yield


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
        return port
