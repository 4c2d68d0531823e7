"""Lists the models of a whole pool for a client.

Our own copy of the lists was read with our API key. So one engine of each model is asked again with the client's key,
and a model is listed only if that engine accepts it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from extproc.engines.client import EngineClient
from extproc.types import Endpoint, EngineError

Card = dict[str, Any]

_MAX_CALLS = 32
_TRIES = 2
_SECONDS = 1.0


class _ModelList(msgspec.Struct):
    data: list[Card]


async def list_models(
    pool: Iterable[Endpoint], out_of_service: Callable[[], list[int]], client: EngineClient, authorization: str | None
) -> list[Card]:
    if authorization and not (authorization.isascii() and authorization.isprintable()):
        return []
    avoided = out_of_service()
    groups: dict[str, list[Endpoint]] = {}
    for endpoint in sorted(pool, key=lambda endpoint: (endpoint.slot in avoided, not endpoint.info.root)):
        groups.setdefault(endpoint.info.model_key or endpoint.address, []).append(endpoint)
    usable = [group for group in groups.values() if group[0].slot not in avoided][:_MAX_CALLS]
    lists = await asyncio.gather(*(_list_one_model(group, client, authorization or "") for group in usable))
    return [card for cards in lists for card in cards]


async def _list_one_model(engines: list[Endpoint], client: EngineClient, authorization: str) -> list[Card]:
    for endpoint in engines[:_TRIES]:
        with contextlib.suppress(EngineError, ValueError, RecursionError):
            reply = await client.fetch(endpoint, "/v1/models", seconds=_SECONDS, authorization=authorization)
            listed = msgspec.json.decode(reply, type=_ModelList).data
            if cards := [card for card in listed if isinstance(card.get("id"), str)]:
                others = frozenset().union(*(each.info.adapters for each in engines if each is not endpoint))
                return cards + [_adapter_card(name, cards[0]) for name in sorted(others)]
    return []


def _adapter_card(name: str, base: Card) -> Card:
    return base | {"id": name, "root": name, "parent": base["id"], "max_model_len": None}
