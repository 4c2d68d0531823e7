"""A request's whole way through the picker. Start reading here.

The gateway calls `pick`, which rewrites and tokenizes the request. `schedule` then filters the endpoints, looks the
prompt up, scores the candidates, asks flow control to admit the request, and reserves its load. If it is not admitted,
it waits in the queue, which calls `schedule` again. The gateway reports the response to `observe`, and calls `release`
when the request is over.

`build_picker`, at the end of this file, builds the parts of one pool.
"""

import random
import time
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog

from extproc.index.prefix_index import Index
from extproc.load.caches import CacheView
from extproc.load.capacity import Capacity
from extproc.load.outliers import OutlierDetector
from extproc.load.tracker import LoadTracker
from extproc.prompts.stored import note_stored_responses
from extproc.scheduling.cost import LoadedAdapters, Scorer
from extproc.scheduling.filters import Filters, RuledOut
from extproc.scheduling.flow_control import Attempt, FlowControl, PeerQueues
from extproc.scheduling.journal import Journal
from extproc.scheduling.policies import Policies, tenant
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.scheduling.reservations import Reservations
from extproc.scheduling.saturation import SaturationDetector
from extproc.scheduling.sessions import Sessions
from extproc.scheduling.targets import find_target
from extproc.settings import Settings
from extproc.telemetry.metrics import Metrics
from extproc.types import (
    Clock,
    Outcome,
    Overlap,
    Prompt,
    RefusedError,
    Request,
    RequestKeys,
    Reservation,
    ResponseEvent,
)

log = structlog.get_logger()

_FINGERPRINT_BYTES = 1024
_MAX_ENDPOINTS_AVOIDED = 3
_VARIANT_TIE = 0.25  # Two models whose costs differ by less than this share of them take turns at random.

# This is `TokenizerService.tokenize`. It never raises: at worst it gives an estimated length and no token ids.
Tokenize = Callable[[Request], Awaitable[Prompt]]


@dataclass(frozen=True, slots=True)
class RequestReader:
    """The steps that need the request's body. With workers they run in a worker, and all later ones in the router."""

    _settings: Settings
    _policies: Policies
    _pool: Pool
    _tokenize: Tokenize
    _metrics: Metrics

    async def read(self, http: Request) -> Prompt:
        """Rewrite the model, and tokenize. The time that this takes is deducted from the request's timeout."""
        began = time.perf_counter()
        http.fingerprint = zlib.crc32(http.body[:_FINGERPRINT_BYTES] + http.body[-_FINGERPRINT_BYTES:], len(http.body))
        note_stored_responses(http)
        storing = self._pool.named_by(http.needs_response) if http.needs_response else None
        self._policies.rewrite_model(http, _session(http, self._settings), storing)
        prompt = await self._tokenize(http)
        spent = time.perf_counter() - began
        if http.timeout is not None:
            http.timeout -= spent
        if not http.dry_run:
            self._metrics.tokenize_seconds.observe(spent)
        return prompt


