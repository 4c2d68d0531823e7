"""A routed request, from its booking to its end: what the gateway is told, and what the response teaches us."""

from extproc.placement import Placement
from extproc.routing.job import Choice
from extproc.routing.ledger import Outcome
from extproc.telemetry.metrics import Metrics
from extproc.values import Route


class Pick:
    def __init__(
        self, choice: Choice, prefill: Choice | None, route: Route, placement: Placement, metrics: Metrics
    ) -> None:
        self.route, self._placement, self._fleet, self._metrics = route, placement, placement.fleet, metrics
        job = self._job = choice.job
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
            own_fault = fleet.failures.is_own_fault(self.booking.endpoint, self._kind, status)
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
