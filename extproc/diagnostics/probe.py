"""Tries everything that the picker needs from one engine, and names the remedy for each thing that fails."""

import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from extproc.diagnostics.exactness import layout_problems, layout_text, why_approximate
from extproc.engines import gauges, info, sockets
from extproc.engines.client import EngineClient
from extproc.engines.event_recorder import EventRecorder
from extproc.engines.info import ReportedPorts
from extproc.engines.ports import EventPorts, EventSource
from extproc.engines.recorder import EngineRecorder
from extproc.index.prefix_index import Index
from extproc.prompts import apis
from extproc.prompts.errors import LoadError, TokenizeError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.scheduling.pool import Pool
from extproc.settings import Settings
from extproc.telemetry.checks import Checks, Finding
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.sources import TokenizerState
from extproc.tokenization.store import TokenizerStore
from extproc.tokenization.verifier import PROBE_TEXT
from extproc.types import Endpoint, EngineError, Prompt

_EVENT_TIMEOUT_SECONDS = 4.0
_COMPLETION_TIMEOUT_SECONDS = 20.0
_EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5558"}'"""
)
_NETWORK = "that no network policy or mesh blocks it (Helm: networkPolicy.engineEventPorts)"
_TURNS = [{"role": role, "content": PROBE_TEXT} for role in ("system", "user", "assistant", "user")]
_TOOL = {"type": "function", "function": {"name": "f", "description": "a < b", "parameters": {"z": 1, "a": 2}}}
_CHATS: list[dict[str, Any]] = [{"messages": _TURNS[-1:]}, {"messages": _TURNS}, {"messages": _TURNS, "tools": [_TOOL]}]


