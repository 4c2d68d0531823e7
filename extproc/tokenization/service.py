"""Reads the prompt of any request, within a deadline, and never fails: at worst it gives a length and no keys.

Ids come from the first source that works: given in the request, local, an engine, or approximate.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import TypeVar

import structlog

from extproc.prompts import apis
from extproc.prompts.errors import TokenizeError
from extproc.prompts.query import Query
from extproc.prompts.rename import model_of
from extproc.prompts.template import render_seconds
from extproc.telemetry.checks import Checks
from extproc.telemetry.logs import unquoted
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.sources import Renderer, Sources, TokenizerState
from extproc.tokenization.threads import pool_size
from extproc.tokenization.verifier import Verifier
from extproc.types import Prompt, Request

log = structlog.get_logger()
T = TypeVar("T")

DEADLINE_SECONDS = 2.0
_SMALL_BODY = 64 * 1024  # About 2 ms of work. Below it, a hand-over to a thread costs more than it spares the loop.
_SECONDS_ON_THE_LOOP = 0.02


class TokenizerService:
    def __init__(self, local: TokenizerState, renderer: Renderer | None, metrics: Metrics, checks: Checks) -> None:
        self._local, self._renderer, self._metrics = local, renderer, metrics
        self._sources = Sources(local, metrics, checks)
        self.audit = Verifier(self._sources, renderer, metrics, checks) if renderer else None
        self._threads = ThreadPoolExecutor(pool_size(), "tokenize")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def read(self, request: Request) -> Prompt:
        try:
            if not request.skip_reason and (api := apis.find_api(request.path)):
                return await self._read(api, request)
            reason = request.skip_reason or "other-path"
        except TokenizeError as error:
            reason = error.reason
        except TimeoutError:
            reason = "deadline"
        except Exception as error:
            log.error("tokenizing failed; routing on load", exception=unquoted(error))
            reason = "error"
        unknown = Prompt("none", (), max(len(request.body) // 4, 1), model_of(request.body), exact=False)
        return self._fallen_back(request, unknown, reason)

    def _fallen_back(self, request: Request, prompt: Prompt, reason: str) -> Prompt:
        if not request.dry_run:
            self._metrics.fallbacks.labels(reason).inc()
        prompt.fallback = reason
        return prompt

    async def _read(self, api: apis.Api, request: Request) -> Prompt:
        patience = min(DEADLINE_SECONDS, request.timeout or DEADLINE_SECONDS)
        deadline = asyncio.get_running_loop().time() + patience
        job, small = partial(self._in_process, api, request.body), len(request.body) <= _SMALL_BODY
        query, outcome = await self._work(small, deadline, job)
        if small and isinstance(outcome, TokenizeError) and outcome.reason == "template-limit":
            query, outcome = await self._work(False, deadline, job)
        if isinstance(outcome, Prompt):
            if outcome.source == "local" and api.name not in self._sources.disputed:
                self._sources.used(api.name, query.is_chat, "local")
                if self.audit and outcome.exact:
                    self.audit.offer(api, request.body)
            return outcome

        # A template can fail on one request and work for the rest. That is no switch of source.
        switched, reason = outcome is None, outcome.reason if outcome else "no-tokenizer"
        # An engine's ids for media are the same for any image of one size, so they would make those look equal.
        if self._renderer and not query.has_media():
            try:
                ids = await self._renderer.tokenize(api, query, request.body, deadline - 0.1 * patience)
            except TokenizeError as error:
                reason = error.reason
            else:
                if switched:
                    self._sources.used(api.name, query.is_chat, "engine")
                return query.prompt("engine", ids)
            if switched and (trouble := self._renderer.trouble):
                self._sources.used(api.name, query.is_chat, "approximate", trouble)
        return self._fallen_back(request, await self._work(small, deadline, query.approximated), reason)

    def _in_process(self, api: apis.Api, body: bytes) -> tuple[Query, Prompt | TokenizeError | None]:
        local = self._local
        query = api.read(apis.parse(body), local.model)
        if query.ids:
            return query, query.given(local.context)
        # For media our own tokens are the best that there are, even while an engine disputes them.
        model = local.model if query.has_media() else self._sources.model_for(api, query)
        try:
            return query, query.tokenized(model, local.context) if model else None
        except TokenizeError as error:
            if error.reason in ("invalid-body", "too-large"):
                raise
            return query, error

    async def _work(self, small: bool, deadline: float, job: Callable[[], T]) -> T:
        with apis.well_formed():
            if small:
                context = copy_context()
                context.run(render_seconds.set, _SECONDS_ON_THE_LOOP)
                return context.run(job)
            async with asyncio.timeout_at(deadline):
                return await asyncio.get_running_loop().run_in_executor(self._threads, job)
