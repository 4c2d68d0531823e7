"""`python -m extproc.sim`: one engine as a process. Once it listens, it prints its ports as a line of JSON."""

import argparse
import asyncio
import dataclasses
import json
import os
import signal
import threading
from typing import Any

from extproc.sim import Engine, EngineConfig


def port_or_off(text: str) -> int | None:
    return None if text.lower() in ("off", "none") else int(text)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def parse_flags() -> tuple[EngineConfig, bool]:
    parser = argparse.ArgumentParser("python -m extproc.sim", description="Run a simulated vLLM server.")
    kinds: dict[object, dict[str, Any]] = {
        bool: {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"},
        int: {"type": int},
        float: {"type": float},
        int | None: {"type": port_or_off, "metavar": "PORT|off"},
        tuple[str, ...]: {"nargs": "+", "action": "extend", "metavar": "NAME"},
    }
    for field in dataclasses.fields(EngineConfig):
        options = {"choices": ("map", "array")} if field.name == "event_format" else kinds.get(field.type, {})
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, default=argparse.SUPPRESS, required=field.name == "model", **options)
    parser.add_argument("--exit-with-stdin", action="store_true", help="exit when standard input closes")
    given: dict[str, Any] = vars(parser.parse_args())
    exit_with_stdin = given.pop("exit_with_stdin")
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return EngineConfig(**given), exit_with_stdin


async def serve(config: EngineConfig, exit_with_stdin: bool) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def watch_stdin() -> None:
        while os.read(0, 4096):
            pass
        if not loop.is_closed():
            loop.call_soon_threadsafe(done.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, done.set)
    if exit_with_stdin:
        # A thread, because the event loop cannot watch a file or /dev/null.
        threading.Thread(target=watch_stdin, daemon=True).start()
    async with Engine(config) as engine:
        ports = {"address": engine.address, "events_port": engine.events_port, "replay_port": engine.replay_port}
        print(json.dumps(ports), flush=True)
        await done.wait()


if __name__ == "__main__":
    asyncio.run(serve(*parse_flags()))