@dataclass(frozen=True, slots=True)
class EngineProbe:
    """Tries an engine's HTTP port, metrics, KV events and replay. It sends one or two short prompts."""

    settings: Settings
    pool: Pool
    index: Index
    events: EventRecorder
    client: EngineClient
    recorder: EngineRecorder

    async def http(self, endpoint: Endpoint) -> Finding:
        try:
            self.recorder.record_info(endpoint, await info.read_info(self.client, endpoint))
        except EngineError as error:
            if error.status in (401, 403):
                remedy = "Its key is missing or wrong in --engine-api-key-file (Helm: engineApiKeySecret.name)."
            elif error.status is None:
                remedy = (
                    "Check that the engine runs with --host 0.0.0.0, that this is its --port (Helm: pool.targetPorts), "
                    "and that the network lets us reach it. If it serves TLS, write https:// before its address or set "
                    "--engine-tls, and give --engine-ca-file (Helm: engineTls)."
                )
            else:
                remedy = "Check that this is the engine's --port (Helm: pool.targetPorts), and that it has started."
            return Finding("http", "failure", f"{error}. {remedy}")
        if not endpoint.info.models:
            return Finding("http", "warning", "/v1/models lists no model. Check that this is the engine's --port.")
        return Finding("http", "ok", f"It serves {', '.join(sorted(endpoint.info.models))}.")

    async def caching(self, endpoint: Endpoint, port_conflict: bool) -> AsyncIterator[Finding]:
        """`port_conflict` means that we do not subscribe to the engine, which another check reports."""
        reading = gauges.Gauges()
        cause = "/metrics shows no load"
        try:
            reading = gauges.parse(
                (await self.client.fetch(endpoint, "/metrics")).decode(errors="replace"), endpoint.header_rank
            )
        except EngineError as error:
            cause = str(error)
        if reading.running is None:
            remedy = "vLLM must run without --disable-log-stats, and SGLang with --enable-metrics."
            yield Finding("metrics", "warning", f"{cause}, so we cannot see traffic that bypasses us. {remedy}")
        if reading.prefix_caching is False:
            yield Finding("prefix-caching", "failure", "It is off. Start the engine with --enable-prefix-caching.")
            return
        if port_conflict:
            return
        if reading.prefix_caching:
            yield Finding("prefix-caching", "ok", "It is on.")

        reported = await info.read_ports(self.client, endpoint)
        if reported and not reported.events:
            yield Finding("events", "failure", f"It publishes no KV events. Start it with {_EVENTS_FLAG}.")
            return
        # The ports are chosen in a separate `EventPorts`, so that the probe cannot disturb the running subscription.
        ports = EventPorts(self.settings, Checks())
        ports.set_reported(endpoint, reported)
        source = ports.choose(endpoint)
        assert source
        events = await self._events(endpoint, source, reported, reading.block_size or self.index[endpoint].block_size)
        yield events
        if events.level != "failure":
            yield self._layout(endpoint)
            yield await self._replay(source, reported)

    def _layout(self, endpoint: Endpoint) -> Finding:
        layout = self.index[endpoint].layout
        reasons = why_approximate(endpoint, layout, [])
        verdict = f"Predictions are approximate. {' '.join(reasons)}" if reasons else "Predictions are exact."
        return Finding(
            "layout", "warning" if any(layout_problems(endpoint, layout)) else "ok", f"{layout_text(layout)} {verdict}"
        )

    async def _events(
        self, endpoint: Endpoint, source: EventSource, reported: ReportedPorts | None, block_size: int
    ) -> Finding:
        port = _port(source.events)
        if not reported:
            remedy = f"Start it with {_EVENTS_FLAG}, or give its port with --kv-events-port, and check {_NETWORK}."
        elif reported.events == port:
            remedy = f"Its --kv-events-config must have an endpoint such as tcp://*:{port}. Also check {_NETWORK}."
        else:
            remedy = f"It publishes on port {reported.events}: fix or drop --kv-events-port and the events= option."
        if not await self.events.wait_for(lambda: endpoint.events.connected, _EVENT_TIMEOUT_SECONDS):
            return Finding("events", "failure", f"Nothing answers on event port {port}. {remedy}")
        try:
            for _ in range(2):  # A subscription that was only just made can miss the first batch.
                if await self._announces_a_prompt(endpoint, block_size):
                    return Finding("events", "ok", "A test prompt's blocks were announced and indexed.")
        except EngineError as error:
            return Finding("events", "warning", f"Its event port answers, but a test prompt failed: {error}.")
        if endpoint.events.undecodable_at is not None:
            return Finding("events", "failure", "Its events cannot be decoded. Upgrade kvpick to match the engine.")
        if not reported or reported.events == port:
            remedy = "Check that the port is this engine's own (--kv-events-port), and that its prefix caching is on."
        return Finding("events", "failure", f"Event port {port} did not announce a test prompt. {remedy}")

    async def _announces_a_prompt(self, endpoint: Endpoint, block_size: int) -> bool:
        # The ids are random so that the prompt is not cached yet, and low so that every vocabulary has them.
        ids = [10 + secrets.randbelow(200) for _ in range(max(2 * block_size, 32) + 1)]
        body = {"model": min(endpoint.info.models, default=None), "prompt": ids, "max_tokens": 1}
        await self.client.fetch(endpoint, "/v1/completions", json.dumps(body).encode(), _COMPLETION_TIMEOUT_SECONDS)
        keys = self.index.request_keys(Prompt("given", [np.array(ids, np.uint32)], len(ids)), None)

        def indexed() -> bool:
            if endpoint not in self.pool:
                return False
            (blocks,) = self.index.block_keys(keys, self.index[endpoint].block_size)
            return bool(self.index.resident(endpoint, blocks) or self.index.overlap(keys).cached[0, endpoint.slot])

        return await self.events.wait_for(indexed, _EVENT_TIMEOUT_SECONDS)

    async def _replay(self, source: EventSource, reported: ReportedPorts | None) -> Finding:
        if not source.replay:
            remedy = 'Add "replay_endpoint": "tcp://*:5558" to its --kv-events-config, or give --kv-replay-port.'
            return Finding("replay", "warning", f"It has none, so missed events cannot be recovered. {remedy}")
        port = _port(source.replay)
        remedy = "Make --kv-replay-port the replay_endpoint of its --kv-events-config"
        if not await _replay_answers(source.replay):
            problem = f"Nothing answers on replay port {port}. {remedy}, and check {_NETWORK}."
            return Finding("replay", "failure", problem)
        # If the event port also differs from the reported one, the ports are probably mapped, which is no fault.
        if reported and reported.events == _port(source.events) and reported.replay != port:
            return Finding("replay", "failure", f"Replay port {port} is not the one that it reports. {remedy}.")
        return Finding("replay", "ok", "It answers.")


