"""Asks an engine what changes rarely: its models, and where it publishes events."""

import contextlib
import json
from typing import Any

from extproc.engines.client import EngineClient, EngineError
from extproc.types import Endpoint

Ports = tuple[int | None, int | None]  # Events and replay.
_MISSHAPEN = (TypeError, LookupError, AttributeError, ValueError)


async def read_models(client: EngineClient, endpoint: Endpoint) -> None:
    """Raises EngineError."""
    reply, facts = await client.json(endpoint, "/v1/models"), endpoint.facts
    with contextlib.suppress(*_MISSHAPEN):
        bases = [card for card in reply["data"] if not card.get("parent")]
        facts.adapters = frozenset(str(card["id"]) for card in reply["data"] if card.get("parent"))
        facts.models = frozenset(str(card["id"]) for card in bases)
        facts.root = str(bases[0].get("root") or bases[0]["id"])
        facts.context = max(int(bases[0].get("max_model_len") or 0), 0) or None


async def read_ports(client: EngineClient, endpoint: Endpoint) -> Ports | None:
    """None if the engine does not say. No ports if it says that it publishes nothing."""
    rank = endpoint.spec.rank
    with contextlib.suppress(EngineError, *_MISSHAPEN):
        sources = await client.json(endpoint, "/kv_event_sources")  # vLLM, with an entry for each of its ranks.
        return _ports(sources.get(str(rank)) or next(iter(sources.values()), {}), 0)
    with contextlib.suppress(EngineError, *_MISSHAPEN):
        info = await client.json(endpoint, "/server_info")  # SGLang.
        if described := info.get("kv_events"):
            events, replay = described["endpoint_port_base"], described.get("replay_endpoint_port_base")
            return _ports({"endpoint": f"tcp://:{events}", "replay_endpoint": f"tcp://:{replay}"}, rank)
        config = info["kv_events_config"]
        return _ports({"endpoint": "tcp://*:5557"} | json.loads(config), rank) if config else (None, None)
    return None


def _ports(source: Any, rank: int) -> Ports:
    """Only the port is taken: the host is always the endpoint's own."""

    def port(address: str | None) -> int | None:
        scheme, _, rest = (address or "").partition("://")
        number = rest.rpartition(":")[2]
        return int(number) + rank if scheme == "tcp" and number.isdecimal() and int(number) + rank < 65536 else None

    return port(source.get("endpoint")), port(source.get("replay_endpoint"))
