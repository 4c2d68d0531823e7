"""Asks an engine for what rarely changes: the models that it serves, and the ports where it publishes KV events."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from extproc.engines.client import EngineClient
from extproc.types import Endpoint, EngineError, EngineInfo


class ReportedPorts(NamedTuple):
    events: int | None  # It is None if the engine says that it publishes no events.
    replay: int | None
    ranks: tuple[int, ...] = ()  # The data-parallel ranks for which it names ports.


class _ModelCard(msgspec.Struct):
    """Its fields are untyped, so that one odd value does not cost us the rest of the list."""

    id: Any
    parent: Any = None  # Only a LoRA adapter has one.
    root: Any = None
    max_model_len: Any = None
    owned_by: Any = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class _VllmPublisher(msgspec.Struct):
    """One rank's entry at /kv_event_sources."""

    endpoint: str | None = None
    replay_endpoint: str | None = None


class _SglangEventPorts(msgspec.Struct):
    endpoint_port_base: int | None = None
    replay_endpoint_port_base: int | None = None


class _SglangEventsConfig(msgspec.Struct):
    endpoint: str | None = "tcp://*:5557"
    replay_endpoint: str | None = None


class _SglangServerInfo(msgspec.Struct):
    """Newer releases give `kv_events`. Older ones only repeat their --kv-events-config flag, as a JSON string."""

    kv_events: _SglangEventPorts | None = None
    kv_events_config: Any = msgspec.UNSET


async def read_info(client: EngineClient, endpoint: Endpoint) -> EngineInfo:
    """Raises EngineError. If the answer is not a list of models, what we knew before is returned."""
    reply = await client.json(endpoint, "/v1/models")
    try:
        cards = msgspec.convert(reply, _ModelList).data
    except msgspec.ValidationError:
        return endpoint.info
    bases = [card for card in cards if not card.parent]
    models = frozenset(str(card.id) for card in bases)
    adapters = frozenset(str(card.id) for card in cards if card.parent)
    if not bases:
        return replace(endpoint.info, models=models, adapters=adapters)
    context = None
    with contextlib.suppress(TypeError, ValueError):
        context = max(int(bases[0].max_model_len), 0) or None
    return EngineInfo(
        models,
        adapters,
        root=str(bases[0].root or bases[0].id),
        context=context,
        engine=str(bases[0].owned_by or "").lower(),
    )


async def read_ports(client: EngineClient, endpoint: Endpoint) -> ReportedPorts | None:
    """Returns None if the engine does not say where it publishes."""
    for read in (_read_vllm_ports, _read_sglang_ports):
        with contextlib.suppress(EngineError, TypeError, ValueError):
            return await read(client, endpoint)
    return None


async def _read_vllm_ports(client: EngineClient, endpoint: Endpoint) -> ReportedPorts:
    by_rank = msgspec.convert(await client.json(endpoint, "/kv_event_sources"), dict[str, _VllmPublisher | None])
    publishers = {int(rank): each for rank, each in by_rank.items() if each and rank.isdecimal()}
    ranks = tuple(sorted(publishers))
    rank = endpoint.spec.rank if endpoint.spec.shares_port or endpoint.spec.rank in ranks else min(ranks, default=0)
    publisher = publishers.get(rank, _VllmPublisher())
    return ReportedPorts(_port(publisher.endpoint), _port(publisher.replay_endpoint), ranks)


async def _read_sglang_ports(client: EngineClient, endpoint: Endpoint) -> ReportedPorts | None:
    """SGLang reports the ports of rank 0, and each further rank adds one."""
    info = msgspec.convert(await client.json(endpoint, "/server_info"), _SglangServerInfo, strict=False)
    rank = endpoint.spec.rank
    if info.kv_events and info.kv_events.endpoint_port_base is not None:
        ports = info.kv_events
        return ReportedPorts(_offset(ports.endpoint_port_base, rank), _offset(ports.replay_endpoint_port_base, rank))
    if info.kv_events_config is msgspec.UNSET:
        return None
    if not info.kv_events_config:
        return ReportedPorts(None, None)
    config = msgspec.json.decode(info.kv_events_config, type=_SglangEventsConfig)
    return ReportedPorts(_port(config.endpoint, rank), _port(config.replay_endpoint, rank))


def _port(address: str | None, rank: int = 0) -> int | None:
    """Only the port of a ZeroMQ address is used, so that an engine cannot make us connect to another host."""
    scheme, _, rest = (address or "").partition("://")
    number = rest.rpartition(":")[2]
    return _offset(int(number), rank) if scheme == "tcp" and number.isdecimal() else None


def _offset(port: int | None, rank: int) -> int | None:
    return port + rank if port is not None and 0 <= port < 65536 - rank else None
