"""Compares our token ids with an engine's, for a sample of requests and off their path.

One difference sets local tokenizing aside for that API. The request that showed it is kept, in memory only, and tried
again until it agrees: other requests might agree all along and prove nothing.
"""

import asyncio
import json
import math
import time
from dataclasses import dataclass

import numpy as np

from extproc.prompts import apis
from extproc.prompts.errors import TokenizeError
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.sources import Renderer, Sources

SAMPLE_SECONDS = 1.0
_LARGEST_SAMPLE = 2**20
_BYTES_A_SECOND = 50_000  # Tokenizing this much takes a few percent of an engine's API server.
_DISPUTE_SECONDS = 600.0  # So that one odd request cannot keep the engines tokenizing for ever.
_AGREEMENTS_NEEDED = 3  # Engines take turns, and during a rollout they may not all have the same template.
# Runs of spaces before digits are where tokenizer files and engines most often part.
PROBE_TEXT = "Pier 3 opens at 07:45.\n\n    12,   345\tGrüße, 東京 it's e\u0301"
_PROBES = {
    "/completions": {"prompt": PROBE_TEXT},
    "/chat/completions": {"messages": [{"role": "user", "content": PROBE_TEXT}]},
}


@dataclass(slots=True)
class _Dispute:
    body: bytes
    until: float
    agreements: int = 0


class Verifier:
    def __init__(self, sources: Sources, renderer: Renderer, metrics: Metrics, checks: Checks) -> None:
        self._sources, self._renderer, self._metrics, self._checks = sources, renderer, metrics, checks
        self._samples: dict[apis.Api, bytes] = {}
        self._disputes: dict[apis.Api, _Dispute] = {}
        self._probed: object = None
        checks.report("token-ids", None)

    def offer(self, api: apis.Api, body: bytes) -> None:
        if len(body) <= _LARGEST_SAMPLE:
            self._samples[api] = body

    async def run(self) -> None:
        while True:
            self._sources.refresh()
            await self._probe()
            sent = sum(len(dispute.body) for dispute in self._disputes.values())
            for api, dispute in list(self._disputes.items()):
                await self._retry(api, dispute)
            if self._samples:
                api = next(iter(self._samples))
                sent += len(self._samples[api])
                await self._check(api, self._samples.pop(api), _DISPUTE_SECONDS)
            await asyncio.sleep(SAMPLE_SECONDS + sent / _BYTES_A_SECOND)

    async def _probe(self) -> None:
        """Confirm a model as soon as an engine answers, before any request depends on it."""
        if (model := self._sources.local.model) is self._probed or model is None:
            return
        probes = [(api, json.dumps(body).encode()) for path, body in _PROBES.items() if (api := apis.find_api(path))]
        agrees = await self._agrees(*probes[0])
        if agrees is False and (plain := await asyncio.to_thread(model.as_written)):
            # Engines on transformers 4 run tokenizer.json as it is.
            self._sources.local.model = plain
            if not await self._agrees(*probes[0]):
                self._sources.local.model = model
        if agrees is not None:
            self._probed = self._sources.local.model
            for api, body in probes:
                await self._check(api, body, math.inf)

    async def _check(self, api: apis.Api, body: bytes, seconds: float) -> None:
        if api not in self._disputes and await self._agrees(api, body) is False:
            self._disputes[api] = _Dispute(body, time.monotonic() + seconds)
            self._sources.disputed.add(api.name)
            self._checks.report("token-ids", self._diagnosis(api), api.name)

    async def _retry(self, api: apis.Api, dispute: _Dispute) -> None:
        try:
            agrees = await self._compare(api, dispute.body)
        except TokenizeError as error:
            if error.reason != "engine-refused":
                return
            agrees = True  # The request has stopped being valid, so it no longer shows anything.
        dispute.agreements = dispute.agreements + 1 if agrees else 0
        if dispute.agreements >= _AGREEMENTS_NEEDED or time.monotonic() > dispute.until:
            del self._disputes[api]
            self._sources.disputed.discard(api.name)
            self._sources.refresh()
            self._checks.report("token-ids", None, api.name)

    async def _agrees(self, api: apis.Api, body: bytes) -> bool | None:
        try:
            return await self._compare(api, body)
        except TokenizeError:
            return None

    async def _compare(self, api: apis.Api, body: bytes) -> bool:
        local = self._sources.local
        if (model := local.model) is None:
            return True
        query = await asyncio.to_thread(lambda: api.read(apis.parse(body), model))
        theirs = await self._renderer.tokenize(api, query, body)
        ours = (await asyncio.to_thread(query.tokenized, model, local.context)).sequences
        agrees = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
        self._metrics.audits.labels("agree" if agrees else "differ").inc()
        return agrees

    def _diagnosis(self, api: apis.Api) -> str:
        name = self._sources.local.model and self._sources.local.model.name
        if "completions" in self._sources.disputed or api.name in ("embeddings", "generate"):
            return f"The engine tokenizes text differently from {name}. Set --tokenizer to the one it runs."
        return (
            "The engine builds chat prompts differently. Give the picker the engine's --chat-template and template "
            "variables (--chat-template-kwargs), and its time zone."
        )
