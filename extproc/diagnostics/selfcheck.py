"""Checks that cache-aware routing really works. When it does not, every request still succeeds and nobody notices.

Each check rests on evidence from real traffic, so an idle endpoint is never taken for a broken one.
"""

from collections import deque

from extproc.diagnostics.exactness import UNKNOWN_GROUP, layout_problems
from extproc.index.decoding import MAX_BATCH_BLOCKS, MAX_BATCH_BYTES, MAX_BATCH_RUNS
from extproc.index.prefix_index import Index
from extproc.load.accuracy import Tally
from extproc.load.outliers import OutlierDetector
from extproc.load.tracker import LoadTracker
from extproc.scheduling.pool import Pool
from extproc.scheduling.reservations import GatewayFaults
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import Clock, Endpoint

_RECENT_SECONDS = 60.0
_SILENT_PROMPTS = 3
_UNMATCHED_PROMPTS = 6
_WINDOW_REQUESTS = 20
_TOLERANCE = 0.2  # Expected and observed hits may differ by this share of all prompt tokens.
_HITS_FOR_STEADY_ERROR = 8
_STEADY_ERROR_MARGIN = 0.25
_LAG_SECONDS = 0.1
_LAG_SAMPLES = 10
_NAMES = ("endpoints", "events", "event-format", "event-gaps", "predictions", "index-memory", "event-loop")

_EJECTED = "so it is ejected and gets only a trial request now and then. See the engine's log."
_OUT_OF_SERVICE = {
    "errors": f"fails more requests than the other endpoints, {_EJECTED}",
    "silence": f"leaves requests unanswered and shows no sign of work, {_EJECTED}",
    "resets": f"has more of its streams cut than the other endpoints, {_EJECTED}",
    "unreachable": "has stopped answering, so it is ejected until it answers again. See the engine's log.",
    "starting": "has not answered yet, so it gets no requests while another endpoint can take them.",
}
_ALL_FAILING = "fails its requests, and so does every other endpoint, so none is ejected. See the engine's log."
_STUCK = "has kept a request waiting for ten seconds with no sign of work. One request may be at fault, so it stays."
_UNREAD_BODY = (
    "The gateway asks for an endpoint before it sends the request's body, so prompts are not read and models are not "
    "rewritten. Set its ext-proc request body mode to FULL_DUPLEX_STREAMED or BUFFERED."
)
_FOREIGN = (
    "The gateway served a request from an endpoint outside this pool, and not from the one that we named. Check that "
    "each route rule that asks this picker leads only to this InferencePool."
)
_UNDECODABLE = "Some of its KV events cannot be decoded, so the index may be wrong. Upgrade kvpick to match the engine."
_OVER_LIMIT = (
    f"A batch of its KV events was dropped, because it is over kvpick's limit of {MAX_BATCH_BYTES // 2**20} MiB, "
    f"{MAX_BATCH_BLOCKS:,} blocks or {MAX_BATCH_RUNS:,} separate events. Blocks from before then are only a guess."
)
_LOST = "KV events were lost, so blocks from before then are only a guess. Give the engine a replay_endpoint."
_UNMATCHED = (
    "Its KV events do not match the prompts that we send, so it is routed by history. Check that --tokenizer and "
    "--chat-template are the engine's, and that the event port is this engine's own."
)
_TINY_BLOCKS = "Its blocks have one token, which takes 16 times the memory here. Start SGLang with --page-size 16."
_ONE_BLOCK_OFF = "Its cache hits are steadily one block {} than we predict. Try --speculative-block-drop={}."
_INDEX_FULL = "The index is full, so its oldest entries are dropped and hits are missed. Raise --max-index-memory."
_LOOP_LAGS = "This replica is short of CPU, which delays every request. Add --workers, and give each a whole core."


