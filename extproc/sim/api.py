"""vLLM's HTTP routes, for one run of an engine."""

import asyncio
import functools
import hashlib
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import jinja2
from aiohttp import web

from extproc.sim.chat import Json
from extproc.sim.config import EngineConfig
from extproc.sim.events import Publisher
from extproc.sim.metrics import metrics_page
from extproc.sim.model import Model
from extproc.sim.replies import VERSION, Reply, request_id
from extproc.sim.scheduler import Job, Scheduler

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SERVING_ONLY = ("truncate_prompt_tokens", "documents", "reasoning_effort")


@dataclass
class Record:
    """A client's request. The token counts stay None unless it reaches the scheduler."""

    path: str
    headers: Mapping[str, str]
    body: bytes
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(kw_only=True, eq=False)
class Controls:
    """What a test observes and steers. It outlives a restart."""

    requests: deque[Record] = field(default_factory=lambda: deque(maxlen=1024))
    calls: Counter[str] = field(default_factory=Counter)  # By path, for the routes that `requests` leaves out.
    running: int = 0
    fail_status: int | None = None


class RefusedError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        kind = {400: "BadRequestError", 403: "ForbiddenError", 404: "NotFoundError"}.get(status, "InternalServerError")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


@contextmanager
def _validating() -> Iterator[None]:
    """There is no schema: a body of the wrong shape fails where it is read, and that is a 400."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, jinja2.TemplateError) as error:
        raise RefusedError(400, f"{type(error).__name__}: {error}") from error


class Api:
    def __init__(
        self, config: EngineConfig, model: Model, scheduler: Scheduler, publisher: Publisher, controls: Controls
    ) -> None:
        self._config, self._model, self._scheduler = config, model, scheduler
        self._publisher, self._controls = publisher, controls
        self._infrastructure: dict[str, Callable[[bytes], web.Response]] = {
            "/health": lambda _: web.Response(),
            "/version": lambda _: web.json_response({"version": VERSION}),
            "/metrics": lambda _: web.Response(text=metrics_page(config, scheduler)),
            "/reset_prefix_cache": lambda _: web.json_response({"success": scheduler.cache.reset()}),
            "/v1/models": self._models,
            "/kv_event_sources": self._event_sources,
            "/tokenize": self._tokenize,
            f"{CHAT}/render": functools.partial(self._render, chat=True),
            f"{COMPLETIONS}/render": functools.partial(self._render, chat=False),
        }

    async def handle(self, request: web.Request) -> web.StreamResponse:
        raw, key = await request.read(), self._config.api_key
        record = Record(request.path, request.headers, raw)
        route = self._infrastructure.get(request.path)
        if route:
            self._controls.calls[request.path] += 1
        else:
            self._controls.requests.append(record)
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            if route:
                return route(raw)
            if self._controls.fail_status is not None:
                raise RefusedError(self._controls.fail_status, "The engine was told to fail.")
            if request.path in (CHAT, COMPLETIONS):
                return await self._generate(request, record)
        except RefusedError as refusal:
            return web.json_response(refusal.body, status=refusal.status)
        digest = hashlib.sha256(raw).hexdigest()
        return web.json_response({"method": request.method, "path": request.path, "length": len(raw), "sha256": digest})

    def _models(self, _: bytes) -> web.Response:
        config = self._config
        card: Json = {"object": "model", "created": int(self._scheduler.started), "owned_by": "vllm", "permission": []}
        base = card | {"root": config.model, "parent": None, "max_model_len": config.max_model_len}
        tuned = card | {"parent": config.names[0], "max_model_len": None}
        data = [{"id": name, **base} for name in config.names]
        data += [{"id": name, "root": f"/adapters/{name}", **tuned} for name in config.adapters]
        return web.json_response({"object": "list", "data": data})

    def _event_sources(self, _: bytes) -> web.Response:
        if not self._config.event_sources:
            return web.json_response({"detail": "Not Found"}, status=404)
        return web.json_response(self._publisher.describe())

    def _tokenize(self, raw: bytes) -> web.Response:
        if not self._config.tokenize:
            return web.json_response({"detail": "Not Found"}, status=404)
        limit = self._config.max_model_len
        with _validating():
            body = {key: value for key, value in self._parse(raw).items() if key not in SERVING_ONLY}
            if "messages" in body:
                for message in body["messages"]:
                    message.pop("reasoning_content", None)
                ids = self._model.chat_ids(body, self._config.chat_template, limit)
            elif isinstance(body["prompt"], str):
                ids = self._model.encode(body["prompt"], body.get("add_special_tokens", True))
            else:
                raise ValueError("`prompt` must be a string.")
        spelled = self._model.spell(ids) if body.get("return_token_strs") else None
        return web.json_response({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": spelled})

    def _render(self, raw: bytes, chat: bool) -> web.Response:
        if not self._config.render:
            raise RefusedError(403, "Rendering is off on this server.")
        with _validating():
            body = self._parse(raw)
            prompts = self._prompts(body, chat)
        shared = {"model": body["model"], "cache_salt": body.get("cache_salt")}
        rendered = [{"request_id": request_id(chat), "token_ids": ids, **shared} for ids in prompts]
        return web.json_response(rendered[0] if chat else rendered)

    async def _generate(self, request: web.Request, record: Record) -> web.StreamResponse:
        chat = request.path == CHAT
        with _validating():
            body = self._parse(record.body)
            jobs = [self._job(body, prompt) for prompt in self._prompts(body, chat)]
            with_usage = (body.get("stream_options") or {}).get("include_usage")
        reply = Reply(chat, body["model"], jobs, self._model.answer_texts, bool(body.get("return_token_ids")))
        record.prompt_tokens = sum(len(job.prompt) for job in jobs)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

        async def send(chunks: list[Json]) -> None:
            await stream.write("".join(f"data: {json.dumps(c, separators=(',', ':'))}\n\n" for c in chunks).encode())

        async def emit(index: int, position: int) -> None:
            record.cached_tokens = sum(job.cached_tokens for job in jobs)
            if stream.prepared:
                await send(reply.chunks(index, position))

        self._controls.running += 1
        try:
            if body.get("stream"):
                await stream.prepare(request)
            async with asyncio.TaskGroup() as group:
                for index, job in enumerate(jobs):
                    group.create_task(self._scheduler.run(job, functools.partial(emit, index)))
            if stream.prepared:
                await send([reply.usage_chunk()] if with_usage else [])
                await stream.write(b"data: [DONE]\n\n")
        except* ConnectionError:
            pass  # A write can learn that the client left before the handler is cancelled for it.
        finally:
            self._controls.running -= 1
        return stream if body.get("stream") else web.json_response(reply.whole())

    def _parse(self, raw: bytes) -> Json:
        body: Json = json.loads(raw)
        body["model"] = body.get("model") or self._config.names[0]
        if body["model"] not in (*self._config.names, *self._config.adapters):
            raise RefusedError(404, f"The model `{body['model']}` does not exist.", "model")
        if body.get("cache_salt") is not None and not re.fullmatch(r"[^@/\\\x00]{1,128}", body["cache_salt"]):
            raise ValueError("`cache_salt` is empty, too long or has a forbidden character.")
        return body

    def _prompts(self, body: Json, chat: bool) -> list[list[int]]:
        limit = self._config.max_model_len
        if chat:
            prompts = [self._model.chat_ids(body, self._config.chat_template, limit)]
        else:
            prompts = self._model.completion_ids(body, limit)
        if not all(prompts):
            raise ValueError("A prompt is empty.")
        if (longest := max(map(len, prompts))) >= limit:
            message = f"This model's maximum context length is {limit} tokens. The prompt has {longest}."
            raise RefusedError(400, message, "input_tokens")
        return prompts

    def _job(self, body: Json, prompt: list[int]) -> Job:
        if max(prompt) >= self._model.vocab_size:
            raise ValueError(f"Token id {max(prompt)} is not in the vocabulary.")
        wanted = next((body[key] for key in ("max_completion_tokens", "max_tokens") if body.get(key) is not None), 16)
        if type(wanted) is not int or wanted < 1:
            raise ValueError("`max_tokens` must be a positive integer.")
        # vLLM will not start with a cache shorter than its context. Here it may be, and such a prompt would never run.
        cache = self._scheduler.cache
        room = min(self._config.max_model_len, cache.capacity * cache.block_size + 1) - len(prompt)
        if room < 1:
            raise RefusedError(400, "The prompt is larger than the whole KV cache.", "input_tokens")
        adapter = body["model"] if body["model"] in self._config.adapters else None
        return Job(prompt, self._model.answer(prompt, min(wanted, room)), adapter, body.get("cache_salt"))
