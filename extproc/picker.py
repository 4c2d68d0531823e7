"""One request, top to bottom: tokens, keys, overlap, choice, booking. Then what its response teaches us."""

import time
from dataclasses import dataclass

import structlog

from extproc.fleet import Fleet
from extproc.prompts.reader import PromptReader, keyless
from extproc.routing.cost import Costs
from extproc.routing.ledger import Booking, Outcome
from extproc.telemetry.metrics import Metrics
from extproc.values import Endpoint, Keys, Overlap, Prompt, RefusedError, Request, Slots

log = structlog.get_logger()


@dataclass(slots=True)
class Choice:
    prompt: Prompt
    keys: Keys
    overlap: Overlap
    costs: Costs
    position: int
    endpoint: Endpoint


@dataclass(slots=True)
class Pick:
    keys: Keys
    booking: Booking


class Picker:
    def __init__(self, fleet: Fleet, prompts: PromptReader, metrics: Metrics) -> None:
        self._fleet, self._prompts, self._metrics = fleet, prompts, metrics

    async def pick(self, request: Request) -> Pick:
        """Raises RefusedError when the request must not be sent anywhere."""
        began = time.perf_counter()
        prompt = await self._prompts.read(request)  # Never raises: at worst, a length and no keys.
        # No await below: the next request must see this booking, or a burst lands on one endpoint.
        choice = self._choose(request, prompt)
        booking = self._fleet.book(choice.endpoint, choice.keys, choice.overlap)
        self._fleet.chooser.picked(choice.costs, choice.position)
        cached = choice.overlap.cached[:, choice.endpoint.slot].sum()
        self._metrics.picked(choice.prompt, cached, time.perf_counter() - began)
        return Pick(choice.keys, booking)

    async def explain(self, request: Request) -> Choice:
        """What `pick` would do, with nothing booked."""
        return self._choose(request, await self._prompts.read(request))

    def responded(self, pick: Pick, status: int, served_by: str | None) -> None:
        fleet = self._fleet
        if served_by and (served := fleet.pool.find(served_by)) not in (None, pick.booking.endpoint):
            assert served is not None
            fleet.ledger.release(pick.booking, Outcome.ABORTED)
            pick.booking = fleet.book(served, pick.keys, fleet.overlap(pick.keys))
        endpoint = pick.booking.endpoint
        if status < 400:
            fleet.failures.succeeded(endpoint)
        elif status < 500 and status != 429:
            self.finish(pick, Outcome.REJECTED)
        else:
            if fleet.pool.find(endpoint.address) is endpoint:
                fleet.failures.failed(endpoint)
            self.finish(pick, Outcome.FAILED)

    def first_token(self, pick: Pick) -> None:
        self._fleet.ledger.start(pick.booking)

    def finish(self, pick: Pick, outcome: Outcome) -> None:
        if pick.booking.outcome is None:
            self._fleet.ledger.release(pick.booking, outcome)
            self._metrics.responses.labels(outcome.value).inc()

    def _choose(self, request: Request, prompt: Prompt) -> Choice:
        candidates = self._fleet.failures.usable(self._fleet.pool.within(request.subset))
        if not len(candidates):
            raise RefusedError(503, "rejected-no-endpoints", "No endpoint of the pool is ready for this request.")
        try:
            return self._cheapest(prompt, candidates)
        except Exception:
            log.exception("scoring failed; routing on load")
            self._metrics.fallbacks.labels("error").inc()
            return self._cheapest(keyless(request), candidates)

    def _cheapest(self, prompt: Prompt, candidates: Slots) -> Choice:
        fleet = self._fleet
        keys = fleet.keys(prompt)
        overlap = fleet.overlap(keys)
        costs = fleet.chooser.costs(candidates, prompt.length, overlap.expected.sum(axis=0), fleet.ledger.load())
        position = fleet.chooser.cheapest(costs)
        return Choice(prompt, keys, overlap, costs, position, fleet.pool[candidates[position]])
