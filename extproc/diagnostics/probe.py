"""Tries everything that the picker needs of one engine, and says what would mend each thing that fails."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import zmq

from extproc.engines import gauges, sockets
from extproc.engines import info as survey
from extproc.engines.client import EngineClient, EngineError
from extproc.engines.ports import EventPorts
from extproc.fleet import Fleet
from extproc.prompts import apis
from extproc.prompts.errors import TokenizeError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Finding
from extproc.telemetry.tasks import eventually
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.verifier import PROBE_TEXT
from extproc.types import Endpoint, Prompt

PATIENCE_SECONDS = 4.0
_ANSWER_SECONDS = 20.0
_EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5558"}'"""
)
_NETWORK = "that no network policy or mesh blocks it (Helm: networkPolicy.engineEventPorts)"
_TURNS = [{"role": role, "content": PROBE_TEXT} for role in ("system", "user", "assistant", "user")]
_TOOL = {"type": "function", "function": {"name": "f", "description": "a < b", "parameters": {"z": 1, "a": 2}}}
_CHATS: list[dict[str, Any]] = [{"messages": _TURNS[-1:]}, {"messages": _TURNS}, {"messages": _TURNS, "tools": [_TOOL]}]


class EngineProbe:
    def __init__(
        self, endpoint: Endpoint, fleet: Fleet, client: EngineClient, ports: EventPorts, context: "zmq.Context[Any]"
    ) -> None:
        self._endpoint, self._fleet, self._client, self._ports, self._context = endpoint, fleet, client, ports, context
        self._renderer = RemoteTokenizer(fleet, client, only=endpoint)

    async def run(self, model: ChatTokenizer | None, port_contested: bool) -> AsyncIterator[Finding]:
        yield (http := await self._http())
        if http.level == "failure":
            return
        seen, cause = gauges.Gauges(), "/metrics shows no load"
        try:
            seen = gauges.parse((await self._client.fetch(self._endpoint, "/metrics")).decode(errors="replace"))
        except EngineError as error:
            cause = str(error)
        if seen.running is None:
            remedy = "vLLM must run without --disable-log-stats, and SGLang with --enable-metrics."
            yield Finding("metrics", "warning", f"{cause}, so traffic that bypasses us is unseen. {remedy}")
        if seen.prefix_caching is False:
            yield Finding("prefix-caching", "failure", "It is off. Start the engine with --enable-prefix-caching.")
        elif not port_contested:
            if seen.prefix_caching:
                yield Finding("prefix-caching", "ok", "It is on.")
            reported = await survey.read_ports(self._client, self._endpoint)
            block_size = seen.block_size or self._fleet.index[self._endpoint].block_size
            yield (events := await self._events(reported, block_size))
            if events.level != "failure":
                yield await self._replay(reported)
        try:
            async for finding in self._tokens(model):
                yield finding
        except TokenizeError as error:
            effect = "Our ids cannot be confirmed." if model else "With no tokenizer here, routing is only approximate."
            yield Finding("token-ids", "warning" if model else "failure", f"{effect} {error}")
            if model and not model.has_template:
                yield _no_template(model, "Chats are routed only approximately.")

    async def _http(self) -> Finding:
        try:
            await survey.read_models(self._client, self._endpoint)
        except EngineError as error:
            if error.status in (401, 403):
                remedy = "Its key is missing or wrong in --engine-api-key-file (Helm: engineApiKeySecret.name)."
            elif error.status is None:
                remedy = (
                    "See that the engine runs with --host 0.0.0.0, that this is its --port (Helm: pool.targetPorts), "
                    "and that the network lets us reach it."
                )
            else:
                remedy = "See that this is the engine's --port (Helm: pool.targetPorts), and that it has started."
            return Finding("http", "failure", f"{error}. {remedy}")
        self._fleet.models_changed()
        if not self._endpoint.facts.models:
            return Finding("http", "warning", "/v1/models lists no model. See that this is the engine's --port.")
        return Finding("http", "ok", f"It serves {', '.join(sorted(self._endpoint.facts.models))}.")

    async def _events(self, reported: survey.Ports | None, block_size: int) -> Finding:
        endpoint = self._endpoint
        self._ports.reported(endpoint, reported)
        if reported and not reported[0]:
            return Finding("events", "failure", f"It publishes no KV events. Start it with {_EVENTS_FLAG}.")
        source = self._ports.choose(endpoint)
        assert source
        port = _port(source.events)
        remedy = f"Start it with {_EVENTS_FLAG}, or give its port with --kv-events-port, and see {_NETWORK}."
        if reported and reported[0] == port:
            remedy = f"Its --kv-events-config must have an endpoint such as tcp://*:{port}. Also see {_NETWORK}."
        elif reported:
            remedy = f"It publishes on port {reported[0]}: mend or drop --kv-events-port and the events= option."
        if not await eventually(lambda: endpoint.facts.publishes, PATIENCE_SECONDS):
            return Finding("events", "failure", f"Nothing answers on event port {port}. {remedy}")
        try:
            for _ in range(2):  # A subscription that is only just made can miss a batch.
                if await self._announces(block_size):
                    return Finding("events", "ok", "A test prompt's blocks were announced and indexed.")
        except EngineError as error:
            return Finding("events", "warning", f"Its event port answers, but a test prompt failed: {error}.")
        if endpoint.facts.garbled_at is not None:
            return Finding("events", "failure", "Its events cannot be decoded. Upgrade kvpick to match the engine.")
        if not reported or reported[0] == port:
            remedy = "See that the port is this engine's own (--kv-events-port), and that its prefix caching is on."
        return Finding("events", "failure", f"Event port {port} did not announce a test prompt. {remedy}")

    async def _announces(self, block_size: int) -> bool:
        endpoint, index = self._endpoint, self._fleet.index
        ids = [10 + secrets.randbelow(200) for _ in range(max(2 * block_size, 32) + 1)]
        body = {"model": min(endpoint.facts.models, default=None), "prompt": ids, "max_tokens": 1}
        await self._client.fetch(endpoint, "/v1/completions", json.dumps(body).encode(), _ANSWER_SECONDS)
        keys = index.keys(Prompt("given", [np.array(ids, np.uint32)], len(ids)), None)
        return await eventually(
            lambda: endpoint in self._fleet.pool and index.overlap(keys).cached[0, endpoint.slot], PATIENCE_SECONDS
        )

    async def _replay(self, reported: survey.Ports | None) -> Finding:
        source = self._ports.choose(self._endpoint)
        if not source or not source.replay:
            remedy = 'Add "replay_endpoint": "tcp://*:5558" to its --kv-events-config, or give --kv-replay-port.'
            return Finding("replay", "warning", f"It has none, so missed events cannot be recovered. {remedy}")
        port, remedy = _port(source.replay), "Make --kv-replay-port the replay_endpoint of its --kv-events-config"
        if not (await sockets.replay(self._context, source.replay, 2**62))[1]:
            return Finding("replay", "failure", f"Nothing answers on replay port {port}. {remedy}, and see {_NETWORK}.")
        # Where the event port differs too, the ports are probably mapped.
        if reported and reported[0] == _port(source.events) and reported[1] != port:
            return Finding("replay", "failure", f"Replay port {port} is not the one that it reports. {remedy}.")
        return Finding("replay", "ok", "It answers.")

    async def _tokens(self, model: ChatTokenizer | None) -> AsyncIterator[Finding]:
        agrees = await self._agrees(model, "/completions", {"prompt": PROBE_TEXT})
        if model is None:
            yield Finding("token-ids", "ok", "The engine tokenizes for us, which is exact but slower.")
            return
        if not agrees and (plain := await asyncio.to_thread(model.as_written)):
            model, agrees = plain, await self._agrees(plain, "/completions", {"prompt": PROBE_TEXT})
        if agrees:
            yield Finding("token-ids", "ok", f"{model.name} gives the engine's ids.")
            yield await self._template(model)
        else:
            remedy = f"Set --tokenizer (Helm: tokenizer.hubName) to the one it runs, {self._endpoint.facts.root}."
            yield Finding("token-ids", "failure", f"{model.name} gives other ids than the engine. {remedy}")

    async def _template(self, model: ChatTokenizer) -> Finding:
        verdicts = []
        for body in _CHATS:
            try:
                verdicts.append(await self._agrees(model, "/chat/completions", body))
            except TokenizeError as error:
                # Not every template takes a system message, nor every engine tools.
                if error.reason != "engine-refused":
                    raise
        if not verdicts:
            return Finding("chat-template", "warning", "The engine takes no chats. It may need --chat-template.")
        if not model.has_template:
            return _no_template(model, "The engine tokenizes chats for us, which is exact but slower.")
        if all(verdicts):
            return Finding("chat-template", "ok", "Chats get the engine's ids.")
        remedy = (
            "Give the picker the engine's template with --chat-template, its --default-chat-template-kwargs with "
            "--chat-template-kwargs (Helm: flags), and its time zone with TZ (Helm: env)."
        )
        return Finding("chat-template", "failure", f"The engine builds chat prompts differently. {remedy}")

    async def _agrees(self, model: ChatTokenizer | None, path: str, body: dict[str, Any]) -> bool:
        """Raises TokenizeError if the engine gives no ids."""
        api = apis.find_api(path)
        assert api
        query = api.read(body, model)
        theirs = await self._renderer.tokenize(api, query, json.dumps(body).encode())
        try:
            return model is not None and np.array_equal(query.tokenized(model, None).sequences, theirs)
        except TokenizeError:
            return False


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _no_template(model: ChatTokenizer, effect: str) -> Finding:
    remedy = "If the engine has one, give it with --chat-template (Helm: flags)."
    return Finding("chat-template", "warning", f"{model.name} has no chat template. {effect} {remedy}")
