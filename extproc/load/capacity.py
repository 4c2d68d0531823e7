"""How full each endpoint is: the load that we track, corrected by what only the engine's gauges can show.

The tracker is always current, but it knows only the prompts that kvpick routed. The engine's gauges cover everything,
but they are a second old or more, and routing on them directly would send a whole burst to whichever engine looked idle
at the last scrape. So a gauge is never used as the load. Each reading is compared with the tracker at that moment, and
only the difference is kept:

- Requests that the engine counts and we do not have bypassed the picker. They are added to the load, with their memory.
- With no such requests, cache usage beyond the prompts that we know of is generated output. That gives an estimate of
  how much cache one more request will take.
- If requests are waiting in the engine, it is running as many as it can. That gives its limit on concurrent requests,
  so we can tell how many wait there as our own count changes.

If three readings in a row fail to come, the first and last corrections are dropped. So an engine whose /metrics has
stopped answering never stays marked as full.
"""

from dataclasses import dataclass

import numpy as np

from extproc.load.tracker import LoadTracker
from extproc.types import Clock, Endpoint, Floats

_STEP_TOKENS = 8192  # An engine prefills about this much in one step. With more queued, a new prompt has to wait.
_LONG_QUEUE = 5  # An engine with this many waiting requests counts as full.
_STALE_PERIODS = 3
_INITIAL_OUTPUT_TOKENS = 256.0


@dataclass(slots=True)
class PoolLoad:
    """The corrected load. Each array is indexed by endpoint slot."""

    requests: Floats
    tokens: Floats  # The distinct prompt tokens of those requests.
    queued: Floats  # The prompt tokens that are still to be computed.
    attention_pairs: Floats  # The sum, over the queued tokens, of the tokens before each one.
    memory: Floats  # The cache tokens that the requests hold or will need.
    capacity: Floats  # The cache's size in tokens. It is infinite if unknown.
    output: Floats  # The cache tokens that one more request will take beyond its prompt.
    max_running: Floats  # Any more requests than this are queued inside the engine. It is infinite if unknown.

    def pressure(self) -> Floats:
        """How close each endpoint is to its tightest limit. At 1 or more, it cannot begin another request."""
        queues = np.maximum(self.queued / _STEP_TOKENS, (self.requests - self.max_running) / _LONG_QUEUE)
        return np.maximum(queues, self.memory / self.capacity)


class Capacity:
    """Keeps each endpoint's cache size and the corrections from its last gauge reading."""

    def __init__(self, tracker: LoadTracker, clock: Clock) -> None:
        self._tracker = tracker
        self._clock = clock
        self._stale_at: dict[int, float] = {}
        self._cache_tokens = np.zeros(0)
        self._output_tokens = np.zeros(0)
        self._bypass_requests = np.zeros(0)
        self._bypass_tokens = np.zeros(0)
        self._bypass_waiting = np.zeros(0)
        self._max_running = np.zeros(0)

    def add(self, endpoint: Endpoint) -> None:
        slot = endpoint.slot
        growth = (0, max(slot + 1 - len(self._cache_tokens), 0))
        self._cache_tokens = np.pad(self._cache_tokens, growth)
        self._output_tokens = np.pad(self._output_tokens, growth)
        self._bypass_requests = np.pad(self._bypass_requests, growth)
        self._bypass_tokens = np.pad(self._bypass_tokens, growth)
        self._bypass_waiting = np.pad(self._bypass_waiting, growth)
        self._max_running = np.pad(self._max_running, growth)
        self._cache_tokens[slot] = np.inf
        self._output_tokens[slot] = _INITIAL_OUTPUT_TOKENS
        self._drop_corrections(slot)

    def set_cache_size(self, endpoint: Endpoint, tokens: int) -> None:
        self._cache_tokens[endpoint.slot] = tokens

    def observe(
        self, endpoint: Endpoint, running: float, waiting: float, usage: float | None, period: float = 1.0
    ) -> None:
        """Take a reading of the engine's gauges, which are read every `period` seconds.

        `usage` is the share of its cache that running requests hold.
        """
        slot = endpoint.slot
        load = self._tracker[endpoint]
        requests, tokens, queued, _ = self._tracker.totals()[:, slot].tolist()
        capacity = self._cache_tokens[slot]
        output = self._output_tokens[slot]

        # The gauges may still count requests that have just ended, so they are compared with our peak.
        bypassing = max(running + waiting - load.peak_requests, 0)
        load.peak_requests = load.requests

        unexplained_tokens = 0.0
        if usage and capacity < np.inf:
            unexplained_tokens = max(min(usage, 1) * capacity - (tokens - queued), 0)
        if unexplained_tokens and requests and running and not bypassing:
            output += 0.3 * (min(unexplained_tokens / running, capacity / 4) - output)

        self._output_tokens[slot] = output
        self._bypass_requests[slot] = bypassing
        self._bypass_tokens[slot] = max(unexplained_tokens - output * requests, 0) if bypassing else 0
        self._bypass_waiting[slot] = min(bypassing, waiting)
        self._max_running[slot] = bypassing + requests - waiting if waiting else np.inf
        self._stale_at[slot] = self._clock() + _STALE_PERIODS * period

    def expire(self) -> None:
        now = self._clock()
        for slot, stale_at in list(self._stale_at.items()):
            if now > stale_at:
                self._drop_corrections(slot)

    def load(self) -> PoolLoad:
        tracked_requests, tracked_tokens, tracked_queued, attention_pairs = self._tracker.totals()
        tokens = tracked_tokens + self._bypass_tokens
        return PoolLoad(
            requests=tracked_requests + self._bypass_requests,
            tokens=tokens,
            queued=tracked_queued + self._bypass_waiting * self._tracker.typical_prefill,
            attention_pairs=attention_pairs,
            memory=tokens + tracked_requests * self._output_tokens,
            capacity=self._cache_tokens,
            output=self._output_tokens,
            max_running=self._max_running,
        )

    def unseen_progress(self) -> Floats:
        """Events come only when a step ends. An engine that is silent for longer than a step may be stuck."""
        return np.minimum(self._tracker.unseen_progress(), _STEP_TOKENS)

    def _drop_corrections(self, slot: int) -> None:
        self._bypass_requests[slot] = 0
        self._bypass_tokens[slot] = 0
        self._bypass_waiting[slot] = 0
        self._max_running[slot] = np.inf
        self._stale_at.pop(slot, None)
