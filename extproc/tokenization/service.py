"""Tokenizes any request within a deadline, and never fails.

The token ids come from the first of these sources that works:

    given        The request itself has token ids.
    local        Our own copy of the model's tokenizer and chat template computes them.
    engine       An engine computes them, at the cost of an HTTP call.
    approximate  They are made from the prompt's bytes, and match only routing history.
    none         There are no ids, only a length guessed from the body's size, or 0 if the API has no prompt.

The last two are fall-backs, which are counted by their reason.

The deadline starts when the request reached the process, so `Request.waited` is deducted from it.
"""

import asyncio
import heapq
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog

from extproc.prompts import apis
from extproc.prompts.errors import TokenizeError
from extproc.prompts.query import Query
from extproc.prompts.rename import model_in_query, model_of
from extproc.prompts.template import render_seconds
from extproc.telemetry.backlog import Backlog
from extproc.telemetry.checks import Checks
from extproc.telemetry.logs import unquoted
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.models import Model, Models
from extproc.types import Prompt, Request, Tokens

log = structlog.get_logger()
T = TypeVar("T")

DEADLINE_SECONDS = 2.0
# An engine must answer this share of the timeout early, so that there is still time to approximate if it does not.
_SHARE_FOR_APPROXIMATING = 0.1
# A body of this size takes about 2 ms. For smaller ones, a hand-over to a thread costs the loop more than it saves.
_MAX_BYTES_ON_THE_LOOP = 64 * 1024
# A chat template that needs more CPU time than this is stopped, and rendered again on a thread.
_SECONDS_ON_THE_LOOP = 0.02
_MAX_THREADS = 64
_BYTES_PER_TOKEN = 4
_LONGEST_GUESS = 131_072  # This stands in for the context length while no engine has named one.
# Each prompt of a batch has a fixed cost, however short it is. A larger batch is tokenized on a thread. Choosing an
# endpoint cannot move to one, so only this many prompts are looked up.
_MAX_PROMPTS_ON_THE_LOOP = 64