async def probe_token_ids(
    endpoint: Endpoint, remote: RemoteTokenizer, state: TokenizerState, store: TokenizerStore
) -> AsyncIterator[Finding]:
    """Compare our token ids with the engine's, first for plain text and then for chats."""
    text = {"prompt": PROBE_TEXT}
    tokenizer = state.tokenizer
    source = state.source
    candidate = tokenizer
    try:
        agrees = await _agrees(remote, candidate, "/completions", text)
        if candidate is None:
            yield Finding("token-ids", "ok", "The engine tokenizes for us, which is exact but slower.")
            return
        if not agrees and source and candidate.differs_from_file:
            with contextlib.suppress(LoadError):
                candidate = await store.load(replace(source, as_written=True))
            agrees = await _agrees(remote, candidate, "/completions", text)
        if agrees:
            yield Finding("token-ids", "ok", f"{candidate.name} gives the engine's ids.")
            yield await _probe_chat_template(remote, candidate)
        else:
            root = endpoint.info.root
            remedy = f"Set --tokenizer (Helm: tokenizer.hubName) or --model-tokenizer to the one it runs, {root}."
            yield Finding("token-ids", "failure", f"{candidate.name} gives other ids than the engine. {remedy}")
    except TokenizeError as error:
        if tokenizer is None:
            yield Finding("token-ids", "failure", f"With no tokenizer here, routing is only approximate. {error}")
            return
        yield Finding("token-ids", "warning", f"Our ids cannot be confirmed. {error}")
        if not tokenizer.has_template:
            yield _no_template(tokenizer, "Chats are routed only approximately.")


async def _probe_chat_template(remote: RemoteTokenizer, tokenizer: ChatTokenizer) -> Finding:
    if remote.rules.ignores_template(tokenizer.model_type):
        await _agrees(remote, None, "/chat/completions", _CHATS[0])
        return Finding("chat-template", "ok", "The engine's render route builds chat prompts for us.")
    verdicts = []
    for body in _CHATS:
        try:
            verdicts.append(await _agrees(remote, tokenizer, "/chat/completions", body))
        except TokenizeError as error:
            # Some templates refuse a system message, and some engines refuse tools. Those chats prove nothing.
            if error.reason != "engine-refused":
                raise
    if not verdicts:
        return Finding("chat-template", "warning", "The engine takes no chats. It may need --chat-template.")
    if not tokenizer.has_template:
        return _no_template(tokenizer, "The engine tokenizes chats for us, which is exact but slower.")
    if all(verdicts):
        return Finding("chat-template", "ok", "Chats get the engine's ids.")
    remedy = (
        "Give the picker the engine's template with --chat-template, its --default-chat-template-kwargs with "
        "--chat-template-kwargs (Helm: flags), and its time zone with TZ (Helm: env)."
    )
    return Finding("chat-template", "failure", f"The engine builds chat prompts differently. {remedy}")


async def _agrees(remote: RemoteTokenizer, tokenizer: ChatTokenizer | None, path: str, body: dict[str, Any]) -> bool:
    """Raises TokenizeError if the engine gives no ids."""
    api = apis.find_api(path)
    assert api
    query = api.read(body, tokenizer, remote.rules)
    theirs = await remote.tokenize(api, query, json.dumps(body).encode())
    try:
        return tokenizer is not None and np.array_equal(query.tokenized(tokenizer, None).sequences, theirs)
    except TokenizeError:
        return False


async def _replay_answers(address: str) -> bool:
    """Ask a replay port for batches far in the future, to which a working one answers with its end marker."""
    context = sockets.new_context()
    try:
        _, finished = await sockets.replay(context, address, 2**62)
    finally:
        context.destroy(0)
    return finished


def _port(address: str) -> int:
    return int(address.rpartition(":")[2])


def _no_template(tokenizer: ChatTokenizer, effect: str) -> Finding:
    remedy = "If the engine has one, give it with --chat-template (Helm: flags)."
    return Finding("chat-template", "warning", f"{tokenizer.name} has no chat template. {effect} {remedy}")
