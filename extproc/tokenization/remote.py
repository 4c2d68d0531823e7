"""Tokenizing by an engine: its render routes, which are the serving path itself, or else its /tokenize."""

import asyncio
import itertools
import json
import time
from collections.abc import Sequence
from typing import Any

from extproc.engines.client import EngineClient, EngineError
from extproc.fleet import Fleet
from extproc.prompts import apis, chat
from extproc.prompts.errors import TokenizeError
from extproc.prompts.query import Query, as_ids
from extproc.types import Endpoint, Tokens

_TOKENIZE = "/tokenize"
_MOST_CALLS = 16  # /tokenize takes one prompt of a batch at a time.
_MOST_CANDIDATES = 16  # Where no engine tokenizes, every request would look through the whole pool.
_ABSENT_SECONDS = 30.0
_FAILURES_TO_OPEN, _OPEN_SECONDS = 3, 5.0
_NO_ROUTE = "The engines do not tokenize on request; vLLM does with --enable-scale-out."
_NO_KEY = "The engines refuse our API key; set --engine-api-key-file."


class RemoteTokenizer:
    def __init__(self, fleet: Fleet, client: EngineClient, only: Endpoint | None = None) -> None:
        self._fleet, self._client, self._only = fleet, client, only
        self._turns = itertools.count()
        self._absent: dict[tuple[str, str], float] = {}  # Addresses and paths not worth trying, and until when.
        self._failures = 0
        self._open_until = 0.0
        self.trouble: str | None = None

    async def tokenize(
        self, api: apis.Api, query: Query, body: bytes, deadline: float | None = None
    ) -> Sequence[Tokens]:
        endpoint, causes = self._only or self._endpoint(api, query), []
        if time.monotonic() < self._open_until:
            raise TokenizeError("engine-unavailable", "the engines have failed to tokenize lately")
        for path in self._paths(api, endpoint):
            try:
                asking = self._tokenize(endpoint, query) if path == _TOKENIZE else self._render(endpoint, path, body)
                async with asyncio.timeout_at(deadline):
                    ids = await asking
            except EngineError as error:
                causes.append(self._judge(error, path, endpoint, query))
            except TimeoutError as error:
                self._failed("The engines tokenize too slowly.")
                raise TokenizeError("deadline", "the engine did not tokenize in time") from error
            else:
                self._failures, self.trouble = 0, None
                return ids
        self.trouble = _NO_KEY if _NO_KEY in causes else _NO_ROUTE if causes else self.trouble or _NO_ROUTE
        raise TokenizeError("engine-unavailable", self.trouble)

    def _paths(self, api: apis.Api, endpoint: Endpoint) -> list[str]:
        now, paths = time.monotonic(), filter(None, (api.render_path, _TOKENIZE))
        return [path for path in paths if self._absent.get((endpoint.address, path), 0) <= now]

    def _endpoint(self, api: apis.Api, query: Query) -> Endpoint:
        pool, model = self._fleet.pool, query.options.get("model")
        slots = self._fleet.failures.usable(pool.within(None))
        if not len(slots):
            raise TokenizeError("engine-unavailable", "the pool is empty")
        turn = next(self._turns)
        candidates = (pool[slots[(turn + step) % len(slots)]] for step in range(len(slots)))
        first = None
        for endpoint in itertools.islice((each for each in candidates if _serves(each, model)), _MOST_CANDIDATES):
            if self._paths(api, endpoint):
                return endpoint
            first = first or endpoint
        return first or pool[slots[turn % len(slots)]]

    def _judge(self, error: EngineError, path: str, endpoint: Endpoint, query: Query) -> str:
        """Returns why this path is of no use, or raises if the fault lies with the request or with the engine."""
        status = error.status
        if status is None or status == 429 or (status >= 500 and status != 501):
            self._failed(f"The engines fail to tokenize: {error}.")
            raise TokenizeError("engine-unavailable", str(error)) from error
        if status in (400, 413, 422) or (status == 404 and not _serves(endpoint, query.options.get("model"))):
            raise TokenizeError("engine-refused", str(error)) from error
        now = time.monotonic()
        self._absent = {place: until for place, until in self._absent.items() if until > now}
        self._absent[endpoint.address, path] = now + _ABSENT_SECONDS
        return _NO_KEY if status == 401 else _NO_ROUTE

    def _failed(self, trouble: str) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_OPEN:
            self._open_until, self.trouble = time.monotonic() + _OPEN_SECONDS, trouble

    async def _render(self, endpoint: Endpoint, path: str, body: bytes) -> list[Tokens]:
        reply = await self._client.json(endpoint, path, body)
        return [_ids(each, "token_ids") for each in (reply if isinstance(reply, list) and reply else [reply])]

    async def _tokenize(self, endpoint: Endpoint, query: Query) -> list[Tokens]:
        options = query.options
        if len(query.texts) > _MOST_CALLS or options.get("truncate_prompt_tokens") is not None:
            raise TokenizeError("engine-refused", "/tokenize neither truncates nor takes a batch")
        common = {"add_special_tokens": options.get("add_special_tokens", not query.is_chat)}
        common |= {"model": options["model"]} if options.get("model") else {}
        with apis.well_formed():
            bodies = [{"prompt": text} for text in query.texts] or [chat.for_tokenize_route(options)]
        replies = [await self._client.json(endpoint, _TOKENIZE, json.dumps(common | each).encode()) for each in bodies]
        return [_ids(reply, "tokens") for reply in replies]


def _serves(endpoint: Endpoint, model: str | None) -> bool:
    facts = endpoint.facts
    return not model or not facts.models or model in facts.models or model in facts.adapters


def _ids(reply: Any, key: str) -> Tokens:
    try:
        return as_ids(reply[key])
    except (TypeError, LookupError, OverflowError, TokenizeError) as error:
        raise EngineError("the reply has no token ids", 200) from error
