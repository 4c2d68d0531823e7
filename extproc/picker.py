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
    kind: int  # Equal for requests that every endpoint should accept or refuse alike.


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
        overlap, slot = choice.overlap, choice.endpoint.slot
        cached, expected = overlap.cached[:, slot].sum(), overlap.expected[:, slot].sum()
        self._metrics.picked(choice.prompt, cached, expected, time.perf_counter() - began)
        return Pick(choice.keys, booking, hash((request.path, prompt.model, request.headers.get("authorization"))))

    async def explain(self, request: Request) -> Choice:
        """What `pick` would do, with nothing booked."""
        return self._choose(request, await self._prompts.read(request))

    def responded(self, pick: Pick, status: int, served_by: str | None) -> None:
        fleet = self._fleet
        served = fleet.pool.find(served_by) if served_by else None
        if served and served is not pick.booking.endpoint:
            fleet.ledger.release(pick.booking, Outcome.ABORTED)
            pick.booking = fleet.book(served, pick.keys, fleet.overlap(pick.keys))
        if status >= 300:
            own_fault = fleet.failures.is_own_fault(pick.booking.endpoint, pick.kind, status)
            self.finish(pick, Outcome.FAILED if own_fault else Outcome.REJECTED)

    def first_token(self, pick: Pick) -> None:
        if pick.booking.outcome is None:
            self._fleet.ledger.start(pick.booking)
            self._fleet.failures.succeeded(pick.booking.endpoint, pick.kind)

    def reported(self, pick: Pick, cached_tokens: int) -> None:
        booking = pick.booking
        if booking.endpoint in self._fleet.pool and pick.keys.count:
            found = min(cached_tokens, booking.tokens)
            self._fleet.ledger[booking.endpoint].reported.add(booking.tokens, booking.expected, found)

    def finish(self, pick: Pick, outcome: Outcome) -> None:
        fleet, booking = self._fleet, pick.booking
        if booking.outcome:
            return
        fleet.ledger.release(booking, outcome)
        self._metrics.responses.labels(outcome.value).inc()
        if outcome is Outcome.FAILED and booking.endpoint in fleet.pool:
            fleet.failures.failed(booking.endpoint)
        elif outcome in (Outcome.DONE, Outcome.UNSEEN) and not booking.started:
            fleet.failures.succeeded(booking.endpoint, pick.kind)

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
        costs = fleet.costs(keys, overlap, candidates)
        position = fleet.chooser.cheapest(costs)
        return Choice(prompt, keys, overlap, costs, position, fleet.pool[candidates[position]])
