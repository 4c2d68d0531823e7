"""The requests in flight on every endpoint. Each is added as it is routed, and released exactly once.

The tracker also covers the time between routing a prompt and its KV events. Blocks that no event has confirmed yet
count as cached on their endpoint, until two seconds after the request ends well. If they are unconfirmed even then,
they move to the index as routing history.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from extproc.index.prefix_index import Index
from extproc.load.endpoint import EndpointLoad, InFlightPrompt
from extproc.load.pending import PendingPrefixes
from extproc.types import (
    TYPICAL_OUTPUT_TOKENS,
    BlockKeys,
    Clock,
    Endpoint,
    Floats,
    Outcome,
    Overlap,
    RequestKeys,
    Words,
)

_EVENT_GRACE_SECONDS = 2.0  # An ended request's events get this long to arrive.
# Estimating prefill visits every endpoint that needs it, so the more there are, the less often it is done.
_ESTIMATE_SECONDS_PER_ENDPOINT = 0.0001
_SHORTEST_PREFILL_SECONDS = 1.0  # A prefiller that has the whole prompt cached still has to send it to the decoder.
_SECONDS_PER_OUTPUT_TOKEN = 0.02
_MAX_PROMPTS = 16  # Prompts are compared in pairs, so the rest of a larger batch is tracked by its length alone.
_QUEUED = 2  # This is the row of `totals` that has the queued tokens.
_MEASURABLE_TOKENS = 512  # Below this, time to first token says more about overheads than about the prefill rate.


@dataclass(slots=True, eq=False)
class InFlightRequest:
    """One request on one endpoint. A request with a separate prefill endpoint has two of these."""

    id: int
    own: bool  # It is False if another replica routed the request.
    endpoint: Endpoint
    prompts: list[InFlightPrompt]
    routed_at: float
    tokens_ahead: float  # The prompt tokens to compute before its first token, its own included.
    tokens: int
    expected: float  # How many of those tokens we expected to be cached.
    session: int | None
    exact: bool  # Whether `tokens` was counted, and not guessed from bytes. A guess must not teach a rate.
    started: bool = False  # Whether its first token has come.
    outcome: Outcome | None = None


class LoadTracker:
    """Holds an `EndpointLoad` for each endpoint, and their totals in one array so that scoring needs no loop."""

    def __init__(self, index: Index, clock: Clock) -> None:
        self._index = index
        self._clock = clock
        self._loads: dict[Endpoint, EndpointLoad] = {}
        self._estimated: set[EndpointLoad] = set()
        self._next_estimate = clock()
        self._totals = np.zeros((4, 0))
        self._pace = np.zeros((2, 0))  # When each endpoint's queue last moved, and its prefill rate.
        self._pending = PendingPrefixes(index)
        self._ended: deque[tuple[float, InFlightPrompt, Outcome]] = deque()  # Each waits for events until its time.
        self._prefill_only: dict[InFlightPrompt, InFlightRequest] = {}
        self._ids = count()
        self.revision = 0  # It rises with every change of load.
        self.typical_prefill = 1000.0  # A moving average of the uncached tokens of a request.
        # This is called when a request of our own is routed, gets its first token or ends, to tell other replicas.
        self.on_change: Callable[[InFlightRequest], None] | None = None

    def __getitem__(self, endpoint: Endpoint) -> EndpointLoad:
        return self._loads[endpoint]

    def add(self, endpoint: Endpoint) -> None:
        growth = ((0, 0), (0, max(endpoint.slot + 1 - self._totals.shape[1], 0)))
        self._totals = np.pad(self._totals, growth)
        self._pace = np.pad(self._pace, growth)
        self._loads[endpoint] = EndpointLoad(endpoint, self._clock())
        self._update_totals(self._loads[endpoint])

    def remove(self, endpoint: Endpoint) -> None:
        load = self._loads.pop(endpoint)
        self._estimated.discard(load)
        for prompt in list(load.unconfirmed):
            self._stop_waiting(load, prompt)

    def totals(self) -> Floats:
        """A column for each slot. The rows are requests, distinct prompt tokens, queued tokens and attention pairs."""
        if self._estimated and (now := self._clock()) >= self._next_estimate:
            self._next_estimate = now + _ESTIMATE_SECONDS_PER_ENDPOINT * len(self._estimated)
            for load in list(self._estimated):
                load.estimate_progress(now)
                self._update_totals(load)
        return self._totals

    def unseen_progress(self) -> Floats:
        """For each slot, the tokens that the engine has probably prefilled since we last saw its queue move."""
        tokens: Floats = (self._clock() - self._pace[0]) * self._pace[1]
        return tokens

    def add_pending_overlap(self, keys: RequestKeys, overlap: Overlap) -> None:
        """Raise `expected` to what the prompts in flight will have put in each endpoint's cache."""
        for row in range(min(len(keys.sequences), _MAX_PROMPTS)):
            by_slot = overlap.expected[row]
            computed_once = None if overlap.computed_once is None else overlap.computed_once[row]
            before = None if computed_once is None else computed_once.copy()
            for waiting, tokens, is_whole in self._pending.shared(keys, row):
                slots = np.fromiter(waiting, np.intp, len(waiting))
                if computed_once is not None and before is not None:
                    computed_once[slots] = np.maximum(computed_once[slots], tokens)
                    if not is_whole:
                        # Such an engine can resume where a prompt ended, or where a second one has branched off.
                        slots = slots[(before[slots] >= tokens) | (np.fromiter(waiting.values(), int) > 1)]
                by_slot[slots] = np.maximum(by_slot[slots], tokens)

    def unshared_tokens(self, endpoint: Endpoint, keys: RequestKeys) -> int:
        """The cache tokens that a request would newly occupy, since blocks that running requests hold are shared."""
        prompts = self._index.block_keys(keys, self._index[endpoint].block_size)[:_MAX_PROMPTS]
        return keys.length - sum(map(self._loads[endpoint].shared, prompts))

    def prompts_for(self, endpoint: Endpoint, keys: RequestKeys, overlap: Overlap) -> list[InFlightPrompt]:
        """The prompts to pass to `reserve` for a request that goes to this endpoint."""
        slot = endpoint.slot
        size = self._index[endpoint].block_size
        prompts = []
        for row, blocks in enumerate(self._index.block_keys(keys, size)[:_MAX_PROMPTS]):
            confirmed = int(overlap.cached[row, slot]) // size
            prompts.append(InFlightPrompt(endpoint, blocks, keys.exact, confirmed, float(overlap.expected[row, slot])))
        rest = keys.length - sum(prompt.blocks.tokens for prompt in prompts)
        if rest:
            # One prompt with no keys stands for a body that was not tokenized, or for the rest of a large batch.
            keyless = BlockKeys(np.empty((0, 2), np.uint64), size, rest)
            done = float(overlap.expected[_MAX_PROMPTS:, slot].sum())
            prompts.append(InFlightPrompt(endpoint, keyless, False, 0, done))
        return prompts

    def reserve(
        self, endpoint: Endpoint, prompts: Sequence[InFlightPrompt], own: bool = True, session: int | None = None
    ) -> InFlightRequest:
        load = self._loads[endpoint]
        now = self._clock()
        tokens = 0
        expected = 0.0
        for prompt in prompts:
            tokens += prompt.blocks.tokens
            expected += prompt.done
            load.add(prompt, now)
            if prompt.confirmed < len(prompt.blocks.keys):
                load.unconfirmed[prompt] = None
                self._pending.update(prompt)
        load.requests += 1
        load.peak_requests = max(load.peak_requests, load.requests)
        # Tokens that were never looked up have no prediction, so they must not count as a wrong one.
        if all(prompt.exact or len(prompt.blocks.keys) for prompt in prompts):
            load.predictions.routed.add(tokens, expected)
        exact = bool(prompts) and all(prompt.exact for prompt in prompts)
        if exact:
            self.typical_prefill += 0.02 * (tokens - expected - self.typical_prefill)
        self._update_totals(load)
        ahead, _ = load.remaining_prefill()
        exact = exact and all(prompt.exact for prompt in load.prefilling)
        request = InFlightRequest(
            next(self._ids), own, endpoint, list(prompts), now, ahead, tokens, expected, session, exact
        )
        self._notify(request)
        return request

    def release_when_prefilled(self, request: InFlightRequest) -> None:
        """This is for a prefiller. A response that is not streamed shows nothing until decoding has ended too."""
        self._prefill_only.update(dict.fromkeys(request.prompts, request))

    def release_prefilled(self) -> None:
        """Release the prefillers' requests whose end no event will show. Call this about once a second."""
        self.totals()
        for request in set(self._prefill_only.values()):
            if self._clock() - request.routed_at >= _SHORTEST_PREFILL_SECONDS:
                self._release_if_prefilled(request)

    def expected_seconds(self, request: InFlightRequest, output_tokens: int) -> float:
        """A guess of how long a request will run. `output_tokens` is its max_tokens, or 0."""
        output = min(output_tokens or TYPICAL_OUTPUT_TOKENS, TYPICAL_OUTPUT_TOKENS)
        return request.tokens_ahead / self._loads[request.endpoint].prefill_rate + output * _SECONDS_PER_OUTPUT_TOKEN

    def confirm(self, endpoint: Endpoint, stored: Words, block_size: int) -> None:
        """Take the keys of blocks that the endpoint's engine has just stored."""
        if not len(stored):
            return
        load = self._loads[endpoint]
        load.coverage.blocks_stored(self._clock())
        if load.unconfirmed:
            queued_before = self._totals.item(_QUEUED, endpoint.slot)
            seconds = self._clock() - self._pace.item(0, endpoint.slot)
            for prompt in load.confirm(set(stored.tolist()), block_size, self._index[endpoint].layout.is_plain):
                self._stop_waiting(load, prompt)
                if request := self._prefill_only.get(prompt):
                    self._release_if_prefilled(request)
            for prompt in load.unconfirmed:
                self._pending.update(prompt)
            self._update_totals(load)
            # Many gateways show us no first token, so events teach the rate too.
            computed = queued_before - self._totals.item(_QUEUED, endpoint.slot)
            if computed >= _MEASURABLE_TOKENS and seconds > 0:
                load.prefill_rate = 1 / (0.8 / load.prefill_rate + 0.2 * seconds / computed)

    def first_token(self, request: InFlightRequest) -> None:
        """The request's prefill is over, and its time tells us the endpoint's prefill rate."""
        load = self._loads.get(request.endpoint)
        if request.started or request.outcome or not load:
            return
        request.started = True
        # If events have confirmed the whole prompt, our load and the other replicas' already show that.
        if any(prompt in load.prefilling for prompt in request.prompts):
            self._notify(request)
            load.prefilling = [prompt for prompt in load.prefilling if prompt not in request.prompts]
            self._update_totals(load)
        if rate := self._measured_rate(request):
            load.prefill_rate += 0.2 * (rate - load.prefill_rate)

    def release(self, request: InFlightRequest, outcome: Outcome) -> None:
        if request.outcome:
            return
        request.outcome = outcome
        self._notify(request)
        if self._prefill_only:
            for prompt in request.prompts:
                self._prefill_only.pop(prompt, None)
        load = self._loads.get(request.endpoint)
        if not load:
            return
        if outcome is Outcome.DONE:
            # The whole request took longer than its prefill, so the true rate is at least this one.
            load.prefill_rate = max(load.prefill_rate, self._measured_rate(request))
        load.requests -= 1
        computed = outcome in (Outcome.DONE, Outcome.UNSEEN)
        for prompt in request.prompts:
            load.remove(prompt, computed)
            if not computed:
                self._stop_waiting(load, prompt)
            elif prompt in load.unconfirmed:
                self._ended.append((self._clock() + _EVENT_GRACE_SECONDS, prompt, outcome))
        self._update_totals(load)

    def cache_cleared(self, endpoint: Endpoint) -> None:
        """The engine emptied its cache, so the blocks of requests that have ended are gone too."""
        for _, prompt, _ in self._ended:
            if prompt.endpoint is endpoint:
                self._stop_waiting(self._loads[endpoint], prompt)

    def expire(self, everything: bool = False, slack: float = 0) -> None:
        """Move ended prompts whose events never came to routing history.

        History writes are cheaper in batches, so nothing moves until the oldest prompt is `slack` seconds overdue.
        """
        now = self._clock() + _EVENT_GRACE_SECONDS * everything
        if self._ended and self._ended[0][0] > now - slack:
            return
        history: dict[Endpoint, list[Words]] = {}
        while self._ended and self._ended[0][0] <= now:
            _, prompt, outcome = self._ended.popleft()
            load = self._loads.get(prompt.endpoint)
            if not load or prompt not in load.unconfirmed:
                continue
            self._stop_waiting(load, prompt)
            # If we did not see the stream end, and an engine with working events never stored these blocks, we assume
            # that the request was cancelled.
            if outcome is Outcome.DONE or not (prompt.exact and load.coverage.reliable):
                history.setdefault(prompt.endpoint, []).append(prompt.blocks.array()[prompt.confirmed :])
            # A prompt with under two new blocks may rightly cause no event.
            if prompt.new_tokens >= 2 * prompt.blocks.block_size:
                load.coverage.prompt_unconfirmed(prompt.routed_at, prompt.new_tokens, prompt.exact)
        for endpoint, prompts in history.items():
            self._index[endpoint].remember(prompts)

    def _release_if_prefilled(self, request: InFlightRequest) -> None:
        load = self._loads.get(request.endpoint)
        if not load or not any(prompt in load.prefilling for prompt in request.prompts):
            request.exact = False  # We learn of the end late or by an estimate, so its time is no measurement.
            self.release(request, Outcome.DONE)

    def _notify(self, request: InFlightRequest) -> None:
        if request.own and self.on_change:
            self.on_change(request)

    def _measured_rate(self, request: InFlightRequest) -> float:
        elapsed = self._clock() - request.routed_at
        is_measurable = request.exact and request.tokens_ahead >= _MEASURABLE_TOKENS and elapsed > 0
        return request.tokens_ahead / elapsed if is_measurable else 0.0

    def _stop_waiting(self, load: EndpointLoad, prompt: InFlightPrompt) -> None:
        """Stop waiting for events to confirm this prompt, and stop counting its unconfirmed blocks as cached."""
        load.unconfirmed.pop(prompt, None)
        self._pending.remove(prompt)

    def _update_totals(self, load: EndpointLoad) -> None:
        slot = load.endpoint.slot
        queued, attention_pairs = load.remaining_prefill()
        if not 0 < self._totals.item(_QUEUED, slot) <= queued:
            self._pace[0, slot] = self._clock()
            self._pace[1, slot] = load.prefill_rate
        self._totals[:, slot] = (load.requests, load.tokens, queued, attention_pairs)
        self.revision += 1
        if load.needs_estimate:
            self._estimated.add(load)
        else:
            self._estimated.discard(load)
