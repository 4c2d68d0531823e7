"""An engine that plays one of the recordings of real vLLM: it answers each request with the events that followed it."""

import base64
import gzip
import json

from aiohttp import web

from tests.support import RECORDINGS, SMOL
from tests.support.scripted import ScriptedEngine

MODELS = RECORDINGS / "models"
NAMES = sorted(path.name.removeprefix("kv-events-").removesuffix(".jsonl.gz") for path in MODELS.glob("*.jsonl.gz"))


def recorded_requests(name):
    """Each request, with the payloads that followed it as `batches`, which are pairs of rank and payload."""
    requests = []
    with gzip.open(MODELS / f"kv-events-{name}.jsonl.gz") as lines:
        for line in map(json.loads, lines):
            if line["type"] == "zmq":
                requests[-1]["batches"].append((line.get("rank", 0), base64.b64decode(line["frames"][2])))
            else:
                requests.append(line | {"batches": [], "rank": line.get("rank", 0)})
    return requests


class RecordedEngine:
    """Each rank is a scripted engine that publishes, and the first also has the HTTP port. It has no replay."""

    def __init__(self, name):
        self.requests = recorded_requests(name)
        self.ranks = [ScriptedEngine() for _ in {request["rank"] for request in self.requests}]
        self.address = self.ranks[0].address
        self.current = None
        self.renders = 0
        self.ranks[0].page = (MODELS / f"metrics-{name}.txt").read_text()
        self.ranks[0].middlewares = [self._answer]

    @web.middleware
    async def _answer(self, request, handler):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": SMOL, "owned_by": "vllm", "max_model_len": 3072}]})
        if request.path == "/kv_event_sources":
            ports = {rank: {"endpoint": f"tcp://*:{each.events_port}"} for rank, each in enumerate(self.ranks)}
            return web.json_response(dict(reversed(ports.items())))
        if request.path.endswith("/render"):
            return await self._render(await request.json())
        if request.method == "POST" and request.path.startswith("/v1/"):
            for rank, batch in self.current["batches"]:
                await self.ranks[rank].send(batch)
            return web.json_response({"usage": self.current.get("usage")})
        return await handler(request)

    async def _render(self, body):
        if body.pop("mm_payload", None) != "none":
            raise web.HTTPBadRequest  # The recording has no answer to the picker's own test prompts.
        self.renders += 1
        assert body == self.current["body"]
        return web.json_response({"token_ids": self.current["prompt_token_ids"], "features": self.current["features"]})
