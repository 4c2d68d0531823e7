"""The Prometheus counters and histograms.

No label takes its value from a client, so clients cannot create new series. Gauges are not here: `diagnostics` computes
them from the current state at each scrape.
"""

from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

from extproc.types import Route, TokenSource

_BUCKET_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_REQUESTS_IN_HIT_RATE = 500

# The label values of each counter that has a label. Every series is exported as zero from the start, because
# Prometheus's `rate` misses the increment that creates a series.
LABEL_VALUES = {
    "requests": get_args(TokenSource),
    "refusals": (
        "rejected-no-endpoints",
        "rejected-saturated",
        "rejected-ttl-expired",
        "rejected-too-large",
        "rejected-unread",
        "evicted",
    ),
    "fallbacks": (
        "other-path",
        "invalid-body",
        "too-large",
        "stored-history",
        "slow-body",
        "body-mode",
        "buffer-full",
        "deadline",
        "overload",
        "error",
        "no-tokenizer",
        "no-template",
        "request-template",
        "template-error",
        "template-limit",
        "engine-unavailable",
        "engine-refused",
    ),
    "responses": ("done", "unseen", "aborted", "rejected", "failed"),
    "ejections": ("errors", "silence", "resets", "unreachable"),
    "token_source_switches": ("local", "engine", "approximate"),
    "token_audits": ("agree", "differ"),
    "shadow_requests": ("counted", "skipped"),
    "trace_rows": ("written", "dropped"),
    "event_gaps": ("replayed", "snapshot", "lost"),
}


class RecentRatio:
    """The ratio of two sums, in which older observations count exponentially less."""

    def __init__(self, memory: int) -> None:
        """An observation's weight falls to about a third after `memory` later ones."""
        self._decay = 1 - 1 / memory
        self._numerator = 0.0
        self._denominator = 0.0

    @property
    def value(self) -> float | None:
        """The ratio, or None while the denominator is zero."""
        return self._numerator / self._denominator if self._denominator else None

    def add(self, numerator: float, denominator: float) -> None:
        self._numerator = self._numerator * self._decay + float(numerator)
        self._denominator = self._denominator * self._decay + float(denominator)


