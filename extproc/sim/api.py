"""vLLM's HTTP routes.

There are three kinds of path. Utility routes, such as `/metrics` and `/tokenize`, answer at once. The chat and
completion routes go through the scheduler. Any other path is answered with the length and digest of the body that
arrived, so that a test can tell whether a proxy changed it. A WebSocket on such a path echoes each message.
"""

import asyncio
import functools
import hashlib
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import jinja2
from aiohttp import WSMsgType, web

from extproc.sim.chat import Json
from extproc.sim.config import EngineConfig
from extproc.sim.events import Publisher
from extproc.sim.images import Image, expand_images, features
from extproc.sim.metrics import metrics_page
from extproc.sim.model import Model
from extproc.sim.ranks import Balancer
from extproc.sim.replies import Reply, request_id
from extproc.sim.responses import ResponseStore, as_event_stream
from extproc.sim.scheduler import Job, Scheduler

VLLM_VERSION = "0.32.0"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
DEFAULT_MAX_TOKENS = 16
# vLLM applies these fields when it generates, but its /tokenize route ignores them.
IGNORED_BY_TOKENIZE = ("truncate_prompt_tokens", "documents", "reasoning_effort")
ERROR_TYPES = {400: "BadRequestError", 403: "ForbiddenError", 404: "NotFoundError"}


@dataclass
class RecordedRequest:
    """A request as the engine received it. The other fields stay None unless it reaches a scheduler."""

    path: str
    headers: Mapping[str, str]
    body: bytes
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    rank: int | None = None


@dataclass(kw_only=True, eq=False)
class Controls:
    """What a test can read from an engine and set on it. These values survive a restart."""

    # Requests to utility routes are only counted, by path, in `calls`. All others are recorded in `requests`.
    requests: deque[RecordedRequest] = field(default_factory=lambda: deque(maxlen=1024))
    calls: Counter[str] = field(default_factory=Counter)
    running: int = 0  # How many chat and completion requests are open, including those that are queued.
    fail_status: int | None = None  # While this is set, all but the utility routes answer with this status.
    hung_paths: tuple[str, ...] = ()  # A request whose path starts with one of these is taken and never answered.
    # After its first token, each stream is reset, sends an error event, or stops.
    stream_fault: Literal["reset", "error", "stall"] | None = None


class ApiError(Exception):
    """An error response, in the shape that vLLM gives it."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        error_type = ERROR_TYPES.get(status, "InternalServerError")
        self.status = status
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": status}}


@contextmanager
def _errors_as_bad_request() -> Iterator[None]:
    """Answer 400 if reading a body fails. Bodies have no schema, so a wrong shape shows only where it is read."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, jinja2.TemplateError) as error:
        raise ApiError(400, f"{type(error).__name__}: {error}") from error


