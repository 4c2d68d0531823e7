"""`python -m extproc.sim` runs one engine as a process. Once it listens, it prints its ports as one line of JSON."""

import argparse
import asyncio
import dataclasses
import json
import os
import signal
import threading
from typing import Any, Literal, get_args, get_origin

from extproc.sim import Engine, EngineConfig


def port_or_off(text: str) -> int | None:
    return None if text.lower() in ("off", "none") else int(text)


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


# The argparse options for each type of field in EngineConfig. Fields of other types are read as strings.
OPTIONS_BY_TYPE: dict[object, dict[str, Any]] = {
    bool: {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"},
    int: {"type": int},
    float: {"type": float},
    int | None: {"type": port_or_off, "metavar": "PORT|off"},
    tuple[str, ...]: {"nargs": "+", "action": "extend", "metavar": "NAME"},
}


def parse_flags() -> tuple[EngineConfig, bool]:
    """Return the engine's settings, and whether to exit when standard input closes."""
    parser = argparse.ArgumentParser("python -m extproc.sim", description="Run a simulated vLLM server.")
    for field in dataclasses.fields(EngineConfig):
        flag = "--" + field.name.replace("_", "-")
        options = OPTIONS_BY_TYPE.get(field.type, {})
        if get_origin(field.type) is Literal:
            options = {"choices": get_args(field.type)}
        parser.add_argument(flag, default=argparse.SUPPRESS, required=field.name == "model", **options)
    parser.add_argument("--exit-with-stdin", action="store_true", help="exit when standard input closes")

    values: dict[str, Any] = vars(parser.parse_args())
    exit_with_stdin = values.pop("exit_with_stdin")
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(value)
    try:
        return EngineConfig(**values), exit_with_stdin
    except ValueError as error:
        parser.error(str(error))


async def serve(config: EngineConfig, exit_with_stdin: bool) -> None:
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def watch_stdin() -> None:
        while os.read(0, 4096):
            pass
        if not loop.is_closed():
            loop.call_soon_threadsafe(done.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, done.set)
    if exit_with_stdin:
        # Standard input may be a file or /dev/null, which the event loop cannot watch, so a thread reads it.
        threading.Thread(target=watch_stdin, daemon=True).start()
    async with Engine(config) as engine:
        ports = {"address": engine.address, "events_port": engine.events_port, "replay_port": engine.replay_port}
        print(json.dumps(ports), flush=True)
        await done.wait()


if __name__ == "__main__":
    asyncio.run(serve(*parse_flags()))
