"""Asks an engine to tokenize a request.

vLLM's render routes, such as /v1/chat/completions/render, are tried first, because they run the same code as serving
does. /tokenize is the second choice. It exists on more engines, but takes fewer fields and only one prompt at a time.
"""

import asyncio
import itertools
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from cachetools import TTLCache

from extproc.engine_rules import EngineRules, rules_for
from extproc.prompts import apis, chat
from extproc.prompts.errors import TokenizeError
from extproc.prompts.query import Query, as_ids
from extproc.scheduling.pool import Pool
from extproc.types import Endpoint, EngineError, Tokens

_TOKENIZE_PATH = "/tokenize"
_MAX_TOKENIZE_CALLS = 16
# Without this bound, every request would search the whole pool when no engine tokenizes.
_MAX_CANDIDATES = 16
_UNUSABLE_ROUTE_SECONDS = 30.0
_FAILED_ENGINE_SECONDS = 60.0
_FAILURES_BEFORE_PAUSE = 3
_PAUSE_SECONDS = 5.0
_NO_ROUTE = "The engines do not tokenize on request; vLLM does with --enable-scale-out."
NO_MEDIA_ROUTE = (
    "The engines have no render route, so prompts are matched only approximately from their first image or other "
    "media item on. Start vLLM with --enable-scale-out."
)
_KEY_REFUSED = "The engines refuse our API key; set --engine-api-key-file."


Features = dict[str, list[tuple[str, int, int]]]  # This is what `apis.read_features` returns.


class JsonClient(Protocol):
    """What this module needs of an HTTP client for the engines."""

    async def json(self, endpoint: Endpoint, path: str, body: bytes) -> Any:
        """POST the body and return the parsed reply. Raises EngineError."""