class TokenizerService:
    """Chooses each request's source of token ids, and keeps slow work off the event loop."""

    def __init__(self, models: Models, metrics: Metrics, checks: Checks, threads: int | None = None) -> None:
        self._models = models
        self._metrics = metrics
        threads = threads or thread_count()
        self._threads = ThreadPoolExecutor(threads, "tokenize")
        # Jobs wait here and not in the executor, so that they can be shed. A second job for each thread is let through,
        # or the thread would be idle until the event loop noticed that it had finished.
        self._thread_slots = asyncio.Semaphore(2 * threads)
        self._thread_backlog = Backlog(checks, "tokenizing threads")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def tokenize(self, request: Request) -> Prompt:
        """Never raises. At worst the prompt has a guessed length and no token ids."""
        if len(self._models) == 1:
            prompt = await self._tokenize_or_guess(self._models.commonest, request)
        else:
            prompt = await self._tokenize_for_its_model(request)
        if prompt.fallback and not request.dry_run:
            self._metrics.fallbacks.labels(prompt.fallback).inc()
        if len(prompt.sequences) > _MAX_PROMPTS_ON_THE_LOOP and not request.dry_run:
            for each in (prompt, *prompt.variants):
                each.sequences = _longest(each.sequences)
        request.tokenized_at = time.monotonic()
        return prompt

    async def _tokenize_for_its_model(self, request: Request) -> Prompt:
        groups = self._models.serving(model_of(request.body, thorough=not request.overloaded))
        if len(groups) == 1:
            return await self._tokenize_or_guess(groups[0][0], request)
        prompts = await asyncio.gather(*(self._tokenize_or_guess(group[0], request) for group in groups))
        for prompt, group in zip(prompts, groups, strict=True):
            prompt.model_keys = tuple(model.info.model_key for model in group)
        prompts[0].variants = prompts[1:]
        return prompts[0]

    async def _tokenize_or_guess(self, model: Model, request: Request) -> Prompt:
        api = apis.find_api(request.path) if request.path else apis.infer_api(request.body, request.headers)
        try:
            if api and not request.skip_reason:
                return await self._tokenize(model, api, request)
            reason = request.skip_reason or "other-path"
        except TokenizeError as error:
            reason = error.reason
        except TimeoutError:
            reason = "deadline"
        except Exception as error:
            log.error("tokenizing failed; routing on load", exception=unquoted(error))
            reason = "error"
        if reason == "body-mode" and not api:
            reason = "other-path"
        name = model_of(request.body) if request.body else model_in_query(request.path)
        length = _guess_length(request, model.state.context) if api else 0
        return Prompt("none", (), length, name, exact=False, fallback=reason)

    async def _tokenize(self, model: Model, api: apis.Api, request: Request) -> Prompt:
        timeout = min(DEADLINE_SECONDS - request.waited, math.inf if request.timeout is None else request.timeout)
        if request.overloaded:
            raise _overloaded()
        if timeout <= 0:
            raise TimeoutError
        deadline = asyncio.get_running_loop().time() + timeout
        on_loop = len(request.body) <= _MAX_BYTES_ON_THE_LOOP

        job = partial(self._tokenize_locally, model, api, request.body)
        query, result = await self._run(partial(job, on_loop), deadline, on_loop)
        slow_template = isinstance(result, TokenizeError) and result.reason == "template-limit"
        if on_loop and (slow_template or _is_large_batch(query)):
            on_loop = False
            query, result = await self._run(partial(job, on_loop), deadline, on_loop)
        remote_deadline = deadline - _SHARE_FOR_APPROXIMATING * timeout
        if model.media and not (isinstance(result, Prompt) and result.exact) and query.media_parts():
            run = partial(self._run, deadline=deadline, on_loop=on_loop)
            tokenizer = model.sources.tokenizer_for(api, query)
            try:
                return await model.media.tokenize(api, query, request.body, tokenizer, run, remote_deadline)
            except TokenizeError as error:
                if isinstance(result, Prompt):
                    return replace(result, fallback=error.reason)
        if isinstance(result, Prompt):
            if result.source == "local" and api.name not in model.sources.mismatched_apis:
                model.sources.record(api.name, query.is_chat, "local")
                if result.exact:
                    model.offer_sample(api, request.body)
            return result

        # A template can fail on one request and work for the rest, so an error is not reported as a switch of source.
        is_switch = result is None
        reason = "no-tokenizer" if result is None else result.reason
        # /tokenize gives the same ids to all images of one size, which would make different prompts look equal.
        if model.remote and not query.has_media():
            try:
                sequences = await model.remote.tokenize(api, query, request.body, remote_deadline)
            except TokenizeError as error:
                reason = error.reason
                if is_switch and model.remote.unavailable_reason:
                    model.sources.record(api.name, query.is_chat, "approximate", model.remote.unavailable_reason)
            else:
                if is_switch:
                    model.sources.record(api.name, query.is_chat, "engine")
                return query.prompt("engine", sequences)

        prompt = await self._run(query.approximated, deadline, on_loop)
        return replace(prompt, fallback=reason)

    def _tokenize_locally(
        self, model: Model, api: apis.Api, body: bytes, on_loop: bool
    ) -> tuple[Query, Prompt | TokenizeError | None]:
        """Parse the body and try the `given` and `local` sources. This may run on a thread.

        Beside the query it returns the prompt, or an error that another source may not have, or None if no tokenizer
        may be used. It raises the errors that no source can avoid.
        """
        state = model.state
        query = api.read(apis.parse(body), state.tokenizer, state.rules)
        if on_loop and _is_large_batch(query):
            return query, None  # The caller tries again on a thread.
        if query.ids:
            return query, query.given(state.context)
        # If no engine renders a request with media, local ids are the best for it even after a mismatch.
        tokenizer = state.tokenizer if query.has_media() else model.sources.tokenizer_for(api, query)
        if tokenizer is None:
            return query, None
        try:
            return query, query.tokenized(tokenizer, state.context)
        except TokenizeError as error:
            if error.reason in ("invalid-body", "too-large"):
                raise
            return query, error

    async def _run(self, job: Callable[[], T], deadline: float, on_loop: bool) -> T:
        """Run the job at once with a short limit on rendering, or else on a thread until the deadline."""
        with apis.well_formed():
            if on_loop:
                context = copy_context()
                context.run(render_seconds.set, _SECONDS_ON_THE_LOOP)
                return context.run(job)
            async with asyncio.timeout_at(deadline):
                return await self._run_on_thread(job)

    async def _run_on_thread(self, job: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        queued_at = loop.time()
        try:
            await self._thread_slots.acquire()
        finally:
            # A request that reaches its deadline in the queue is evidence of overload too.
            shed = self._thread_backlog.sheds(loop.time() - queued_at)
        try:
            if shed:
                raise _overloaded()
            return await loop.run_in_executor(self._threads, job)
        finally:
            self._thread_slots.release()


def _guess_length(request: Request, context: int | None) -> int:
    """Most of a huge body is images or audio, and no prompt is longer than the context."""
    tokens = max(len(request.body), request.declared_bytes) // _BYTES_PER_TOKEN
    return min(max(tokens, 1), context or _LONGEST_GUESS)


def _overloaded() -> TokenizeError:
    return TokenizeError("overload", "there is no time to tokenize the request")


def _is_large_batch(query: Query) -> bool:
    return len(query.texts or query.ids) > _MAX_PROMPTS_ON_THE_LOOP


def _longest(sequences: Sequence[Tokens]) -> list[Tokens]:
    """The prompts of a large batch that have most to gain from a cache. The others count only by their length."""
    return heapq.nlargest(_MAX_PROMPTS_ON_THE_LOOP, sequences, key=len)


def thread_count(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """How many threads may tokenize: the cores that the container may use, less one for the event loop."""
    return max(1, min(usable_cores(cgroup) - 1, _MAX_THREADS))


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The whole cores that the container may use, and at least one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min(cores, _cpu_quota(cgroup))), 1)


def _cpu_quota(cgroup: Path) -> float:
    """The container's CPU limit in cores. cgroup v2 has the quota and the period in one file, and v1 in two."""
    for filenames in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join((cgroup / name).read_text() for name in filenames)
            quota, period = map(int, text.split())
        except (OSError, ValueError):
            continue  # The files belong to the other version, or the quota is "max".
        if quota > 0:
            return quota / period
    return math.inf
