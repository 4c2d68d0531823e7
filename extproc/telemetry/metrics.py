"""Prometheus instruments. No label takes its value from a client, so the number of series is bounded by the pool."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics

from extproc.telemetry.ratio import RecentRatio
from extproc.types import Route, TokenSource

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
# Each series starts at zero, or `rate` would miss the first time that a rare thing happens.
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
        *("other-path", "invalid-body", "too-large", "stored-history", "slow-body", "buffer-full", "deadline", "error"),
        *("no-tokenizer", "no-template", "request-template", "template-error", "template-limit"),
        *("engine-unavailable", "engine-refused"),
    ),
    "responses": ("done", "unseen", "aborted", "rejected", "failed"),
    "token_source_switches": ("local", "engine", "approximate"),
    "token_audits": ("agree", "differ"),
    "event_gaps": ("replayed", "snapshot", "lost"),
}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.hit_rate = RecentRatio(500)
        self.requests = self._counter("requests", "Requests routed, by where their tokens came from.", "token_source")
        self.refusals = self._counter("refusals", "Requests that the picker answered itself.", "reason")
        self.fallbacks = self._counter("fallbacks", "Requests routed without their exact tokens.", "reason")
        self.responses = self._counter("responses", "Routed requests, by how they ended.", "outcome")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens routed.")
        self.predicted_tokens = self._counter("predicted_cached_tokens", "Prompt tokens that events showed as cached.")
        self._queried = self._counter(
            "observed_prompt_tokens", "Prompt tokens that the engines looked up, by their count."
        )
        self._found = self._counter("observed_cached_tokens", "Prompt tokens that they found cached: the tokens saved.")
        self.switches = self._counter("token_source_switches", "Changes of an API's source of token ids.", "to")
        self.audits = self._counter("token_audits", "Comparisons of our token ids with an engine's.", "result")
        self.batches = self._counter("event_batches", "KV event batches applied.")
        self.event_errors = self._counter("event_errors", "KV events and batches that could not be decoded.")
        self.gaps = self._counter("event_gaps", "Gaps in an event stream, by how they ended.", "result")
        self.restarts = self._counter("engine_restarts", "Engine restarts that emptied an endpoint's index.")
        self.snapshots = self._counter("snapshots_loaded", "Snapshots taken over from Redis.")
        self.sharing_errors = self._counter("sharing_errors", "Values from Redis that were damaged or not ours.")
        stages = self._seconds("pick_stage", "Time to get a request's tokens, and to choose and book.", "stage")
        self.reading, self.choosing = stages.labels("tokens"), stages.labels("choice")
        self.hold_seconds = self._seconds("hold", "How long held requests waited for their place.")
        self.loop_lag = self._seconds("event_loop_lag", "How late the event loop runs a timer.")
        self.event_lag = self._seconds("event_lag", "Age of the oldest event batch in each read, by its own stamp.")
        self.sharing_seconds = self._seconds("sharing_lag", "Time for another replica's news to reach this one.")

    def picked(self, route: Route) -> None:
        self.requests.labels(route.token_source).inc()
        self.prompt_tokens.inc(route.tokens)
        self.predicted_tokens.inc(route.cached_tokens)
        self.hit_rate.add(route.expected_tokens, route.tokens)

    def observed(self, queried: float, found: float) -> None:
        self._queried.inc(queried)
        self._found.inc(found)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        counter = Counter(f"kvpick_{name}", meaning, labels, registry=self.registry)
        for value in LABEL_VALUES.get(name, ()):
            counter.labels(value)
        return counter

    def _seconds(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(f"kvpick_{name}_seconds", meaning, labels, buckets=_SECONDS, registry=self.registry)
