"""A routed request, from reserving its load to releasing it: what the gateway is told, and what the response shows."""

from dataclasses import dataclass

from extproc.load.caches import CacheView
from extproc.load.outliers import OutlierDetector
from extproc.load.tracker import InFlightRequest, LoadTracker
from extproc.scheduling.cost import LoadedAdapters, Scorer
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.scheduling.sessions import Sessions
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import (
    Endpoint,
    FirstToken,
    Outcome,
    Overlap,
    Prompt,
    Reservation,
    ResponseEvent,
    ResponseStarted,
    Route,
    Usage,
)

_PREFILLER_HEADER = "x-prefiller-host-port"
# A session's endpoint may not be the cheapest. It must still have the top score, for a gateway that picks by score.
_MAX_OTHER_SCORE = 0.999


@dataclass(slots=True)
class _Reserved:
    # The token ids are dropped once the response has started, since the request can then no longer move.
    request: TokenizedRequest | None
    destination: InFlightRequest
    prefill: InFlightRequest | None
    signature: int  # A hash of the path, model and API key, which tells the outlier detector whose fault a 4xx is.
    has_ids: bool
    may_exist_elsewhere: bool


class Reservations:
    """Holds every reservation of this replica until it is released. Releasing one a second time does nothing."""

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        caches: CacheView,
        tracker: LoadTracker,
        scorer: Scorer,
        sessions: Sessions,
        adapters: LoadedAdapters,
        outliers: OutlierDetector,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._caches = caches
        self._tracker = tracker
        self._scorer = scorer
        self._sessions = sessions
        self._adapters = adapters
        self._outliers = outliers
        self._metrics = metrics
        self._responses = {outcome: metrics.responses.labels(outcome.value) for outcome in Outcome}
        self._reserved: dict[int, _Reserved] = {}

    def reserve(self, choice: Choice) -> Reservation:
        """Count the request as load on its destination, and on its prefill endpoint if it has one."""
        request = choice.request
        route = self._route(choice)
        self._metrics.picked(route)
        self._scorer.picked(choice)
        destination = self._add_load(choice.endpoint, request, choice.overlap, request.session, bool(choice.prefill))
        prefill = None
        if choice.prefill:
            self._scorer.picked(choice.prefill)
            prefill = self._add_load(choice.prefill.endpoint, request, choice.overlap, None, False)
        signature = hash((request.http.path, request.prompt.model, request.http.headers.get("authorization")))
        has_ids = sum(map(len, request.keys.sequences)) == request.keys.length  # A large batch has only some of them.
        self._reserved[destination.id] = _Reserved(
            request, destination, prefill, signature, has_ids, _may_exist_elsewhere(request.prompt)
        )
        return Reservation(destination.id, route)

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None:
        reserved = self._reserved.get(reservation.id)
        if reserved is None:
            return
        match event:
            case ResponseStarted():
                if event.served_by:
                    self._move_to(event.served_by, reserved, reservation.route)
                reserved.request = None
                if event.status >= 300:
                    self.release(reservation, self._outcome_of_error(reserved, event.status))
                elif reserved.prefill:
                    # The decoding endpoint's sidecar answers only once the prefill is done.
                    self._tracker.release(reserved.prefill, Outcome.DONE)
            case FirstToken():
                self._tracker.first_token(reserved.destination)
                self._record_success(reserved)
            case Usage():
                self._record_usage(reserved, event.cached_tokens)

    def release(self, reservation: Reservation, outcome: Outcome) -> None:
        reserved = self._reserved.pop(reservation.id, None)
        if reserved is None:
            return
        destination = reserved.destination
        self._tracker.release(destination, outcome)
        if reserved.prefill:
            self._tracker.release(reserved.prefill, outcome)
        self._responses[outcome].inc()
        if outcome is Outcome.FAILED and destination.endpoint in self._pool:
            self._outliers.failed(destination.endpoint)
        elif outcome in (Outcome.DONE, Outcome.UNSEEN) and not destination.started:
            self._record_success(reserved)

    def _add_load(
        self, endpoint: Endpoint, request: TokenizedRequest, overlap: Overlap, session: int | None, prefilled: bool
    ) -> InFlightRequest:
        """`prefilled` means that another endpoint computes the prompt, so it takes only memory on this one."""
        prompts = self._tracker.prompts_for(endpoint, request.keys, overlap)
        if prefilled:
            for prompt in prompts:
                prompt.done = prompt.blocks.tokens
        if request.adapter and (request.adapter in endpoint.info.adapters or not endpoint.info.models):
            self._adapters.used(endpoint, request.adapter)
        if session:
            self._sessions.pin(session, endpoint)
        self._outliers.picked(endpoint)
        return self._tracker.reserve(endpoint, prompts, session=session)

    def _move_to(self, address: str, reserved: _Reserved, route: Route) -> None:
        """Move the load to the endpoint that the gateway really used, if that is not the one that we named."""
        request = reserved.request
        named = reserved.destination.endpoint
        served = self._pool.find(address)
        if request is None or served is None or served is named:
            return
        if served.address in route.addresses and named in self._pool:
            self._outliers.failed(named)  # The gateway went on to one of our fallbacks, so it could not reach this one.
        self._tracker.release(reserved.destination, Outcome.ABORTED)
        overlap = self._caches.overlap(request.keys)
        reserved.destination = self._add_load(served, request, overlap, request.session, bool(reserved.prefill))

    def _outcome_of_error(self, reserved: _Reserved, status: int) -> Outcome:
        if status == 404 and reserved.may_exist_elsewhere:
            return Outcome.REJECTED
        if self._outliers.is_endpoints_fault(reserved.destination.endpoint, reserved.signature, status):
            return Outcome.FAILED
        return Outcome.REJECTED

    def _record_success(self, reserved: _Reserved) -> None:
        if reserved.destination.endpoint in self._pool:
            self._outliers.succeeded(reserved.destination.endpoint, reserved.signature)

    def _record_usage(self, reserved: _Reserved, cached_tokens: int) -> None:
        """Keep the engine's count beside our prediction, unless another endpoint prefilled or we had no token ids."""
        destination = reserved.destination
        if destination.endpoint in self._pool and reserved.has_ids and not reserved.prefill:
            reported = self._tracker[destination.endpoint].predictions.reported
            reported.add(destination.tokens, destination.expected, min(cached_tokens, destination.tokens))

    def _route(self, choice: Choice) -> Route:
        costs = choice.costs
        slot = choice.endpoint.slot
        route = Route(
            [choice.endpoint.address],
            cached_tokens=int(sum(choice.overlap.cached[:, slot].tolist())),
            expected_tokens=int(sum(choice.overlap.expected[:, slot].tolist())),
            tokens=choice.request.prompt.length,
            token_source=choice.request.prompt.source,
        )
        if choice.prefill:
            route.headers[_PREFILLER_HEADER] = choice.prefill.endpoint.address
        if self._settings.fallback_endpoints:
            others = [each for each in costs.slots[costs.total.argsort()].tolist() if each != slot]
            route.addresses += [self._pool[each].address for each in others[: self._settings.fallback_endpoints]]
        if self._settings.emit_endpoint_scores:
            scores = (costs.total[choice.position] / costs.total).clip(max=_MAX_OTHER_SCORE)
            for each, score in zip(costs.slots.tolist(), scores.tolist(), strict=True):
                route.scores[self._pool[each].address] = score
            route.scores[choice.endpoint.address] = 1.0
        return route


def _may_exist_elsewhere(prompt: Prompt) -> bool:
    """Whether the request may ask for what only another endpoint has: a stored response, or a model we did not read."""
    return prompt.fallback == "stored-history" or (prompt.source == "none" and prompt.model is None)