class Metrics:
    """One picker's instruments. They have their own registry, so that several pickers can run in one process."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.process = ProcessCollector(registry=self.registry)
        self._instruments: dict[str, Any] = {}

        # Requests.
        self.requests = self._counter("requests", "Requests routed, by the source of their token ids.", "token_source")
        self._requests_by_source = {source: self.requests.labels(source) for source in LABEL_VALUES["requests"]}
        self.refusals = self._counter("refusals", "Requests that the picker rejected instead of routing.", "reason")
        self.fallbacks = self._counter("fallbacks", "Requests routed without their exact token ids.", "reason")
        self.responses = self._counter("responses", "Routed requests that have ended, by outcome.", "outcome")
        self.ejections = self._counter("ejections", "Times that outlier detection ejected an endpoint.", "cause")
        stages = self._histogram(
            "pick_stage", "Time to tokenize a request (tokens), and to choose its endpoint (choice).", "stage"
        )
        self.tokenize_seconds = stages.labels("tokens")
        self.schedule_seconds = stages.labels("choice")
        self.pick_wait_seconds = self._histogram(
            "pick_wait", "Time from a request reaching the picker until it is routed, without upload and flow control."
        )
        self.hold_seconds = self._histogram("hold", "Time that queued requests waited in the flow control queue.")

        # Prefix cache hits.
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens in routed requests that were accepted.")
        self.saved_tokens = self._counter("saved_tokens", "Prompt tokens of those requests that were cached.")
        self.predicted_tokens = self._counter(
            "predicted_cached_tokens", "Prompt tokens that KV events showed as cached on the chosen endpoint."
        )
        self._engine_queried_tokens = self._counter(
            "observed_prompt_tokens", "Prompt tokens that the engines report looking up in their prefix caches."
        )
        self._engine_cached_tokens = self._counter(
            "observed_cached_tokens", "Prompt tokens that the engines report finding in their prefix caches."
        )
        self.observed_totals = (0.0, 0.0)  # The values of those two counters.
        # This is the share of recent prompt tokens that we expected to be cached. `/state` shows it.
        self.hit_rate = RecentRatio(_REQUESTS_IN_HIT_RATE)

        # Tokenization.
        self.switches = self._counter(
            "token_source_switches", "Times that an API switched to another source of token ids.", "to"
        )
        self.audits = self._counter(
            "token_audits", "Comparisons of the picker's token ids with an engine's, by result.", "result"
        )

        # KV events.
        self.batches = self._counter("event_batches", "KV event batches applied to the index.")
        self.event_errors = self._counter("event_errors", "KV events and batches that could not be decoded.")
        self.gaps = self._counter(
            "event_gaps", "Gaps in KV event streams: filled by a replay or a snapshot, or lost.", "result"
        )
        self.restarts = self._counter("engine_restarts", "Engine restarts that cleared an endpoint's indexed blocks.")
        self.event_lag = self._histogram(
            "event_lag", "Age of the oldest KV event batch in each read, measured from the engine's timestamp."
        )

        # Replication.
        self.snapshots = self._counter("snapshots_loaded", "Index snapshots loaded from Redis.")
        self.sharing_errors = self._counter(
            "sharing_errors", "Values from Redis that were corrupt or written with a different index secret."
        )
        self.sharing_seconds = self._histogram("sharing_lag", "Time for another replica's update to reach this one.")

        # Measuring the gain.
        self.shadow_requests = self._counter("shadow_requests", "Mirrored requests, counted or skipped.", "result")
        self.trace_rows = self._counter("trace_rows", "Rows for --record-trace, written or dropped.", "result")

        # The processes.
        self.worker_restarts = self._counter("worker_restarts", "Worker processes that ended and were replaced.")
        self.loop_lag = self._histogram("event_loop_lag", "How late the event loop runs a timer.")

    def picked(self, route: Route) -> None:
        self._requests_by_source[route.token_source].inc()

    def accepted(self, route: Route) -> None:
        """Count the tokens of a request that its engine has accepted."""
        if route.token_source == "none":
            return  # Its length is only a guess, and it was never looked up.
        self.prompt_tokens.inc(route.tokens)
        self.predicted_tokens.inc(route.cached_tokens)
        self.hit_rate.add(route.expected_tokens, route.tokens)

    def observed(self, queried: float, found: float) -> None:
        """Count the tokens that an engine has looked up, and found, in its prefix cache since the last scrape."""
        self._engine_queried_tokens.inc(queried)
        self._engine_cached_tokens.inc(found)
        self.observed_totals = (self.observed_totals[0] + queried, self.observed_totals[1] + found)

    def record(self, name: str, labels: tuple[str, ...], value: float) -> None:
        """Add a worker's count or observation to the instrument of that name."""
        instrument = self._instruments[name]
        series = instrument.labels(*labels) if labels else instrument
        if isinstance(series, Histogram):
            series.observe(value)
        else:
            series.inc(value)

    def _counter(self, name: str, help_text: str, *labels: str) -> Counter:
        """Register `kvpick_<name>_total`."""
        counter = Counter(f"kvpick_{name}", help_text, labels, registry=self.registry)
        for value in LABEL_VALUES.get(name, ()):
            counter.labels(value)
        self._instruments[name] = counter
        return counter

    def _histogram(self, name: str, help_text: str, *labels: str) -> Histogram:
        """Register `kvpick_<name>_seconds`."""
        histogram = Histogram(
            f"kvpick_{name}_seconds", help_text, labels, buckets=_BUCKET_SECONDS, registry=self.registry
        )
        self._instruments[name] = histogram
        return histogram
