"""Small helpers that every kind of test uses."""

import asyncio
import inspect
import itertools
import json
import os
import socket
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORDINGS = ROOT / "tests/data/vllm"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Below the range that the kernel hands out, and a stretch for each test process, so that no two ever collide.
_FIRST_PORT = 10_000 + 1_000 * (os.getpid() % 22)
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1_000))


def free_port(count=1):
    """The first of `count` free ports in a row."""
    while True:
        ports = [next(_ports) for _ in range(count)]
        try:
            for port in ports:
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        if ports[-1] - ports[0] == count - 1:
            return ports[0]


def program(name):
    found = [*ROOT.glob(f".tools/bin/{name}"), *ROOT.glob(f".tools/extra-*/bin/{name}")]
    assert found, f"{name} is missing: `make test` installs it"
    return str(found[0])


def recorded(name):
    return [json.loads(line) for line in (RECORDINGS / name).read_text("utf-8").splitlines()]


async def until(condition, seconds=30):
    """Wait until the condition, which may be async, gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"never came true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now