class RemoteTokenizer:
    """Spreads tokenizing over the pool's engines in round-robin order.

    A request waits for the answer, so calls that are likely to fail are not made. A route that an engine lacks, or
    for which it refuses our key, is skipped on that engine for a while. So is an engine after an error or a timeout,
    unless all have had one. A few of those in a row pause all calls, like a circuit breaker.
    """

    def __init__(
        self,
        pool: Pool,
        out_of_service: Callable[[], list[int]],
        client: JsonClient,
        model_key: str = "",
        only: Endpoint | None = None,
    ) -> None:
        """`out_of_service` gives the slots to avoid. Calls go to the engines of one model, or to `only`."""
        self._model_key = model_key
        self._pool = pool
        self._out_of_service = out_of_service
        self._client = client
        self._only = only
        self._turns = itertools.count()
        # The keys are pairs of address and path.
        self._unusable_routes: TTLCache[tuple[str, str], bool] = TTLCache(math.inf, _UNUSABLE_ROUTE_SECONDS)
        self._failed: TTLCache[str, bool] = TTLCache(math.inf, _FAILED_ENGINE_SECONDS)  # The keys are addresses.
        self._consecutive_failures = 0
        self._paused_until = 0.0
        self.unavailable_reason: str | None = None  # Why the engines cannot tokenize. The next success clears it.

    @property
    def rules(self) -> EngineRules:
        """Those of `only`."""
        return rules_for(self._only.info.engine if self._only else "")

    async def render_media(self, api: apis.Api, query: Query, body: bytes, deadline: float) -> tuple[Tokens, Features]:
        """The ids of a chat with media, and where each item is. Raises TokenizeError."""
        endpoint = self._choose_endpoint(
            query, lambda each: self._usable_paths(api, query, each)[:1] == [api.render_path]
        )
        path = api.render_path
        if not path or (endpoint.address, path) in self._unusable_routes:
            raise TokenizeError("engine-unavailable", NO_MEDIA_ROUTE)
        # This field keeps the item's tensors out of the answer. A repeated key is no error, and the last one counts.
        request = body.rstrip().removesuffix(b"}") + b',"mm_payload":"none"}'
        try:
            async with asyncio.timeout_at(deadline):
                reply = await self._client.json(endpoint, path, request)
            ids = _ids_in(reply, "token_ids")
        except TimeoutError as error:
            # The engine may be waiting for the client's URL, so this must not pause the tokenizing of text.
            self._failed[endpoint.address] = True
            raise TokenizeError("deadline", "the engine did not render in time") from error
        except EngineError as error:
            if error.status not in (401, 403, 404, 405, 501) or not _may_serve(endpoint, query.options.get("model")):
                raise TokenizeError("engine-refused", str(error)) from error
            self._unusable_routes[endpoint.address, path] = True
            raise TokenizeError("engine-unavailable", NO_MEDIA_ROUTE) from error
        try:
            with apis.well_formed():
                features = apis.read_features(reply["features"])
        except TokenizeError as error:
            raise TokenizeError("engine-refused", "the reply does not say where the media items are") from error
        return ids, features

    async def tokenize(
        self, api: apis.Api, query: Query, body: bytes, deadline: float | None = None
    ) -> Sequence[Tokens]:
        """The ids of each prompt of the request. `deadline` is on the event loop's clock. Raises TokenizeError."""
        endpoint = self._only or self._choose_endpoint(query, lambda each: bool(self._usable_paths(api, query, each)))
        if time.monotonic() < self._paused_until:
            raise TokenizeError("engine-unavailable", "the engines have failed to tokenize lately")

        statuses = []
        for path in self._usable_paths(api, query, endpoint):
            try:
                async with asyncio.timeout_at(deadline):
                    if path == _TOKENIZE_PATH:
                        sequences = await self._call_tokenize(endpoint, query)
                    else:
                        sequences = await self._call_render(endpoint, path, body)
            except EngineError as error:
                self._raise_unless_route_is_unusable(error, endpoint, query)
                self._unusable_routes[endpoint.address, path] = True
                statuses.append(error.status)
            except TimeoutError as error:
                self._record_failure(endpoint, "The engines tokenize too slowly.")
                raise TokenizeError("deadline", "the engine did not tokenize in time") from error
            else:
                self._consecutive_failures = 0
                self._failed.pop(endpoint.address, None)
                self.unavailable_reason = None
                return sequences

        # If every route was skipped, the reason from the last attempt still stands.
        if statuses or not self.unavailable_reason:
            self.unavailable_reason = _KEY_REFUSED if 401 in statuses else _NO_ROUTE
        raise TokenizeError("engine-unavailable", self.unavailable_reason)

    def _choose_endpoint(self, query: Query, has_route: Callable[[Endpoint], bool]) -> Endpoint:
        """The next endpoint that serves the model and has a usable route, or failing that, the closest to it."""
        slots = self._pool.by_model.get(self._model_key, self._pool.within(None))
        if not len(slots):
            raise TokenizeError("engine-unavailable", "the pool is empty")
        failed = [endpoint.slot for endpoint in self._pool if endpoint.address in self._failed] if self._failed else []
        for avoided in (self._out_of_service(), failed):
            if avoided and len(rest := np.setdiff1d(slots, avoided)):
                slots = rest
        turn = next(self._turns)
        model = query.options.get("model")
        in_turn = (self._pool[slots[(turn + step) % len(slots)]] for step in range(len(slots)))
        serving = (endpoint for endpoint in in_turn if _may_serve(endpoint, model))

        first_serving = None
        for endpoint in itertools.islice(serving, _MAX_CANDIDATES):
            if has_route(endpoint):
                return endpoint
            first_serving = first_serving or endpoint
        return first_serving or self._pool[slots[turn % len(slots)]]

    def _usable_paths(self, api: apis.Api, query: Query, endpoint: Endpoint) -> list[str]:
        differs_from_serving = query.is_chat and rules_for(endpoint.info.engine).ignores_template(
            endpoint.info.root or ""
        )
        paths = (api.render_path, None if differs_from_serving else _TOKENIZE_PATH)
        return [path for path in paths if path and (endpoint.address, path) not in self._unusable_routes]

    def _raise_unless_route_is_unusable(self, error: EngineError, endpoint: Endpoint, query: Query) -> None:
        """Raise TokenizeError if the engine or the request is at fault, since another route would fail as well."""
        status = error.status
        if status is None or status == 429 or (status >= 500 and status != 501):
            self._record_failure(endpoint, f"The engines fail to tokenize: {error}.")
            raise TokenizeError("engine-unavailable", str(error)) from error
        # vLLM answers 404 both for an unknown route and for an unknown model.
        unknown_model = status == 404 and not _may_serve(endpoint, query.options.get("model"))
        if unknown_model or status in (400, 413, 422):
            raise TokenizeError("engine-refused", str(error)) from error

    def _record_failure(self, endpoint: Endpoint, reason: str) -> None:
        self._failed[endpoint.address] = True
        self._consecutive_failures += 1
        if self._consecutive_failures >= _FAILURES_BEFORE_PAUSE:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            self.unavailable_reason = reason

    async def _call_render(self, endpoint: Endpoint, path: str, body: bytes) -> list[Tokens]:
        reply = await self._client.json(endpoint, path, body)
        # The reply for a completion is a list with an entry for each prompt, and for a chat it is one object.
        entries = reply if isinstance(reply, list) and reply else [reply]
        return [_ids_in(entry, "token_ids") for entry in entries]

    async def _call_tokenize(self, endpoint: Endpoint, query: Query) -> list[Tokens]:
        options = query.options
        if len(query.texts) > _MAX_TOKENIZE_CALLS or options.get("truncate_prompt_tokens") is not None:
            raise TokenizeError("engine-refused", "/tokenize neither truncates nor takes a batch")
        common = {"add_special_tokens": options.get("add_special_tokens", not query.is_chat)}
        if options.get("model"):
            common["model"] = options["model"]
        with apis.well_formed():
            bodies = [{"prompt": text} for text in query.texts] or [chat.for_tokenize_route(options)]
        replies = []
        for body in bodies:
            replies.append(await self._client.json(endpoint, _TOKENIZE_PATH, json.dumps(common | body).encode()))
        return [_ids_in(reply, "tokens") for reply in replies]


def _may_serve(endpoint: Endpoint, model: str | None) -> bool:
    """An engine that has not listed its models is assumed to serve any."""
    if not model or not endpoint.info.models:
        return True
    return model in endpoint.info.names or rules_for(endpoint.info.engine).serves_any_name


def _ids_in(reply: Any, key: str) -> Tokens:
    try:
        return as_ids(reply[key])
    except (TypeError, LookupError, OverflowError, TokenizeError) as error:
        raise EngineError("the reply has no token ids", 200) from error
