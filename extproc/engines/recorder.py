"""Writes what engines report over HTTP to their endpoints, and to the load. It does no I/O."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from extproc.engines.gauges import Gauges
from extproc.load.caches import CacheView
from extproc.load.capacity import Capacity
from extproc.load.outliers import OutlierDetector
from extproc.load.pace import scrape_seconds
from extproc.load.tracker import LoadTracker
from extproc.scheduling.cost import LoadedAdapters
from extproc.scheduling.pool import Pool
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics, RecentRatio
from extproc.types import CacheTraits, Endpoint, EngineError, EngineInfo

_SCRAPES_IN_HIT_RATE = 30
_SECONDS_UNTIL_FROZEN = 10
_FAILURES_TO_REPORT = 2
_UNREACHABLE = (
    "Check that the engine has started and that the network lets us reach it. If it serves TLS, write https:// before "
    "its address, or set --engine-tls, with --engine-ca-file."
)
_UNREAD = "Its load is known only from our own requests. SGLang has metrics only with --enable-metrics."


@dataclass(slots=True)
class _PastScrapes:
    last: Gauges = field(default_factory=Gauges)
    hit_rate: RecentRatio = field(default_factory=lambda: RecentRatio(_SCRAPES_IN_HIT_RATE))
    failures: int = 0  # How many scrapes in a row have failed.
    stored_at: float | None = None  # When its events had last stored a block, as of the last scrape.
    unchanged_seconds: float = 0  # How long its readings have been equal, with no request of ours on the engine.


class EngineRecorder:
    """The only writer of `Endpoint.info` and `Endpoint.metrics`."""

    def __init__(
        self,
        pool: Pool,
        caches: CacheView,
        tracker: LoadTracker,
        capacity: Capacity,
        outliers: OutlierDetector,
        adapters: LoadedAdapters,
        metrics: Metrics,
        checks: Checks,
    ) -> None:
        self._pool = pool
        self._caches = caches
        self._tracker = tracker
        self._capacity = capacity
        self._outliers = outliers
        self._adapters = adapters
        self._metrics = metrics
        self._checks = checks
        self._past: dict[Endpoint, _PastScrapes] = {}
        # This gives what the settings and the model say.
        self.model_traits: Callable[[Endpoint], CacheTraits] = lambda _endpoint: CacheTraits()
        self.on_ranks: Callable[[Endpoint, tuple[int, ...]], None] = lambda _endpoint, _ranks: None
        self._untried: set[Endpoint] = set()
        self.all_tried = asyncio.Event()  # It is set while every engine has either answered or failed to.
        self.all_tried.set()
        checks.report("scrapes", None)
        self.model_named = asyncio.Event()  # It is set once any engine has said which model it loaded.

    def add(self, endpoint: Endpoint) -> None:
        self._outliers.await_answer(endpoint)
        self._untried.add(endpoint)
        self.all_tried.clear()

    def remove(self, endpoint: Endpoint) -> None:
        self._past.pop(endpoint, None)
        self._tried(endpoint)

    def record_started(self, endpoint: Endpoint) -> None:
        self._outliers.answered(endpoint)
        self._tried(endpoint)

    def record_info(self, endpoint: Endpoint, info: EngineInfo) -> None:
        if info != endpoint.info:
            endpoint.info = info
            self._pool.refresh()
        if info.root:
            self.model_named.set()

    def record_api_key(self, endpoint: Endpoint, refused: bool) -> None:
        problem = "The engine refuses our API key, so its models are unknown. Set --engine-api-key-file."
        self._checks.report("engine-api-key", problem if refused else None, endpoint.id)

    def record_failure(self, endpoint: Endpoint, error: EngineError, answers: bool) -> None:
        past = self._past_scrapes(endpoint)
        past.failures += 1
        if answers:
            self._outliers.scraped(endpoint, self._has_progressed(endpoint, past.last, past))
        else:
            self._outliers.unanswered(endpoint, error.refused)
        if past.failures >= _FAILURES_TO_REPORT:
            problem = f"{error}. {_UNREAD if answers else _UNREACHABLE}"
            self._checks.report("scrapes", problem, endpoint.id, hint=error.status == 404)
        self._record_traits(endpoint, past.last)
        self._set_asleep(endpoint, False)
        self._tried(endpoint)

    def record_gauges(self, endpoint: Endpoint, gauges: Gauges) -> None:
        past = self._past_scrapes(endpoint)
        past.failures = 0
        self._checks.report("scrapes", None, endpoint.id)
        self._outliers.scraped(endpoint, self._has_progressed(endpoint, gauges, past))
        endpoint.metrics.prefix_caching = gauges.prefix_caching
        endpoint.metrics.max_adapters = gauges.max_adapters
        endpoint.metrics.active_adapters = gauges.active_adapters
        self._adapters.used(endpoint, *gauges.active_adapters)
        if gauges.block_size and gauges.blocks:
            self._caches.set_size(endpoint, gauges.block_size, gauges.blocks, gauges.cache_tokens)
        self._record_traits(endpoint, gauges)
        # A sleeping vLLM stays ready, and may not announce that its cache is gone until it wakes.
        self._set_asleep(endpoint, gauges.asleep)
        if gauges.cache_dropped:
            self._caches.clear(endpoint)
        self._record_load(endpoint, gauges, past)
        self._record_hits(endpoint, gauges, past)
        past.last = gauges
        self.on_ranks(endpoint, gauges.ranks)

    def _record_traits(self, endpoint: Endpoint, gauges: Gauges) -> None:
        # The external hits of a decoder are blocks from its prefiller, and say nothing of a cache.
        offload_tokens = gauges.offload_tokens or (0 if endpoint.spec.role else gauges.connector_tokens)
        endpoint.metrics.offloads = bool(offload_tokens)
        endpoint.metrics.unreported_groups = gauges.unreported_groups
        traits = replace(
            self.model_traits(endpoint),
            match_unit=gauges.match_unit,
            speculates=gauges.speculates,
            offload_tokens=offload_tokens,
        )
        self._caches.set_traits(endpoint, traits)

    def _has_progressed(self, endpoint: Endpoint, gauges: Gauges, past: _PastScrapes) -> bool:
        """Whether the engine has done work since the last scrape. A hung one may still count arriving requests."""
        stored_before = past.stored_at
        past.stored_at = self._tracker[endpoint].coverage.stored_at
        counters = ((past.last.generated, gauges.generated), (past.last.queried, gauges.queried))
        return past.stored_at != stored_before or any(old is not None and old != new for old, new in counters)

    def _tried(self, endpoint: Endpoint) -> None:
        self._untried.discard(endpoint)
        if not self._untried:
            self.all_tried.set()

    def _record_load(self, endpoint: Endpoint, gauges: Gauges, past: _PastScrapes) -> None:
        unchanged = gauges == past.last and not self._tracker[endpoint].peak_requests
        period = scrape_seconds(len(self._pool))
        past.unchanged_seconds = past.unchanged_seconds + period if unchanged else 0
        if past.unchanged_seconds >= _SECONDS_UNTIL_FROZEN:
            # vLLM's gauges can freeze when every request is cancelled, and only a new request refreshes them. An
            # engine that looks busy would never get one, so it is taken to be idle.
            self._capacity.observe(endpoint, 0, 0, None)
        elif gauges.running is not None or gauges.waiting is not None:
            self._capacity.observe(endpoint, gauges.running or 0, gauges.waiting or 0, gauges.usage, period)

    def _record_hits(self, endpoint: Endpoint, gauges: Gauges, past: _PastScrapes) -> None:
        before = past.last
        if not gauges.queried or before.queried is None or gauges.queried <= before.queried:
            return
        queried = gauges.queried - before.queried
        hit = max((gauges.hit or 0) - (before.hit or 0), 0)
        past.hit_rate.add(hit, queried)
        totals = endpoint.metrics
        totals.queried_tokens += queried
        totals.hit_tokens += hit
        totals.computed_tokens = (totals.computed_tokens or 0) + max(queried - hit, 0)
        totals.hit_rate = past.hit_rate.value
        self._metrics.observed(queried, hit)

    def _set_asleep(self, endpoint: Endpoint, asleep: bool) -> None:
        if endpoint.metrics.asleep != asleep:
            endpoint.metrics.asleep = asleep
            self._pool.refresh()

    def _past_scrapes(self, endpoint: Endpoint) -> _PastScrapes:
        if endpoint not in self._past:
            self._past[endpoint] = _PastScrapes()
        return self._past[endpoint]
