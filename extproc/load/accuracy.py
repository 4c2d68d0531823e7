"""Counts, for one endpoint, how well its KV events and its cache hits match what we expected of the prompts sent."""

from dataclasses import dataclass

from extproc.types import Endpoint

_UNRELIABLE_AFTER = 3  # After this many prompts in a row go unconfirmed, events no longer count prefill down.


class EventCoverage:
    """Notices when an engine computes new prompts and its events do not announce their blocks.

    A prompt is *silent* if no block at all was stored while it ran, which points to a wrong event port. It is
    *unmatched* if blocks were stored but not its own, which points to a wrong tokenizer.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.silent = 0
        self.silent_tokens = 0  # The uncached tokens of the silent prompts.
        self.unmatched = 0
        self.stored_at: float | None = None
        self._computed_when_stored = 0.0

    @property
    def reliable(self) -> bool:
        """Whether we can count on events to report this endpoint's prefill progress."""
        return self._endpoint.events.connected and self.silent + self.unmatched < _UNRELIABLE_AFTER

    @property
    def computed_since_stored(self) -> float | None:
        """Prompt tokens that the engine's counters show it computed after its last event. None if it has none."""
        computed = self._endpoint.metrics.computed_tokens
        return None if computed is None else computed - self._computed_when_stored

    def blocks_stored(self, now: float) -> None:
        self.silent = 0
        self.silent_tokens = 0
        self.stored_at = now
        self._computed_when_stored = self._endpoint.metrics.computed_tokens or 0

    def prompt_confirmed(self) -> None:
        self.unmatched = 0

    def prompt_unconfirmed(self, routed_at: float, new_tokens: int, exact: bool) -> None:
        if self.stored_at is None or self.stored_at < routed_at:
            self.silent += 1
            self.silent_tokens += new_tokens
        elif exact:
            self.unmatched += 1


@dataclass(slots=True)
class Tally:
    """The prompt tokens of some requests: all of them, those we expected to be cached, and those the engine found."""

    requests: int = 0
    hits: int = 0  # The requests for which we expected any.
    tokens: float = 0
    expected: float = 0
    found: float = 0

    def add(self, tokens: float, expected: float, found: float = 0) -> None:
        self.requests += 1
        self.hits += expected > 0
        self.tokens += tokens
        self.expected += expected
        self.found += found


class PredictionWindow:
    """Expected and observed cache hits since the `predictions` check last compared them."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._metrics = endpoint.metrics
        self.restart()

    def restart(self) -> None:
        self.routed = Tally()  # This has every request, without what the engine found.
        self.reported = Tally()  # This has the requests whose response gave its cached tokens.
        self.differed_at = 0  # The number of routed requests when the engine's counters first disagreed.
        self._queried_before = self._metrics.queried_tokens
        self._hit_before = self._metrics.hit_tokens

    @property
    def queried_tokens(self) -> float:
        return self._metrics.queried_tokens - self._queried_before

    @property
    def hit_tokens(self) -> float:
        return self._metrics.hit_tokens - self._hit_before