@dataclass(eq=False)
class Picker:
    """Decides which endpoint of one pool gets each request."""

    _settings: Settings
    _reader: RequestReader
    _policies: Policies
    _pool: Pool
    _index: Index
    _filters: Filters
    _caches: CacheView
    _scorer: Scorer
    _sessions: Sessions
    _outliers: OutlierDetector
    _flow_control: FlowControl
    _reservations: Reservations
    _journal: Journal
    _metrics: Metrics

    async def pick(self, http: Request) -> Reservation:
        """Route a request. Raises RefusedError if it must get 429 or 503 instead."""
        request = await self.prepare(http)
        return self.schedule(request) or await self._flow_control.wait(request)

    async def prepare(self, http: Request) -> TokenizedRequest:
        prompt = await self._reader.read(http)
        return self.with_prompt(http, prompt, len(http.body))

    def schedule(self, request: TokenizedRequest, attempt: Attempt | None = None) -> Reservation | None:
        """Returns None if the request must wait. The queue passes `attempt` when it tries a request again.

        This never awaits. The next request must see this reservation, or a whole burst would go to one endpoint.
        """
        began = time.perf_counter()
        self._reservations.expire()
        try:
            choice = self.choose(request, attempt.queued.overlap if attempt else None)
            if not self._flow_control.admits(choice, request, attempt):
                return None
            return self._reservations.reserve(choice)
        except RefusedError as error:
            if not attempt:
                self._journal.refused(request, error.status, error.reason, 0)
            raise
        finally:
            if not attempt:
                self._metrics.schedule_seconds.observe(time.perf_counter() - began)

    def choose(
        self, request: TokenizedRequest, overlap: Overlap | None = None, ruled_out: RuledOut | None = None
    ) -> Choice | None:
        """Where the request would go, or None if no endpoint may take it. /explain stops after this step."""
        candidates = self._filters.destinations(request, ruled_out)
        if not len(candidates):
            return None
        try:
            overlap = overlap or self._caches.overlap(request.keys)
            choice = self._scorer.cheapest(request, overlap, candidates)
        except Exception:
            self._fall_back_to_load(request)
            choice = self._scorer.cheapest(request, self._caches.overlap(request.keys), candidates)
        self._sessions.override(choice, ruled_out)
        if self._outliers.had_trouble(choice.endpoint):
            choice = self._avoid_repeating_a_failure(choice, ruled_out)
        choice.prefill = self._choose_prefiller(choice)
        return choice

    def observe(self, reservation: Reservation, event: ResponseEvent) -> None:
        """Take the response's status, its first token or its usage."""
        self._reservations.observe(reservation, event)

    def release(self, reservation: Reservation, outcome: Outcome) -> None:
        """End a reservation. The gateway calls this however the stream ends."""
        self._reservations.release(reservation, outcome)

    def with_prompt(self, http: Request, prompt: Prompt, body_bytes: int = 0) -> TokenizedRequest:
        """Join a request to its token ids. A worker or a simulation, which has the ids already, starts here."""
        if not prompt.variants:
            return self._with_variant(http, prompt, body_bytes)
        requests = (self._with_variant(http, each, body_bytes) for each in (prompt, *prompt.variants))
        return min(requests, key=self._cost_now)

    def _cost_now(self, request: TokenizedRequest) -> tuple[bool, float]:
        """A variant's cost, relative to that on an idle endpoint, so that the terser tokenizer does not always win.

        A variant whose own model cannot take the request, or to which its session does not lead, comes last.
        """
        choice = self.choose(request)
        if choice is None:
            return True, 0
        pinned = self._sessions.endpoint_of(request.session) or choice.endpoint
        is_foreign = pinned.info.model_key not in request.prompt.model_keys
        tie_break = 1 + _VARIANT_TIE * random.random()
        return is_foreign, tie_break * choice.costs.total.item(choice.position) / max(request.prompt.length, 1) ** 1.5

    def _with_variant(self, http: Request, prompt: Prompt, body_bytes: int) -> TokenizedRequest:
        target, served_name = find_target(prompt, self._pool, self._index.has_adapter)
        prompt.salt = target.salt
        prompt.exact = prompt.exact and target.exact
        session = _session(http, self._settings)
        return TokenizedRequest(
            http,
            prompt,
            keys=self._index.request_keys(prompt, target.adapter),
            adapter=target.adapter,
            served_name=served_name,
            session=self._index.session_digest(session) if session else None,
            priority=self._policies.priority(http.headers),
            tenant=tenant(http.headers),
            body_bytes=body_bytes,
            stores_response=self._reservations.storing(http.needs_response) if http.needs_response else None,
        )

    def _avoid_repeating_a_failure(self, first: Choice, ruled_out: RuledOut | None) -> Choice:
        """A client's retry goes to another endpoint. If it has failed on several, the request itself is at fault."""
        request = first.request
        choice = first
        avoided: list[int] = []
        while self._outliers.failed_before(request.as_sent(choice.endpoint, None, first.overlap)):
            avoided.append(choice.endpoint.slot)
            others = choice.costs.slots[choice.costs.slots != choice.endpoint.slot]
            if not len(others) or len(avoided) > _MAX_ENDPOINTS_AVOIDED:
                return first
            choice = self._scorer.cheapest(request, first.overlap, others)
        if ruled_out is not None:
            ruled_out.pop(choice.endpoint.slot, None)
            ruled_out.update(dict.fromkeys(avoided, "it has just failed a request like this one"))
        return choice

    def _choose_prefiller(self, decode: Choice) -> Choice | None:
        """With prefill/decode disaggregation, a long enough uncached prompt is computed on another endpoint."""
        request = decode.request
        if not decode.endpoint.spec.role or not request.keys.sequences:
            return None
        if decode.uncached < self._settings.prefill_min_tokens:
            return None
        candidates = self._filters.prefillers(request, decode.endpoint)
        if not len(candidates):
            return None
        choice = self._scorer.cheapest(request, decode.overlap, candidates)
        return None if choice.endpoint is decode.endpoint else choice

    def _fall_back_to_load(self, request: TokenizedRequest) -> None:
        """An error of ours must not fail the request, so its token ids are dropped and it is routed on load alone."""
        log.exception("scoring failed; routing on load")
        self._metrics.fallbacks.labels("error").inc()
        length = request.prompt.length
        request.prompt = Prompt("none", (), length, request.prompt.model, exact=False)
        request.keys = RequestKeys(b"", (), length, exact=False, reads_cache=True)


