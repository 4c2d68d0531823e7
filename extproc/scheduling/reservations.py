"""A routed request, from its booking to its end: what the gateway is told, and what the response teaches us."""

from extproc.placement import Placement
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import Outcome, Prompt, Route

PREFILLER = "x-prefiller-host-port"
_RUNNER_UP_SCORE = 0.999  # At most, so that a gateway that chooses for itself keeps a session at home.


class Pick:
    def __init__(self, choice: Choice, placement: Placement, settings: Settings, metrics: Metrics) -> None:
        self._placement, self._fleet, self._metrics = placement, placement.fleet, metrics
        job, prefill = choice.job, choice.prefill
        self._job, self.route = job, _route(choice, self._fleet.pool, settings)
        for chosen in filter(None, (choice, prefill)):
            self._fleet.chooser.picked(chosen.costs, chosen.position)
        metrics.picked(self.route)
        self.booking = placement.book(choice.endpoint, job, choice.overlap, prefilled=prefill is not None)
        self.prefill = placement.book(prefill.endpoint, job, prefill.overlap, home=False) if prefill else None
        # Equal for requests that every endpoint should accept or refuse alike.
        self._kind = hash((job.request.path, job.prompt.model, job.request.headers.get("authorization")))

    def responded(self, status: int, served_by: str | None) -> None:
        fleet = self._fleet
        served = fleet.pool.find(served_by) if served_by else None
        if served and served is not self.booking.endpoint:
            if served.address in self.route.addresses and self.booking.endpoint in fleet.pool:
                fleet.failures.failed(self.booking.endpoint)  # The gateway tried it first, and fell back.
            fleet.ledger.release(self.booking, Outcome.ABORTED)
            overlap = self._placement.overlap(self._job.keys)
            self.booking = self._placement.book(served, self._job, overlap, prefilled=bool(self.prefill))
        if status >= 300:
            excused = status == 404 and _may_be_elsewhere(self._job.prompt)
            own_fault = not excused and fleet.failures.is_own_fault(self.booking.endpoint, self._kind, status)
            self.finish(Outcome.FAILED if own_fault else Outcome.REJECTED)
        elif self.prefill:
            # The decoding endpoint's sidecar answers only once the prefill is done.
            fleet.ledger.release(self.prefill, Outcome.DONE)

    def first_token(self) -> None:
        if self.booking.outcome is None:
            self._fleet.ledger.start(self.booking)
            self._succeeded()

    def reported(self, cached_tokens: int) -> None:
        booking = self.booking
        if booking.endpoint in self._fleet.pool and self._job.keys.count and not self.prefill:
            found = min(cached_tokens, booking.tokens)
            self._fleet.ledger[booking.endpoint].reported.add(booking.tokens, booking.expected, found)

    def finish(self, outcome: Outcome) -> None:
        fleet, booking = self._fleet, self.booking
        if booking.outcome:
            return
        fleet.ledger.release(booking, outcome)
        if self.prefill:
            fleet.ledger.release(self.prefill, outcome)
        self._metrics.responses.labels(outcome.value).inc()
        if outcome is Outcome.FAILED and booking.endpoint in fleet.pool:
            fleet.failures.failed(booking.endpoint)
        elif outcome in (Outcome.DONE, Outcome.UNSEEN) and not booking.started:
            self._succeeded()

    def _succeeded(self) -> None:
        if self.booking.endpoint in self._fleet.pool:
            self._fleet.failures.succeeded(self.booking.endpoint, self._kind)


def _may_be_elsewhere(prompt: Prompt) -> bool:
    """Whether it may ask for what only another endpoint has: a stored response, or a model that we could not read."""
    return prompt.fallback == "stored-history" or (prompt.source == "none" and prompt.model is None)


def _route(choice: Choice, pool: Pool, settings: Settings) -> Route:
    costs, prompt, slot = choice.costs, choice.job.prompt, choice.endpoint.slot
    route = Route([choice.endpoint.address], tokens=prompt.length, token_source=prompt.source)
    route.cached_tokens = int(sum(choice.overlap.cached[:, slot].tolist()))
    route.expected_tokens = int(sum(choice.overlap.expected[:, slot].tolist()))
    if choice.prefill:
        route.headers[PREFILLER] = choice.prefill.endpoint.address
    if settings.fallback_endpoints:
        runners_up = [each for each in costs.slots[costs.total.argsort()].tolist() if each != slot]
        route.addresses += [pool[each].address for each in runners_up[: settings.fallback_endpoints]]
    if settings.emit_endpoint_scores:
        scores = (costs.total[choice.position] / costs.total).clip(max=_RUNNER_UP_SCORE).tolist()
        route.scores = {pool[each].address: score for each, score in zip(costs.slots.tolist(), scores, strict=True)}
        route.scores[choice.endpoint.address] = 1.0
    return route