class Api:
    """Answers every HTTP request to an engine. The engine builds a new one each time it starts."""

    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        schedulers: Sequence[Scheduler],
        publishers: Sequence[Publisher],
        controls: Controls,
    ) -> None:
        self._config = config
        self._model = model
        self._image_id = model.token_id(config.image_token) if config.image_token else None
        self._schedulers = schedulers
        self._publishers = publishers
        self._balancer = Balancer(config.ranks)
        self._controls = controls
        self._store = ResponseStore()
        self._utility_routes: dict[str, Callable[[bytes], web.Response]] = {
            "/health": lambda _: web.Response(),
            "/version": lambda _: web.json_response({"version": VLLM_VERSION}),
            "/metrics": lambda _: web.Response(text=metrics_page(config, schedulers)),
            "/reset_prefix_cache": self._reset,
            "/v1/models": self._models,
            "/kv_event_sources": self._event_sources,
            "/tokenize": self._tokenize,
            f"{CHAT}/render": functools.partial(self._render, chat=True),
            f"{COMPLETIONS}/render": functools.partial(self._render, chat=False),
        }

    async def handle(self, request: web.Request) -> web.StreamResponse:
        raw = await request.read() if request.body_exists else b""
        record = RecordedRequest(request.path, request.headers, raw)
        utility_route = self._utility_routes.get(request.path)
        if utility_route:
            self._controls.calls[request.path] += 1
        else:
            self._controls.requests.append(record)

        if request.path.startswith(self._controls.hung_paths):
            await asyncio.Future()
        if not self._is_authorized(request):
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            if utility_route:
                return utility_route(raw)
            if self._controls.fail_status is not None:
                raise ApiError(self._controls.fail_status, "The engine was told to fail.")
            if request.path in (CHAT, COMPLETIONS):
                return await self._generate(request, record)
            if self._config.responses_store and request.path.startswith(RESPONSES):
                return await self._respond(request.path, raw)
            if request.headers.get("upgrade", "").lower() == "websocket":
                return await _echo_frames(request)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)
        digest = hashlib.sha256(raw).hexdigest()
        return web.json_response({"method": request.method, "path": request.path, "length": len(raw), "sha256": digest})

    def _is_authorized(self, request: web.Request) -> bool:
        key = self._config.api_key
        if not key or not request.path.startswith("/v1"):
            return True
        return request.headers.get("Authorization") == f"Bearer {key}"

    def _reset(self, _: bytes) -> web.Response:
        results = [scheduler.cache.reset() for scheduler in self._schedulers]
        return web.json_response({"success": all(results)})

    def _models(self, _: bytes) -> web.Response:
        config = self._config
        created = int(self._schedulers[0].started)
        card: Json = {"object": "model", "created": created, "owned_by": "vllm", "permission": []}
        base_card = card | {"root": config.model, "parent": None, "max_model_len": config.max_model_len}
        adapter_card = card | {"parent": config.names[0], "max_model_len": None}
        data = [{"id": name, **base_card} for name in config.names]
        data += [{"id": name, "root": f"/adapters/{name}", **adapter_card} for name in config.adapters]
        return web.json_response({"object": "list", "data": data})

    def _event_sources(self, _: bytes) -> web.Response:
        if not self._config.event_sources:
            return web.json_response({"detail": "Not Found"}, status=404)
        sources: Json = {}
        for publisher in self._publishers:
            sources |= publisher.describe()
        return web.json_response(sources)

    def _tokenize(self, raw: bytes) -> web.Response:
        if not self._config.tokenize:
            return web.json_response({"detail": "Not Found"}, status=404)
        max_len = self._config.max_model_len
        with _errors_as_bad_request():
            body = {key: value for key, value in self._parse(raw).items() if key not in IGNORED_BY_TOKENIZE}
            if "messages" in body:
                for message in body["messages"]:
                    message.pop("reasoning_content", None)  # vLLM's /tokenize ignores this field too.
                ids, _ = self._chat_prompt(body)
            elif isinstance(body["prompt"], str):
                ids = self._model.encode(body["prompt"], body.get("add_special_tokens", True))
            else:
                raise ValueError("`prompt` must be a string.")
        token_strs = self._model.token_strings(ids) if body.get("return_token_strs") else None
        return web.json_response({"count": len(ids), "max_model_len": max_len, "tokens": ids, "token_strs": token_strs})

    def _render(self, raw: bytes, chat: bool) -> web.Response:
        if not self._config.render:
            raise ApiError(403, "Rendering is off on this server.")
        with _errors_as_bad_request():
            body = self._parse(raw)
            if body.get("mm_payload", "none") not in ("tensors", "none"):
                raise ValueError("`mm_payload` must be `tensors` or `none`.")
            prompts, images = self._prompts(body, chat)
        shared = {"model": body["model"], "cache_salt": body.get("cache_salt")}
        if images:
            shared["features"] = features(images)
        rendered = [{"request_id": request_id(chat), "token_ids": ids, **shared} for ids in prompts]
        return web.json_response(rendered[0] if chat else rendered)

    async def _generate(self, request: web.Request, record: RecordedRequest) -> web.StreamResponse:
        """Run each prompt of a request as one job, and answer with a stream or, once all have ended, one body."""
        chat = request.path == CHAT
        with _errors_as_bad_request():
            body = self._parse(record.body)
            prompts, images = self._prompts(body, chat)
            jobs = [self._job(body, prompt, images) for prompt in prompts]
            include_usage = (body.get("stream_options") or {}).get("include_usage")
            rank = record.rank = self._balancer.choose(request.headers)
        streaming = bool(body.get("stream"))
        reply = Reply(chat, body["model"], jobs, self._model.answer_texts, bool(body.get("return_token_ids")))
        record.prompt_tokens = sum(len(job.prompt) for job in jobs)
        headers = {"x-sim-rank": str(rank)}
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8", **headers})

        async def on_token(index: int, position: int) -> None:
            record.cached_tokens = sum(job.cached_tokens for job in jobs)
            if streaming:
                await stream.write(_server_sent_events(reply.chunks(index, position)))
                await self._inject_stream_fault(request, stream)

        self._controls.running += 1
        self._balancer.open_requests[rank] += 1
        try:
            if streaming:
                await stream.prepare(request)
            async with asyncio.TaskGroup() as group:
                for index, job in enumerate(jobs):
                    group.create_task(self._schedulers[rank].run(job, functools.partial(on_token, index)))
            if streaming:
                if include_usage:
                    await stream.write(_server_sent_events([reply.usage_chunk()]))
                await stream.write(b"data: [DONE]\n\n")
        except* ConnectionError:
            pass  # When a client leaves, a write can fail before aiohttp cancels this handler.
        finally:
            self._controls.running -= 1
            self._balancer.open_requests[rank] -= 1
        return stream if streaming else web.json_response(reply.whole(), headers=headers)

    async def _respond(self, path: str, raw: bytes) -> web.Response:
        """Create, retrieve or cancel a stored response. A response has always ended before it can be cancelled."""
        with _errors_as_bad_request():
            body = self._parse(raw) if path == RESPONSES else {}
        needed = body.get("previous_response_id") or path.removeprefix(RESPONSES).removesuffix("/cancel").strip("/")
        if needed and needed not in self._store.responses:
            raise ApiError(404, f"Response with id '{needed}' not found.", "response_id")
        if path != RESPONSES:
            return web.json_response(self._store.responses[needed])
        with _errors_as_bad_request():
            as_chat = {"model": body["model"], "messages": self._store.messages(body)}
            job = self._job(as_chat, *self._chat_prompt(as_chat))
        await self._schedulers[0].run(job, lambda _: asyncio.sleep(0))
        response = self._store.finish(body, job, "".join(self._model.answer_texts[token] for token in job.output))
        if body.get("stream"):
            return web.Response(body=as_event_stream(response), content_type="text/event-stream")
        return web.json_response(response)

    async def _inject_stream_fault(self, request: web.Request, stream: web.StreamResponse) -> None:
        match self._controls.stream_fault:
            case "reset" if request.transport:
                request.transport.close()
                raise ConnectionResetError
            case "error":
                error = ApiError(500, "The engine was told to fail.")
                await stream.write(_server_sent_events([error.body]) + b"data: [DONE]\n\n")
                raise ConnectionAbortedError
            case "stall":
                await asyncio.Future()

    def _parse(self, raw: bytes) -> Json:
        body: Json = json.loads(raw)
        body["model"] = body.get("model") or self._config.names[0]
        if body["model"] not in (*self._config.names, *self._config.adapters):
            raise ApiError(404, f"The model `{body['model']}` does not exist.", "model")
        salt = body.get("cache_salt")
        if salt is not None and not re.fullmatch(r"[^@/\\\x00]{1,128}", salt):
            raise ValueError("`cache_salt` is empty, too long or has a forbidden character.")
        return body

    def _chat_prompt(self, body: Json) -> tuple[list[int], list[Image]]:
        config = self._config
        ids = self._model.chat_ids(body, config.chat_template, config.max_model_len, config.image_token)
        if self._image_id is None:
            return ids, []
        return expand_images(body, ids, self._image_id, config.tokens_per_image)

    def _prompts(self, body: Json, chat: bool) -> tuple[list[list[int]], list[Image]]:
        """The token ids of each prompt in a body, and the images. A chat has one prompt, and only a chat has images."""
        max_len = self._config.max_model_len
        images: list[Image] = []
        if chat:
            ids, images = self._chat_prompt(body)
            prompts = [ids]
        else:
            prompts = self._model.completion_ids(body, max_len)
        if not all(prompts):
            raise ValueError("A prompt is empty.")
        longest = max(len(prompt) for prompt in prompts)
        if longest >= max_len:
            message = f"This model's maximum context length is {max_len} tokens. The prompt has {longest}."
            raise ApiError(400, message, "input_tokens")
        return prompts, images

    def _job(self, body: Json, prompt: list[int], images: list[Image]) -> Job:
        if max(prompt) >= self._model.vocab_size:
            raise ValueError(f"Token id {max(prompt)} is not in the vocabulary.")
        max_tokens = _max_tokens(body)
        # vLLM refuses to start with a cache smaller than its context, but tests may set one here. A request that
        # outgrew the cache would wait forever, so the cache limits it too. Its last output token needs no slot.
        max_len = min(self._config.max_model_len, self._schedulers[0].cache.max_tokens + 1)
        room = max_len - len(prompt)
        if room < 1:
            raise ApiError(400, "The prompt is larger than the whole KV cache.", "input_tokens")
        output = self._model.answer(prompt, min(max_tokens, room))
        adapter = body["model"] if body["model"] in self._config.adapters else None
        return Job(prompt, output, adapter, body.get("cache_salt"), images=images)


async def _echo_frames(request: web.Request) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(max_msg_size=0)
    await socket.prepare(request)
    async for message in socket:
        await socket.send_frame(message.data.encode() if message.type is WSMsgType.TEXT else message.data, message.type)
    return socket


def _max_tokens(body: Json) -> int:
    for key in ("max_completion_tokens", "max_tokens"):
        value = body.get(key)
        if value is None:
            continue
        if type(value) is not int or value < 1:
            raise ValueError("`max_tokens` must be a positive integer.")
        return value
    return DEFAULT_MAX_TOKENS


def _server_sent_events(chunks: list[Json]) -> bytes:
    payloads = [json.dumps(chunk, separators=(",", ":")) for chunk in chunks]
    return "".join(f"data: {payload}\n\n" for payload in payloads).encode()
