"""Engines that answer at once, so that only the router is timed. They tokenize on request, as vLLM's API server does.

This runs in the peer's environment, on the tokenizers release that vLLM ships with. Of its four servers, the first two
tokenize for real and the other two answer with ids that were made in advance. The second of each pair holds the cache.
"""

import asyncio
import functools
import itertools
import json
import sys
from array import array
from collections.abc import Sequence

import msgspec
from aiohttp import web

from extproc.sim.blocks import BlockRemoved, BlockStored
from extproc.sim.config import EngineConfig
from extproc.sim.events import Publisher
from extproc.sim.model import Model

CONTEXT = 2**20
CHUNK = b'data: {"choices":[{"index":0,"delta":{"content":" word"}}],"id":"%b"}\n\n' % (b"x" * 131)
CHUNK_SECONDS = 0.025


class Engines:
    def __init__(self, name: str) -> None:
        self._config, self._model = EngineConfig(name, replay_port=None), Model(name)
        self._publishers: list[Publisher] = []
        self._prepared = b""
        # vllm-router asks every engine at once. Real ones work side by side, so it is charged for only one of them.
        self._rendered = functools.lru_cache(1)(lambda raw: msgspec.json.encode({"token_ids": self._ids(raw)}))
        self._held: dict[int, dict[bytes, None]] = {}  # Each server's blocks, the least recently used first.

    async def serve(self, number: int) -> str:
        async def models(_):
            return web.json_response({"data": [{"id": "demo", "root": self._config.model, "max_model_len": CONTEXT}]})

        async def render(request):
            raw = await request.read()
            reply = self._prepared if number >= 2 else self._rendered(raw)
            return web.Response(body=reply, content_type="application/json")

        async def chat(request):
            await request.read()
            return web.json_response({"holds": number % 2 == 1})

        async def health(_):
            return web.Response()

        application = web.Application(client_max_size=2**27)
        application.add_routes([web.get("/v1/models", models), web.get("/health", health)])
        application.add_routes([web.post("/v1/chat/completions", chat), web.post("/v1/completions", _stream)])
        application.add_routes([web.post("/v1/chat/completions/render", render), web.post("/prepare", self._prepare)])
        application.add_routes([web.post("/computed", self._computed)])
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        self._publishers.append(publisher := Publisher(self._config))
        publisher.open("")
        return f"127.0.0.1:{runner.addresses[0][1]},events={publisher.port}"

    def _ids(self, raw: bytes) -> list[int]:
        return self._model.chat_ids(json.loads(raw), None, CONTEXT)

    async def _prepare(self, request: web.Request) -> web.Response:
        """Make the ids of a chat in advance. With `?store`, also announce its blocks."""
        ids = self._ids(await request.read())
        self._prepared = msgspec.json.encode({"token_ids": ids})
        if "store" in request.query:
            for number in (1, 3):
                self._store(number, ids)
        return web.json_response(len(ids))

    async def _computed(self, request: web.Request) -> web.Response:
        """Take the ids of a prompt that a server has answered. It could not tokenize them itself and answer at once."""
        self._store(int(request.query["server"]), array("I", await request.read()), int(request.query["capacity"]))
        return web.Response()

    def _store(self, number: int, ids: Sequence[int], capacity: int = sys.maxsize) -> None:
        """Announce the blocks of a prompt that are new to this server, and those evicted to make room for them."""
        held = self._held.setdefault(number, {})
        hashes = [b""]
        for end in range(16, len(ids) + 1, 16):
            hashes.append(hash((hashes[-1], *ids[end - 16 : end])).to_bytes(8, signed=True))
        cached = sum(each in held for each in hashes)
        for each in reversed(hashes[1:]):
            held.pop(each, None)
            held[each] = None
        events = [BlockRemoved(each) for each in itertools.islice(held, max(len(held) - capacity, 0))]
        for event in events:
            del held[event.hash]
        if new := hashes[cached + 1 :]:
            tokens = list(ids[16 * cached : 16 * (cached + len(new))])
            events.append(BlockStored(new, hashes[cached] or None, tokens, None, [None] * len(new)))
            self._publishers[number].publish(events)


async def _stream(request: web.Request) -> web.StreamResponse:
    chunks = (await request.json())["max_tokens"]
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(chunks):
        await asyncio.sleep(CHUNK_SECONDS)
        await response.write(CHUNK)
    return response


async def main(name: str) -> None:
    engines = Engines(name)
    print(json.dumps([await engines.serve(number) for number in range(4)]), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
