"""The routers under test, each a process of its own, and chats of real text to send through them."""

import asyncio
import contextlib
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import aiohttp

from benchmarks.common import cpu_seconds, real_text, start
from extproc.tokenization.files import load_tokenizer
from tests.support import ROOT, free_port, until
from tests.support.command import serve
from tests.support.rig import CHAT, DUPLEX, MODEL, Client, Reply, Rig, chat

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
_PEER = ROOT / ".tools/peer/bin"


@dataclass(eq=False)
class Way:
    """A way to the engines, and the processes that it keeps busy."""

    client: Client
    pids: list[int]

    def cpu(self) -> float:
        return sum(map(cpu_seconds, self.pids))

    async def send(self, body: bytes, path: str = CHAT) -> Reply:
        reply = await self.client.send(path, body, headers={"content-type": "application/json"})
        assert reply.status == 200, reply.body
        return reply

    async def timed(self, body: bytes, path: str = CHAT) -> tuple[float, Reply]:
        began = time.perf_counter()
        reply = await self.send(body, path)
        return (time.perf_counter() - began) * 1000, reply


class Chats:
    def __init__(self) -> None:
        text, self.rng = real_text(), random.Random(0)
        self._paragraphs = [each for each in text.split("\n\n") if len(each) < 2000]
        sample = "\n\n".join(self.rng.sample(self._paragraphs, 2000))
        self._characters_a_token = len(sample) / len(load_tokenizer(TOKENIZER).encoder.encode(sample))

    def history(self, tokens: int) -> list[str]:
        """Ten messages that no router has seen, since their paragraphs come in a new order."""
        return [self._text(tokens // 10) for _ in range(10)]

    def turn(self, history: list[str]) -> bytes:
        return json.dumps(chat(*history, self._text(60), max_tokens=1)).encode()

    def _text(self, tokens: int) -> str:
        text, size = "", int(tokens * self._characters_a_token)
        while len(text) < size:
            text += self.rng.choice(self._paragraphs) + "\n\n"
        return text[:size]


class Testbed(Rig):
    async def __aenter__(self):
        self.engine, line = await start(self, "benchmarks.engine", TOKENIZER, python=str(_PEER / "python"))
        self.specs = json.loads(line)
        self.straight = Way(Client(self.session, self.specs[0].partition(",")[0]), [])
        return self

    async def kvpick(self, *flags: str, cwd: Path | None = None):
        """In front of the engines that tokenize for real. `cwd` is the folder of another revision."""
        picker = await serve(self, *(f"--endpoint={each}" for each in self.specs[:2]), *flags, quiet=True, cwd=cwd)
        await until(lambda: [line for line in picker.log if "tokenizer loaded" in line], 120)
        return picker

    async def echo(self):
        echo = SimpleNamespace(grpc_port=free_port())
        echo.process, _ = await start(self, "benchmarks.echo", echo.grpc_port, self.specs[0].partition(",")[0])
        return echo

    async def behind_envoy(self, server, response: str = DUPLEX) -> Way:
        front = await self.front(server, response=response)
        return Way(front, [server.process.pid, front.pid])

    async def prepare(self, body: bytes, store: bool = False) -> int:
        return (await self.straight.send(body, "/prepare?store" if store else "/prepare")).json


async def start_peer(rig: Rig, specs: list[str], model: str = MODEL, block_size: int = 16) -> Way:
    """vllm-router, routing by KV events, in front of endpoints given as kvpick takes them."""
    port, urls, sources = free_port(2), [], []
    for spec in specs:
        address, *options = spec.split(",")
        urls.append(f"http://{address}")
        events = dict(option.split("=") for option in options).get("events", 5557)
        sources += ["--kv-event-source", f"{urls[-1]}=tcp://{address.rpartition(':')[0]}:{events}"]
    command = [_PEER / "vllm-router", "--host", "127.0.0.1", "--port", port, "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1, "--policy", "kv_aware", *sources]
    command += ["--kv-event-model", model, "--kv-event-block-size", block_size]
    command += ["--worker-startup-check-interval", 1, "--worker-urls", *urls]
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=asyncio.subprocess.DEVNULL)
    rig.push_async_callback(process.wait)
    rig.callback(process.kill)
    client = Client(rig.session, f"127.0.0.1:{port}")

    async def answers():
        with contextlib.suppress(aiohttp.ClientError):
            return (await client.send("/health")).status == 200

    await until(answers, 60)
    return Way(client, [process.pid])
