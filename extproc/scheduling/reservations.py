"""A routed request, from reserving its load to releasing it, and what its response shows on the way."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

from extproc.index.prefix_index import Index
from extproc.load.caches import CacheView
from extproc.load.outliers import OutlierDetector
from extproc.load.results import Ending, SentRequest, Stage
from extproc.load.tracker import InFlightRequest, LoadTracker
from extproc.scheduling.cost import LoadedAdapters, Scorer
from extproc.scheduling.journal import Journal, RequestRecord
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.scheduling.routes import route_of
from extproc.scheduling.sessions import Sessions
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import (
    Clock,
    Endpoint,
    FirstToken,
    Outcome,
    Overlap,
    Prompt,
    Reservation,
    ResponseEvent,
    ResponseHidden,
    ResponseStarted,
    Route,
    Stalled,
    Usage,
)

_SWITCHING_PROTOCOLS = 101
_ENDINGS = {Outcome.DONE: Ending.SUCCESS, Outcome.UNSEEN: Ending.UNSEEN, Outcome.FAILED: Ending.ERROR}


@dataclass(slots=True)
class GatewayFaults:
    """When requests last showed that the gateway is set up wrongly. The self-check reports these."""

    unread_body_at: float | None = None
    foreign_endpoint_at: float | None = None


@dataclass(slots=True)
class _Reserved:
    # The token ids are dropped once the response has started, since the request can then no longer move.
    request: TokenizedRequest | None
    destination: InFlightRequest
    prefill: InFlightRequest | None
    sent: SentRequest | None  # It is None once the request can say nothing more about its endpoint's health.
    has_ids: bool
    record: RequestRecord
    stalled: bool = False
    hidden: bool = False


class Reservations:
    """Holds every reservation of this replica until it is released. Releasing one a second time does nothing."""

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        index: Index,
        caches: CacheView,
        tracker: LoadTracker,
        scorer: Scorer,
        sessions: Sessions,
        adapters: LoadedAdapters,
        outliers: OutlierDetector,
        journal: Journal,
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._index = index
        self._caches = caches
        self._tracker = tracker
        self._scorer = scorer
        self._sessions = sessions
        self._adapters = adapters
        self._outliers = outliers
        self._journal = journal
        self._metrics = metrics
        self._clock = clock
        self._responses = {outcome: metrics.responses.labels(outcome.value) for outcome in Outcome}
        self._reserved: dict[int, _Reserved] = {}
        # This is a heap of each hidden response's estimated end, and its id.
        self._hidden: list[tuple[float, int]] = []
        self.gateway_faults = GatewayFaults()
        self.on_model_in_doubt: Callable[[], None] = lambda: None  # An engine may have gained or lost a model.

    def reserve(self, choice: Choice) -> Reservation:
        """Count the request as load on its destination, and on its prefill endpoint if it has one."""
        request = choice.request
        route = route_of(choice, self._pool, self._settings)
        self._metrics.picked(route)
        self._scorer.picked(choice)
        session = self._session_to_pin(request, request.http.creates_response)
        destination = self._add_load(choice.endpoint, request, choice.overlap, session, bool(choice.prefill))
        prefill = None
        if choice.prefill:
            self._scorer.picked(choice.prefill)
            prefill = self._add_load(choice.prefill.endpoint, request, choice.overlap, None, False)
            self._tracker.release_when_prefilled(prefill)
        has_ids = sum(map(len, request.keys.sequences)) == request.keys.length  # A large batch has only some of them.
        reserved = _Reserved(request, destination, prefill, None, has_ids, self._journal.routed(choice, route))
        self._reserved[destination.id] = reserved
        self._watch(reserved, request, choice.overlap)

        if request.prompt.fallback == "body-mode":
            self.gateway_faults.unread_body_at = self._clock()
        is_unlisted = request.adapter and request.adapter not in self._pool.adapters
        # Some engines serve their model under any name, so a name that has worked is no news.
        if is_unlisted and not self._outliers.accepted_lately(request.signature):
            self.on_model_in_doubt()
        return Reservation(destination.id, route)

    def storing(self, response_id: str) -> Endpoint | None:
        """The endpoint that has this stored response, if we know."""
        return self._sessions.endpoint_of(self._response_digest(response_id)) or self._pool.named_by(response_id)

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None:
        reserved = self._reserved.get(reservation.id)
        if reserved is None:
            return
        match event:
            case ResponseStarted():
                self._on_status(reservation, reserved, event)
            case FirstToken():
                self._tracker.first_token(reserved.destination)
                self._journal.first_token(reserved.record)
                if reserved.sent:
                    self._outliers.reached(reserved.sent, Stage.FIRST_TOKEN)
            case Usage():
                reserved.record.output_tokens = event.output_tokens or reserved.record.output_tokens
                if event.cached_tokens is not None:
                    self._record_usage(reserved, event.cached_tokens)
            case Stalled():
                reserved.stalled = True
            case ResponseHidden() if reserved.request and reserved.destination.endpoint in self._pool:
                seconds = self._tracker.expected_seconds(reserved.destination, reserved.request.prompt.output)
                heapq.heappush(self._hidden, (self._clock() + seconds, reservation.id))
                self._journal.accepted(reserved.record)  # The gateway will never say otherwise.
                reserved.hidden = True
                reserved.request = None

    def release(self, reservation: Reservation, outcome: Outcome) -> None:
        """A request whose response is hidden stays until its estimated end."""
        reserved = self._reserved.get(reservation.id)
        if reserved and not reserved.hidden:
            self._end(reservation.id, outcome)

    def expire(self) -> None:
        """Release the requests whose hidden responses have probably ended."""
        while self._hidden and self._hidden[0][0] <= self._clock():
            _, reservation_id = heapq.heappop(self._hidden)
            self._end(reservation_id, Outcome.UNSEEN)

    def _end(self, reservation_id: int, outcome: Outcome) -> None:
        reserved = self._reserved.pop(reservation_id)
        self._tracker.release(reserved.destination, outcome)
        if reserved.prefill:
            self._tracker.release(reserved.prefill, outcome)
        self._responses[outcome].inc()
        self._journal.ended(reserved.record, outcome, [prompt.blocks for prompt in reserved.destination.prompts])
        if outcome is Outcome.ABORTED and reserved.sent:
            self._outliers.aborted(reserved.sent, reserved.stalled)
        else:
            self._stop_watching(reserved, _ENDINGS.get(outcome))

    def _on_status(self, reservation: Reservation, reserved: _Reserved, event: ResponseStarted) -> None:
        reserved.record.status = event.status
        if event.served_by and not self._follow_gateway(event.served_by, reserved, reservation.route):
            self._stop_watching(reserved, None)
            self._end(reservation.id, Outcome.ABORTED)
        elif event.status >= 300:
            self._end(reservation.id, self._outcome_of_error(reserved, event.status))
        else:
            reserved.request = None
            self._journal.accepted(reserved.record)
            if reserved.sent:
                self._outliers.reached(reserved.sent, Stage.HEADERS)
            if event.status == _SWITCHING_PROTOCOLS:
                self._stop_watching(reserved, Ending.SUCCESS)  # A WebSocket may rightly be silent for any time.
            if reserved.prefill:
                # The decoding endpoint's sidecar answers only once the prefill is done.
                self._tracker.release(reserved.prefill, Outcome.DONE)

    def _watch(self, reserved: _Reserved, request: TokenizedRequest, overlap: Overlap) -> None:
        """Tell the outlier detector of the request, unless the engine will be kept waiting for its body."""
        if request.prompt.fallback != "slow-body":
            prefiller = reserved.prefill.endpoint if reserved.prefill else None
            reserved.sent = request.as_sent(reserved.destination.endpoint, prefiller, overlap)
            self._outliers.sent(reserved.sent)

    def _stop_watching(self, reserved: _Reserved, ending: Ending | None) -> None:
        if reserved.sent:
            self._outliers.ended(reserved.sent, ending)
            reserved.sent = None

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
        return self._tracker.reserve(endpoint, prompts, session=session)

    def _session_to_pin(self, request: TokenizedRequest, response_id: str | None) -> int | None:
        """A response is remembered as a session if its id does not name its endpoint.

        That is so if the client chose the id, or if the gateway retried the request elsewhere.
        """
        return self._response_digest(response_id) if response_id and not request.session else request.session

    def _response_digest(self, response_id: str) -> int:
        return self._index.session_digest(f"\0{response_id}")  # No header has this character.

    def _follow_gateway(self, address: str, reserved: _Reserved, route: Route) -> bool:
        """Move the load to the endpoint that the gateway really used. Returns False if that is not in the pool."""
        request = reserved.request
        if request is None or address == route.addresses[0]:
            return True
        served = self._pool.find(address)
        named = reserved.destination.endpoint
        if served and served.address == named.address:
            return True
        if served and named.header_rank is not None:
            served = self._pool.find(f"{served.address}/{named.header_rank}") or served
        is_fallback = (served.address if served else address) in route.addresses + route.retries
        # If the gateway went on to one of our fallbacks, it could not reach the endpoint that we named.
        self._stop_watching(reserved, Ending.ERROR if is_fallback else None)
        if served is None:
            if not is_fallback:
                self.gateway_faults.foreign_endpoint_at = self._clock()
            return False
        self._tracker.release(reserved.destination, Outcome.ABORTED)
        overlap = self._caches.overlap(request.keys)
        session = self._session_to_pin(request, request.http.creates_response or route.response_id)
        reserved.destination = self._add_load(served, request, overlap, session, bool(reserved.prefill))
        self._watch(reserved, request, overlap)
        reserved.record.endpoint = served
        route.cached_tokens = int(overlap.cached[:, served.slot].sum())
        route.expected_tokens = int(overlap.expected[:, served.slot].sum())
        return True

    def _outcome_of_error(self, reserved: _Reserved, status: int) -> Outcome:
        request = reserved.request
        if status >= 500 or status == 429:
            return Outcome.FAILED
        if request is None or status not in (401, 403, 404):
            return Outcome.REJECTED
        endpoint = reserved.destination.endpoint
        if status == 404:
            if _may_exist_elsewhere(request.prompt):
                return Outcome.REJECTED
            self.on_model_in_doubt()
            model = request.prompt.model
            if model and endpoint.info.models and model not in endpoint.info.models:
                self._stop_watching(reserved, Ending.NO_SUCH_MODEL)  # An adapter has come or gone.
                return Outcome.REJECTED
        # An unknown path or a wrong key is the client's fault, unless another endpoint has just accepted the same.
        return Outcome.FAILED if self._outliers.accepted_lately(request.signature, endpoint) else Outcome.REJECTED

    def _record_usage(self, reserved: _Reserved, cached_tokens: int) -> None:
        """Keep the engine's count beside our prediction, unless another endpoint prefilled or we had no token ids."""
        destination = reserved.destination
        reserved.record.actual_cached_tokens = cached_tokens
        if destination.endpoint in self._pool and reserved.has_ids and not reserved.prefill:
            reported = self._tracker[destination.endpoint].predictions.reported
            reported.add(destination.tokens, destination.expected, min(cached_tokens, destination.tokens))


def _may_exist_elsewhere(prompt: Prompt) -> bool:
    """Whether the request may ask for what only another endpoint has: a stored response, or a model we did not read."""
    return prompt.fallback == "stored-history" or (prompt.source == "none" and prompt.model is None)
