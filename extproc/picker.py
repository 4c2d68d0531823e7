"""One request, top to bottom: tokens, keys, overlap, choice, booking."""

import time

from extproc.fleet import Fleet
from extproc.holding import Holding
from extproc.placement import Placement
from extproc.prompts.apis import find_api
from extproc.prompts.rename import rename
from extproc.scheduling import policies
from extproc.scheduling.flow_control import FlowControl
from extproc.scheduling.request import TokenizedRequest
from extproc.scheduling.reservations import Pick
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.service import TokenizerService
from extproc.types import Prompt, RefusedError, Request


class Picker:
    def __init__(self, settings: Settings, fleet: Fleet, prompts: TokenizerService, metrics: Metrics) -> None:
        self._settings, self._fleet, self._prompts, self._metrics = settings, fleet, prompts, metrics
        self.placement = Placement(fleet, metrics, settings.prefill_min_tokens)
        self.admission = FlowControl(settings, self.placement, metrics)
        self.holding = Holding(self.admission)

    async def pick(self, request: Request) -> Pick:
        """Raises RefusedError when the request must not be sent anywhere."""
        job = await self.read(request)  # Tokens and keys. At worst, a length and no keys.
        return self.place(job) or await self.holding.wait(job)

    def place(self, job: TokenizedRequest) -> Pick | None:
        """None if it must wait. No await: the next request must see this booking, or a burst lands on one endpoint."""
        with self._metrics.choosing.time():
            choice = self.placement.choose(job)  # Eligible endpoints, their overlap with the keys, the cheapest.
            return self.admission.book(choice) if self.admission.admits(choice, job) else None

    async def read(self, request: Request) -> TokenizedRequest:
        began = time.perf_counter()
        if self._fleet.policies.may_rewrite(request.headers):
            self._rewrite(request)
        job = self.job(request, await self._prompts.read(request))
        spent = time.perf_counter() - began
        if request.timeout is not None:
            request.timeout -= spent
        if not request.dry_run:
            self._metrics.reading.observe(spent)
        return job

    def job(self, request: Request, prompt: Prompt) -> TokenizedRequest:
        fleet, adapter, session = self._fleet, self._fleet.adapter(prompt.model), self._session(request)
        return TokenizedRequest(
            request,
            prompt,
            fleet.index.keys(prompt, adapter),
            adapter,
            fleet.index.digest(session) if session else None,
            fleet.policies.priority(request.headers),
            policies.tenant(request.headers),
        )

    def _rewrite(self, request: Request) -> None:
        def new_name(model: str) -> str:
            return self._fleet.policies.rewritten(model, request.headers, self._session(request))

        try:
            request.body = rename(request.body, new_name)
        except LookupError:
            if request.skip_reason and find_api(request.path):
                # Its model is still to come, and the engines may not know it by the client's name.
                message = "The body came too slowly, or the picker is short of memory, to rewrite its model."
                raise RefusedError(503, "rejected-unread", message, retry_after=1) from None

    def _session(self, request: Request) -> str | None:
        return request.headers.get(self._settings.session_header.lower()) if self._settings.session_header else None
