"""Compares our token ids with an engine's, in the background.

Wrong ids cause no error. They only miss the cache, for example when the engines were given a chat template that we were
not. So each new tokenizer is tested with fixed probes, and after that about one real request a second is sampled.

One mismatch switches that API to remote tokenizing. The request that showed it is kept, in memory only, and compared
again until it matches. Other requests would prove nothing, since they may have matched all along.
"""

import asyncio
import contextlib
import json
import math
import time
from dataclasses import dataclass, replace

import numpy as np

from extproc.prompts import apis
from extproc.prompts.errors import LoadError, TokenizeError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.sources import TokenizerState, TokenSources
from extproc.tokenization.store import TokenizerStore

SAMPLE_SECONDS = 1.0
MAX_SAMPLE_BYTES = 2**20
# Tokenizing at this rate takes a few percent of the time of an engine's API server.
_BYTES_PER_SECOND = 50_000
# A sample's mismatch expires, so that one odd request cannot keep the engines tokenizing for ever.
_MISMATCH_SECONDS = 600.0
# Engines are asked in turn, and during a rollout they may have different templates, so one match is not enough.
_MATCHES_TO_RECOVER = 3

# Tokenizer files and engines most often differ on runs of spaces before digits, so this text has some.
PROBE_TEXT = "Pier 3 opens at 07:45.\n\n    12,   345\tGrüße, 東京 it's e\u0301"
_TEXT_PROBE = {"prompt": PROBE_TEXT}
_CHAT_PROBE = {"messages": [{"role": "user", "content": PROBE_TEXT}]}


@dataclass(slots=True)
class _Mismatch:
    body: bytes
    expires_at: float
    consecutive_matches: int = 0


class Verifier:
    """Keeps `TokenSources.mismatched_apis` and the `token-ids` check up to date. No request waits for it."""

    def __init__(
        self,
        state: TokenizerState,
        sources: TokenSources,
        remote: RemoteTokenizer,
        store: TokenizerStore,
        metrics: Metrics,
        checks: Checks,
    ) -> None:
        self._state = state
        self._sources = sources
        self._remote = remote
        self._store = store
        self._metrics = metrics
        self._checks = checks
        self._samples: dict[apis.Api, bytes] = {}
        self._mismatches: dict[apis.Api, _Mismatch] = {}
        self._probed_tokenizer: ChatTokenizer | None = None
        checks.report("token-ids", None)

    def offer(self, api: apis.Api, body: bytes) -> None:
        """Offer a locally tokenized request as a sample. Only the latest one of each API is kept."""
        if len(body) <= MAX_SAMPLE_BYTES:
            self._samples[api] = body

    async def run(self) -> None:
        while True:
            self._sources.refresh()
            await self._probe_new_tokenizer()
            sent_bytes = 0
            for api, mismatch in list(self._mismatches.items()):
                sent_bytes += len(mismatch.body)
                await self._recheck(api, mismatch)
            if self._samples:
                api = next(iter(self._samples))  # This is the API that has waited longest.
                body = self._samples.pop(api)
                sent_bytes += len(body)
                await self._check(api, body, _MISMATCH_SECONDS)
            await asyncio.sleep(SAMPLE_SECONDS + sent_bytes / _BYTES_PER_SECOND)

    async def _probe_new_tokenizer(self) -> None:
        """Test a tokenizer as soon as an engine answers, without waiting for traffic."""
        state = self._state
        tokenizer = state.tokenizer
        source = state.source
        if tokenizer is None or source is None or tokenizer is self._probed_tokenizer:
            return
        text_probe = _probe("/completions", _TEXT_PROBE)
        chat_probe = _probe("/chat/completions", _CHAT_PROBE)
        matches = await self._try_compare(*text_probe)
        if matches is False and tokenizer.differs_from_file:
            # The engine may be on transformers 4, which runs tokenizer.json as written.
            with contextlib.suppress(LoadError):
                source = replace(source, as_written=True)
                as_written = await self._store.load(source)
                if await self._try_compare(*text_probe, as_written) and state.tokenizer is tokenizer:
                    tokenizer = as_written
                    state.use(source, tokenizer)
        if matches is not None and state.tokenizer is tokenizer:
            self._probed_tokenizer = tokenizer
            for api in list(self._mismatches):
                self._clear(api)
            # A mismatch on a probe means that the configuration is wrong, so it never expires.
            await self._check(*text_probe, math.inf)
            await self._check(*chat_probe, math.inf)
            state.is_wrong = bool(self._mismatches) and state.tokenizer is tokenizer

    async def _check(self, api: apis.Api, body: bytes, mismatch_seconds: float) -> None:
        """Switch the API to remote tokenizing if our ids for this body differ from an engine's."""
        if api in self._mismatches:
            return
        if await self._try_compare(api, body) is False:
            self._mismatches[api] = _Mismatch(body, time.monotonic() + mismatch_seconds)
            self._sources.mismatched_apis.add(api.name)
            self._checks.report("token-ids", self._diagnosis(api), api.name)

    async def _recheck(self, api: apis.Api, mismatch: _Mismatch) -> None:
        """Switch the API back to local tokenizing once the body matches again, or the mismatch has expired."""
        try:
            matches = await self._compare(api, mismatch.body)
        except TokenizeError as error:
            if error.reason != "engine-refused":
                return
            matches = True  # The engine no longer accepts this request, so it is no longer evidence of a mismatch.
        mismatch.consecutive_matches = mismatch.consecutive_matches + 1 if matches else 0
        if mismatch.consecutive_matches >= _MATCHES_TO_RECOVER or time.monotonic() > mismatch.expires_at:
            self._clear(api)

    def _clear(self, api: apis.Api) -> None:
        del self._mismatches[api]
        self._sources.mismatched_apis.discard(api.name)
        self._sources.refresh()
        self._checks.report("token-ids", None, api.name)

    async def _try_compare(self, api: apis.Api, body: bytes, tokenizer: ChatTokenizer | None = None) -> bool | None:
        """Like `_compare`, but None if either side gives no ids."""
        try:
            return await self._compare(api, body, tokenizer)
        except TokenizeError:
            return None

    async def _compare(self, api: apis.Api, body: bytes, tokenizer: ChatTokenizer | None = None) -> bool:
        """Whether our ids for this body equal an engine's. Raises TokenizeError if either side gives none."""
        tokenizer = tokenizer or self._state.tokenizer
        if tokenizer is None:
            return True
        query = await asyncio.to_thread(lambda: api.read(apis.parse(body), tokenizer, self._state.rules))
        theirs = await self._remote.tokenize(api, query, body)
        prompt = await asyncio.to_thread(query.tokenized, tokenizer, self._state.context)
        ours = prompt.sequences
        matches = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
        self._metrics.audits.labels("agree" if matches else "differ").inc()
        return matches

    def _diagnosis(self, api: apis.Api) -> str:
        """If even plain text mismatches, the tokenizer is wrong. Otherwise the chat template is."""
        if "completions" in self._sources.mismatched_apis or api.name in ("embeddings", "generate"):
            name = self._state.tokenizer.name if self._state.tokenizer else None
            return f"The engine tokenizes text differently from {name}. Set --tokenizer or --model-tokenizer."
        return (
            "The engine builds chat prompts differently. Give the picker the engine's --chat-template and template "
            "variables (--chat-template-kwargs), and its time zone."
        )


def _probe(path: str, body: object) -> tuple[apis.Api, bytes]:
    api = apis.find_api(path)
    assert api
    return api, json.dumps(body).encode()
