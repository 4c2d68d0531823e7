"""Checks that cache-aware routing really works, since when it does not, every request still succeeds.

Each check rests on evidence that traffic has produced, so an idle endpoint is never taken for a broken one.
"""

from collections import deque

from extproc.fleet import Fleet
from extproc.load.endpoint import EndpointLoad, Tally
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint

_RECENT_SECONDS = 60.0
_SILENT_PROMPTS = 3
_UNMATCHED_PROMPTS = 6
_WINDOW_REQUESTS = 20
_TOLERANCE = 0.2  # Of all prompt tokens.
_LAG_SECONDS, _LAG_SAMPLES = 0.1, 10
_NAMES = ("endpoints", "events", "event-format", "event-gaps", "predictions", "index-memory", "event-loop")


class SelfCheck:
    def __init__(self, fleet: Fleet, metrics: Metrics, checks: Checks) -> None:
        self._fleet, self._metrics, self._checks = fleet, metrics, checks
        self._lags: deque[float] = deque([0.0] * _LAG_SAMPLES, _LAG_SAMPLES)
        self._dropped = 0
        self._dropped_at: float | None = None
        for name in _NAMES:
            checks.report(name, None)

    def run(self, loop_lag: float) -> None:
        """To be called about once a second, with how late that call is."""
        failing = set(self._fleet.failures.failing())
        for endpoint in self._fleet.pool:
            benched = (
                "Its requests fail, so it gets only one now and then. See its log." if endpoint in failing else None
            )
            self._checks.report(
                "endpoints", benched, endpoint.address, only_a_hint=len(failing) < len(self._fleet.pool)
            )
            self._check_events(endpoint, self._fleet.ledger[endpoint])
            self._check_predictions(endpoint, self._fleet.ledger[endpoint])

        index = self._fleet.index
        sizes = sorted({index[endpoint].block_size for endpoint in self._fleet.pool if index[endpoint].blocks})
        mixed = f"The engines have blocks of {sizes} tokens. Each is matched at its own size; see that this is meant."
        self._checks.report("block-size", mixed if len(sizes) > 1 else None, only_a_hint=True)

        if self._dropped != self._fleet.index.dropped:
            self._dropped, self._dropped_at = self._fleet.index.dropped, self._fleet.clock()
        full = "The index is full, so its oldest entries are dropped and hits are missed. Raise --max-index-memory."
        self._checks.report("index-memory", full if self._recent(self._dropped_at) else None)

        self._lags.append(loop_lag)
        self._metrics.loop_lag.observe(max(loop_lag, 0))
        lagging = sum(lag > _LAG_SECONDS for lag in self._lags) > _LAG_SAMPLES / 2
        behind = "This replica is short of CPU, which delays every request. Add replicas, and give each a whole core."
        self._checks.report("event-loop", behind if lagging else None)

    def _recent(self, when: float | None) -> bool:
        return when is not None and self._fleet.clock() - when < _RECENT_SECONDS

    def _check_events(self, endpoint: Endpoint, account: EndpointLoad) -> None:
        facts, report, address = endpoint.facts, self._checks.report, endpoint.address
        # An engine that was warm before our time may already hold what is new to us, and then has nothing to say.
        had_news = facts.computed is None or facts.computed > account.unannounced / 2
        silent = (account.silent >= _SILENT_PROMPTS and had_news) if facts.publishes else account.silent > 0
        report("events", _why_silent(endpoint) if silent else None, address)
        unreadable = (
            "Some of its events cannot be decoded, so the index may be wrong. Upgrade kvpick to match the engine."
        )
        report("event-format", unreadable if self._recent(facts.garbled_at) else None, address)
        lost = "Events were lost, so earlier blocks are now only a guess. Give the engine a replay_endpoint."
        report("event-gaps", lost if self._recent(facts.lost_at) else None, address)
        unmatched = (
            "Its events do not match the prompts that we send, so routing rests on history. See that --tokenizer and "
            "--chat-template are the engine's, and that the event port is this engine's own."
        )
        report("token-ids", unmatched if account.unmatched >= _UNMATCHED_PROMPTS else None, address)

    def _check_predictions(self, endpoint: Endpoint, account: EndpointLoad) -> None:
        """By `usage` where responses pass through us, and otherwise by the engine's counters."""
        facts, booked = endpoint.facts, account.booked
        if account.reported.requests >= _WINDOW_REQUESTS:
            prompt, expected, found = account.reported.tokens, account.reported.expected, account.reported.found
            comparable = True
        elif booked.requests >= max(_WINDOW_REQUESTS, 4 * account.reported.requests) and facts.queried:
            prompt, expected, found = booked.tokens, booked.expected, facts.hit * booked.tokens / facts.queried
            # The counters also cover traffic that bypasses us, so they compare only when there is little of it.
            comparable = 0.8 < facts.queried / prompt < 1.25
            if comparable and abs(found - expected) > _TOLERANCE * prompt:
                # They also lag behind our bookings, so a difference must still show when the window has doubled.
                account.differed_at = account.differed_at or booked.requests
                if booked.requests < 2 * account.differed_at:
                    return
        else:
            return
        account.booked, account.reported, account.differed_at = Tally(), Tally(), 0
        facts.queried = facts.hit = 0
        if comparable:
            self._compare(endpoint, account, prompt, expected, found)

    def _compare(self, endpoint: Endpoint, account: EndpointLoad, prompt: float, expected: float, found: float) -> None:
        problem = None
        figures = (
            f"We expected {expected / prompt:.0%} of its prompt tokens to be cached, and it found {found / prompt:.0%}."
        )
        if expected - found > _TOLERANCE * prompt:
            problem = f"{figures} See that prefix caching is on, and that the model has full attention in every layer."
        elif found - expected > _TOLERANCE * prompt and endpoint.facts.whole and account.heard:
            problem = f"{figures} See that --tokenizer and --chat-template are the engine's."
        self._checks.report("predictions", problem, endpoint.address)


def _why_silent(endpoint: Endpoint) -> str:
    facts, cause = endpoint.facts, "It gets traffic and no KV events come back, so it is routed by history."
    if facts.prefix_caching is False:
        return f"{cause} Its prefix caching is off: start it with --enable-prefix-caching."
    if facts.events_address is None:
        return f"{cause} It publishes none: start it with --kv-events-config."
    if not facts.publishes:
        return f"{cause} Nothing answers on its event port: see to its --kv-events-config, and to --kv-events-port."
    return f"{cause} Its event port is open but silent: see that the port is this engine's own."
