"""The demo: the same chats through the picker and through Envoy's own round robin, on fresh simulated engines."""

import asyncio
import contextlib
import signal
import socket
import tempfile
from pathlib import Path

from extproc.app import App
from extproc.demo.chats import Result, run_chats
from extproc.gateway.envoy_config import round_robin_config
from extproc.gateway.proxy import Envoy
from extproc.settings import Settings
from extproc.sim import Engine, EngineConfig, write_demo_model

_MODEL = "demo"


async def compare(engines: int, chats: int, turns: int) -> dict[str, Result]:
    """SIGINT and SIGTERM cancel it, and it then cleans up."""
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_demo_model(Path(folder)))
        return {name: await _run(model, name == "kvpick", engines, chats, turns) for name in ("round robin", "kvpick")}


async def _run(model: str, picking: bool, count: int, chats: int, turns: int) -> Result:
    config = EngineConfig(model, served_names=(_MODEL,), seconds_per_prefill_token=1e-4, seconds_per_output_token=5e-3)
    async with contextlib.AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine(config)) for _ in range(count)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if picking:
            settings = Settings(
                endpoint=tuple(
                    f"{each.address},events={each.events_port},replay={each.replay_port}" for each in engines
                ),
                tokenizer=model,
                proxy_port=port,
                grpc_port=0,
                grpc_health_port=0,
                metrics_port=0,
                admin_port=0,
            )
            await stack.enter_async_context(App(settings))
            await asyncio.gather(*(engine.wait_for_subscribers() for engine in engines))
        else:
            envoy = Envoy(round_robin_config("127.0.0.1", port, [("127.0.0.1", engine.port) for engine in engines]))
            await envoy.start()
            stack.push_async_callback(envoy.stop)
        return await run_chats(f"http://127.0.0.1:{port}", _MODEL, chats, turns, at_once=count)
