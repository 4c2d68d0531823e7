"""One request, top to bottom: tokens, keys, overlap, choice, booking."""

import asyncio
import time

import numpy as np

from extproc.admission import PUMP_SECONDS, Admission
from extproc.fleet import Fleet
from extproc.pick import Pick
from extproc.placement import Placement
from extproc.prompts.reader import PromptReader
from extproc.prompts.rename import rename
from extproc.routing import policies
from extproc.routing.job import Choice, Job
from extproc.routing.ledger import Outcome
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.values import Prompt, RefusedError, Request, Route

PREFILLER = "x-prefiller-host-port"


class Picker:
    def __init__(self, settings: Settings, fleet: Fleet, prompts: PromptReader, metrics: Metrics) -> None:
        self._settings, self._fleet, self._prompts, self._metrics = settings, fleet, prompts, metrics
        self.placement = Placement(fleet, metrics)
        self.admission = Admission(settings, self.placement, self._book, metrics)
        self._holding = asyncio.Event()

    async def pick(self, request: Request) -> Pick:
        """Raises RefusedError when the request must not be sent anywhere."""
        began = time.perf_counter()
        job = await self.read(request)  # Never raises: at worst, a length and no keys.
        read = time.perf_counter()
        # Choosing and booking are one step: the next request must see this booking, or a burst lands on one endpoint.
        pick = self.admission.admit(job)
        self._metrics.timed(read - began, time.perf_counter() - read)
        if pick is None and request.patience is not None:
            request.patience -= read - began
        return pick or await self._wait(job)

    async def read(self, request: Request) -> Job:
        rules, headers = self._fleet.policies, request.headers
        if rules.may_rewrite(headers) and (
            body := rename(request.body, lambda model: rules.rewritten(model, headers, self._session(request)))
        ):
            request.body, request.rewritten = body, True
        return self.job(request, await self._prompts.read(request))

    def job(self, request: Request, prompt: Prompt) -> Job:
        fleet, adapter, session = self._fleet, self._fleet.adapter(prompt.model), self._session(request)
        return Job(
            request,
            prompt,
            fleet.index.keys(prompt, adapter),
            adapter,
            fleet.index.digest(session) if session else None,
            fleet.policies.priority(request.headers),
            policies.tenant(request.headers),
        )

    def prefiller(self, choice: Choice) -> Choice | None:
        """Where to compute the prompt, if that is worth the transfer from another endpoint."""
        if (
            choice.endpoint.member.role
            and choice.job.keys.count
            and choice.uncached >= self._settings.prefill_min_tokens
        ):
            return self.placement.choose_prefiller(choice)
        return None

    async def release_held(self) -> None:
        while True:
            await self._holding.wait()
            self.admission.pump()
            if not self.admission.queue:
                self._holding.clear()
            await asyncio.sleep(PUMP_SECONDS)

    def _book(self, choice: Choice) -> Pick:
        settings, pool, costs = self._settings, self._fleet.pool, choice.costs
        route, slot = Route([choice.endpoint.address]), choice.endpoint.slot
        route.cached_tokens = int(choice.overlap.cached[:, slot].sum())
        route.expected_tokens = int(choice.overlap.expected[:, slot].sum())
        route.tokens, route.token_source = choice.job.prompt.length, choice.job.prompt.source
        if prefill := self.prefiller(choice):
            route.headers[PREFILLER] = prefill.endpoint.address
        if settings.fallback_endpoints:
            runners_up = [each for each in costs.slots[np.argsort(costs.total)].tolist() if each != slot]
            route.addresses += [pool[each].address for each in runners_up[: settings.fallback_endpoints]]
        if settings.emit_endpoint_scores:
            scores = (costs.total.min() / costs.total).tolist()
            route.scores = {pool[each].address: score for each, score in zip(costs.slots.tolist(), scores, strict=True)}
        for chosen in filter(None, (choice, prefill)):
            self._fleet.chooser.picked(chosen.costs, chosen.position)
        self._metrics.picked(route)
        return Pick(choice, prefill, route, self.placement, self._metrics)

    async def _wait(self, job: Job) -> Pick:
        results: asyncio.Queue[Pick | RefusedError] = asyncio.Queue()
        waiter = self.admission.hold(job, results.put_nowait)
        self._holding.set()
        try:
            result = await results.get()
        except asyncio.CancelledError:
            self.admission.withdraw(waiter)
            if not results.empty() and isinstance(late := results.get_nowait(), Pick):
                late.finish(Outcome.ABORTED)
            raise
        if isinstance(result, RefusedError):
            raise result
        return result

    def _session(self, request: Request) -> str | None:
        return request.headers.get(self._settings.session_header.lower()) if self._settings.session_header else None