def _session(http: Request, settings: Settings) -> str | None:
    value = http.headers.get(settings.session_header.lower()) if settings.session_header else None
    # Replicas share a digest of this text, and that format reads the header's bytes as Latin-1.
    return value and value.encode(errors="surrogateescape").decode("latin-1")


@dataclass(frozen=True, slots=True)
class PoolParts:
    """What `build_picker` made. Its caller hands single parts to the classes that use them, and never this record."""

    picker: Picker
    pool: Pool
    policies: Policies
    index: Index
    tracker: LoadTracker
    capacity: Capacity
    caches: CacheView
    outliers: OutlierDetector
    adapters: LoadedAdapters
    sessions: Sessions
    saturation: SaturationDetector
    peers: PeerQueues
    reservations: Reservations
    flow_control: FlowControl
    journal: Journal

    def maintain(self) -> None:
        """Expire old state. Call this about once a second."""
        self.reservations.expire()
        self.tracker.release_prefilled()
        self.tracker.expire()
        self.index.maintain()
        self.capacity.expire()
        self.outliers.maintain()


def build_picker(
    settings: Settings,
    secret: bytes,
    tokenize: Tokenize,
    metrics: Metrics,
    clock: Clock = time.monotonic,
    wall_clock: Clock = time.time,
    rng: random.Random | None = None,
) -> PoolParts:
    """Build one pool's picker. No part does I/O, so with its own clocks a simulation runs this code in virtual time."""
    pool = Pool(clock)
    policies = Policies(dict(settings.objective))
    index = Index(secret, clock, settings.max_index_memory)
    tracker = LoadTracker(index, clock)
    capacity = Capacity(tracker, clock)
    caches = CacheView(index, tracker, capacity)
    outliers = OutlierDetector(metrics, clock)
    adapters = LoadedAdapters()
    sessions = Sessions()
    filters = Filters(pool, outliers)
    scorer = Scorer(pool, index, capacity, adapters, rng or random.Random())
    saturation = SaturationDetector(pool, tracker, capacity, outliers)
    peers = PeerQueues(wall_clock)
    journal = Journal(pool, metrics, clock, wall_clock)
    reservations = Reservations(
        settings, pool, index, caches, tracker, scorer, sessions, adapters, outliers, journal, metrics, clock
    )
    flow_control = FlowControl(settings, pool, tracker, saturation, reservations, peers, journal, metrics, clock)
    reader = RequestReader(settings, policies, pool, tokenize, metrics)
    picker = Picker(
        settings,
        reader,
        policies,
        pool,
        index,
        filters,
        caches,
        scorer,
        sessions,
        outliers,
        flow_control,
        reservations,
        journal,
        metrics,
    )
    pool.on_join += [index.add, tracker.add, capacity.add, scorer.add, outliers.add]
    pool.on_leave += [index.remove, tracker.remove, outliers.remove, sessions.remove, adapters.remove]
    return PoolParts(
        picker=picker,
        pool=pool,
        policies=policies,
        index=index,
        tracker=tracker,
        capacity=capacity,
        caches=caches,
        outliers=outliers,
        adapters=adapters,
        sessions=sessions,
        saturation=saturation,
        peers=peers,
        reservations=reservations,
        flow_control=flow_control,
        journal=journal,
    )