class SelfCheck:
    """Reads the counters that the other parts keep, and reports each check."""

    def __init__(
        self,
        pool: Pool,
        index: Index,
        tracker: LoadTracker,
        outliers: OutlierDetector,
        gateway_faults: GatewayFaults,
        metrics: Metrics,
        checks: Checks,
        clock: Clock,
    ) -> None:
        self._pool = pool
        self._index = index
        self._tracker = tracker
        self._outliers = outliers
        self._gateway_faults = gateway_faults
        self._metrics = metrics
        self._checks = checks
        self._clock = clock
        self._lags: deque[float] = deque([0.0] * _LAG_SAMPLES, _LAG_SAMPLES)
        self._dropped = 0
        self._dropped_at: float | None = None
        for name in _NAMES:
            checks.report(name, None)

    def run(self, loop_lag: float) -> None:
        """Call this about once a second, with how many seconds late the call is."""
        faults = self._gateway_faults
        self._checks.report("body-mode", _UNREAD_BODY if self._recent(faults.unread_body_at) else None)
        self._checks.report("served-endpoint", _FOREIGN if self._recent(faults.foreign_endpoint_at) else None)
        for endpoint in self._pool:
            self._check_health(endpoint)
            self._check_events(endpoint)
            self._check_layout(endpoint)
            self._check_predictions(endpoint)
        self._check_index()
        self._check_event_loop(loop_lag)

    def _check_health(self, endpoint: Endpoint) -> None:
        cause = self._outliers.cause(endpoint)
        problem = _OUT_OF_SERVICE[cause] if cause else _ALL_FAILING if self._outliers.all_failing else None
        hint = cause == "starting"
        if not problem and self._outliers.is_stuck(endpoint):
            problem = _STUCK
            hint = True
        detail = problem and f"{endpoint.spec.name or 'It'} {problem}"
        self._checks.report("endpoints", detail, endpoint.id, hint)

    def _check_layout(self, endpoint: Endpoint) -> None:
        layout = self._index[endpoint].layout
        problems = list(layout_problems(endpoint, layout))
        if layout.unit == 1:
            problems.append(_TINY_BLOCKS)
        self._checks.report("cache-layout", " ".join(problems) or None, endpoint.id, hint=UNKNOWN_GROUP not in problems)

    def _check_index(self) -> None:
        sizes = sorted({self._index[each].block_size for each in self._pool if self._index[each].known_blocks})
        mixed = f"The engines have blocks of {sizes} tokens. Each is matched at its own size. Check that this is meant."
        self._checks.report("block-size", mixed if len(sizes) > 1 else None, hint=True)
        if self._dropped != self._index.dropped:
            self._dropped = self._index.dropped
            self._dropped_at = self._clock()
        self._checks.report("index-memory", _INDEX_FULL if self._recent(self._dropped_at) else None)

    def _check_event_loop(self, lag: float) -> None:
        self._lags.append(lag)
        self._metrics.loop_lag.observe(max(lag, 0))
        lagging = sum(each > _LAG_SECONDS for each in self._lags) > _LAG_SAMPLES / 2
        self._checks.report("event-loop", _LOOP_LAGS if lagging else None)

    def _check_events(self, endpoint: Endpoint) -> None:
        status = endpoint.events
        coverage = self._tracker[endpoint].coverage
        if status.connected:
            # An engine that was warm before we started may already hold prompts that are new to us, and then rightly
            # sends no event. So silence counts only if its own counters show that it computed them.
            computed = coverage.computed_since_stored
            really_computed = computed is None or computed > coverage.silent_tokens / 2
            silent = coverage.silent >= _SILENT_PROMPTS and really_computed
        else:
            silent = coverage.silent > 0
        address = endpoint.id
        self._checks.report("events", _why_silent(endpoint) if silent else None, address)
        undecodable = _OVER_LIMIT if status.over_limit else _UNDECODABLE
        self._checks.report("event-format", undecodable if self._recent(status.undecodable_at) else None, address)
        self._checks.report("event-gaps", _LOST if self._recent(status.lost_at) else None, address)
        self._checks.report("token-ids", _UNMATCHED if coverage.unmatched >= _UNMATCHED_PROMPTS else None, address)

    def _check_predictions(self, endpoint: Endpoint) -> None:
        """Compare with `usage` if responses show it to us, and otherwise with the engine's counters."""
        window = self._tracker[endpoint].predictions
        reported = window.reported
        routed = window.routed
        if reported.requests >= _WINDOW_REQUESTS:
            self._compare(endpoint, reported, reported.found, same_requests=True)
            window.restart()
        elif routed.requests >= max(_WINDOW_REQUESTS, 4 * reported.requests) and window.queried_tokens:
            # The counters also cover traffic that bypasses us, so they can be compared only if there is little of it.
            if 0.8 < window.queried_tokens / routed.tokens < 1.25:
                found = window.hit_tokens * routed.tokens / window.queried_tokens
                if abs(found - routed.expected) > _TOLERANCE * routed.tokens:
                    # The counters lag behind our requests, so a difference must last until the window has doubled.
                    window.differed_at = window.differed_at or routed.requests
                    if routed.requests < 2 * window.differed_at:
                        return
                self._compare(endpoint, routed, found, same_requests=window.queried_tokens == routed.tokens)
            window.restart()

    def _compare(self, endpoint: Endpoint, tally: Tally, found: float, same_requests: bool) -> None:
        tokens = tally.tokens
        expected = tally.expected
        figures = (
            f"We expected {expected / tokens:.0%} of its prompt tokens to be cached, and it found {found / tokens:.0%}."
        )
        # An engine may rightly find more than we expected if we have missed some of its events.
        have_all_events = endpoint.events.complete and self._tracker[endpoint].coverage.reliable
        problem = None
        if expected - found > _TOLERANCE * tokens:
            problem = (
                f"{figures} Check that its prefix caching is on. The doctor shows what we know of its cache's layout."
            )
        elif found - expected > _TOLERANCE * tokens and have_all_events:
            problem = f"{figures} Check that --tokenizer and --chat-template are the engine's."
        elif same_requests and have_all_events and tally.hits >= _HITS_FOR_STEADY_ERROR:
            blocks_off = (expected - found) / tally.hits / self._index[endpoint].layout.alignment
            if abs(abs(blocks_off) - 1) <= _STEADY_ERROR_MARGIN:
                problem = _ONE_BLOCK_OFF.format(*(("shorter", "true") if blocks_off > 0 else ("longer", "false")))
        self._checks.report("predictions", problem, endpoint.id)

    def _recent(self, when: float | None) -> bool:
        return when is not None and self._clock() - when < _RECENT_SECONDS


def _why_silent(endpoint: Endpoint) -> str:
    effect = "It gets traffic and no KV events come back, so it is routed by history."
    if endpoint.metrics.prefix_caching is False:
        return f"{effect} Its prefix caching is off: start it with --enable-prefix-caching."
    if endpoint.events.address is None:
        return f"{effect} It publishes none: start it with --kv-events-config."
    if not endpoint.events.connected:
        return f"{effect} Nothing answers on its event port: check its --kv-events-config, and --kv-events-port."
    return f"{effect} Its event port is open but silent: check that the port is this engine's own."
