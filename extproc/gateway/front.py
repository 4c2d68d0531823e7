"""Chooses a request's pool by its model, for a gateway that has one ext-proc connection for all pools."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from extproc.gateway.processor import PicksEndpoints
from extproc.prompts.rename import model_in_query, model_of
from extproc.prompts.stored import note_stored_responses
from extproc.scheduling.policies import Policies, named_rewrite
from extproc.scheduling.pool import Pool
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import AnsweredError, Outcome, RefusedError, Request, Reservation, ResponseEvent

Card = dict[str, Any]  # One entry of /v1/models.

_FORM_FIELD = re.compile(rb'; name="model"\r\n(?:[^\r]{1,256}\r\n){0,4}\r\n([^\r]{1,1024})\r\n')


@dataclass(slots=True)
class PoolEntry:
    """One pool, as the process that serves ext-proc knows it."""

    picker: PicksEndpoints
    pool: Pool
    policies: Policies
    metrics: Metrics
    checks: Checks
    # This takes the client's Authorization header, and gives only the models of engines that accept it.
    list_models: Callable[[str | None], Awaitable[list[Card]]]
    stores_response: Callable[[str], Awaitable[bool]]
    holds_for_endpoints: bool
    last_names: frozenset[str] = frozenset()

    def serves(self, name: str) -> bool:
        """A pool that has lost its engines keeps their names, so that it can answer 503 or hold the request."""
        if self.pool.base_models:
            return name in self.pool.base_models or name in self.pool.adapters
        return name in self.last_names


class Front:
    """A `PicksEndpoints` in front of one pool or several. It also answers /v1/models for all of them."""

    def __init__(self, pools: Mapping[str, PoolEntry]) -> None:
        self._pools = pools
        self._only = next(iter(pools.values())).picker if len(pools) == 1 else None
        if not self._only:
            for entry in pools.values():
                entry.pool.on_refresh.append(lambda _: self._remember_names())
            self._remember_names()

    async def pick(self, http: Request) -> Reservation:
        """Raises AnsweredError for /v1/models, and RefusedError as the pool's picker does."""
        if not http.body and _asks_for_models(http):
            await self._answer_with_models(http)
        if self._only:
            return await self._only.pick(http)
        http.pool = await self.choose_pool(http)
        return replace(await self._pools[http.pool].picker.pick(http), pool=http.pool)

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None:
        (self._only or self._pools[reservation.pool].picker).observe(reservation, event)

    def release(self, reservation: Reservation, outcome: Outcome) -> None:
        (self._only or self._pools[reservation.pool].picker).release(reservation, outcome)

    async def choose_pool(self, http: Request) -> str:
        """If no pool knows the model, the first that has engines gets the request, so that one gives its own error."""
        note_stored_responses(http)
        if response_id := http.needs_response:
            for name, entry in self._pools.items():
                if await entry.stores_response(response_id):
                    return name
        model = model_of(http.body, thorough=True) if http.body else model_in_query(http.path)
        model = named_rewrite(http.headers) or model or _model_in_form(http)
        if not model and http.skip_reason in ("slow-body", "buffer-full"):
            message = "The body came too slowly, or the picker is short of memory, to read its model."
            raise RefusedError(503, "rejected-unread", message, retry_after=1)
        tests: list[Callable[[str, PoolEntry], bool]] = [
            lambda _, entry: any(model in rule.models for rule in entry.policies.rewrites),
            lambda _, entry: entry.serves(model),
            lambda _, entry: entry.serves(model.rpartition(":")[0]),  # SGLang names an adapter as MODEL:ADAPTER.
            lambda name, _: name == model.lower(),
            lambda _, entry: any(not rule.models for rule in entry.policies.rewrites),
            lambda _, entry: bool(model and len(entry.pool) and not entry.pool.base_models),
            lambda _, entry: bool(model and entry.holds_for_endpoints and not entry.last_names),
            lambda _, entry: bool(len(entry.pool)),
        ]
        for test in tests:
            if passing := [name for name, entry in self._pools.items() if test(name, entry)]:
                return next((name for name in passing if len(self._pools[name].pool)), passing[0])
        return next(iter(self._pools))

    async def _answer_with_models(self, http: Request) -> None:
        """If no engine gives a list, as when the client's key is wrong, the request goes on to one for its error."""
        if self._only and all(_one_engine_lists_all(entry) for entry in self._pools.values()):
            return
        authorization = http.headers.get("authorization")
        lists = await asyncio.gather(*(entry.list_models(authorization) for entry in self._pools.values()))
        cards: dict[str, Card] = {}
        for entry, listed in zip(self._pools.values(), lists, strict=True):
            aliases = entry.policies.rewritten_names if listed else []
            for card in [*listed, *({"id": name, "object": "model", **_owner(listed[0])} for name in aliases)]:
                cards.setdefault(card["id"], card)
        if cards:
            raise AnsweredError(msgspec.json.encode({"object": "list", "data": list(cards.values())}))

    def _remember_names(self) -> None:
        for entry in self._pools.values():
            if entry.pool.base_models:
                entry.last_names = entry.pool.base_models | entry.pool.adapters


def _model_in_form(http: Request) -> str:
    """The audio and image APIs take a multipart form."""
    is_form = http.headers.get("content-type", "").lower().startswith("multipart/form-data")
    match = _FORM_FIELD.search(http.body) if is_form else None
    return match[1].decode(errors="replace") if match else ""


def _asks_for_models(http: Request) -> bool:
    return http.headers.get(":method") == "GET" and http.path.partition("?")[0].rstrip("/").endswith("/v1/models")


def _one_engine_lists_all(entry: PoolEntry) -> bool:
    names = {endpoint.info.names for endpoint in entry.pool}
    return not entry.policies.rewritten_names and (len(entry.pool) < 2 or (len(names) == 1 and all(names)))


def _owner(card: Card) -> Card:
    return {"created": card.get("created", 0), "owned_by": card.get("owned_by", "")}
