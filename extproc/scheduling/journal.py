"""What happened to each recent request, and the totals of those that an engine accepted."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.telemetry.metrics import Metrics
from extproc.types import TYPICAL_OUTPUT_TOKENS, BlockKeys, Clock, Endpoint, Outcome, Route

MAX_RECORDS = 10_000
_MAX_ID_CHARACTERS = 128


@dataclass(slots=True)
class RequestRecord:
    """It holds no text but the request's id. Its times are in seconds from when the request was routed."""

    request_id: str | None
    route: Route
    routed_at: float  # By the monotonic clock.
    arrived_at: float  # This is a Unix time, and leaves out the time in the queue.
    output_tokens: int  # This is a guess until the response says.
    endpoint: Endpoint | None = None
    cost: float | None = None
    runner_up: Endpoint | None = None
    runner_up_cost: float | None = None
    available_tokens: int = 0  # The most that any endpoint was expected to have.
    actual_cached_tokens: int | None = None
    status: int | None = None
    first_token: float | None = None
    ended: float | None = None
    outcome: str = "running"
    accepted: bool = False

    def json(self) -> dict[str, Any]:
        """The times here count from the request's arrival."""
        route = self.route
        queued = route.held_seconds
        return {
            "request_id": self.request_id,
            "arrived_at": self.arrived_at - queued,
            "queued_seconds": queued,
            "picked": self.endpoint and self.endpoint.address,
            "picked_rank": self.endpoint and self.endpoint.rank,
            "cost": self.cost,
            "runner_up": self.runner_up and self.runner_up.address,
            "runner_up_rank": self.runner_up and self.runner_up.rank,
            "runner_up_cost": self.runner_up_cost,
            "tokens": route.tokens,
            "token_source": route.token_source,
            "cached_tokens": route.cached_tokens,
            "expected_tokens": route.expected_tokens,
            "actual_cached_tokens": self.actual_cached_tokens,
            "first_token_seconds": None if self.first_token is None else queued + self.first_token,
            "total_seconds": None if self.ended is None else queued + self.ended,
            "status": self.status,
            "outcome": self.outcome,
        }


@dataclass(slots=True)
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    available_tokens: int = 0
    predicted_requests: int = 0  # These count with our prediction, because we saw no usage in the response.


@dataclass(eq=False)
class Journal:
    """Keeps the last `MAX_RECORDS` requests that had an x-request-id."""

    _pool: Pool
    _metrics: Metrics
    _clock: Clock
    _wall_clock: Clock
    totals: Totals = field(default_factory=Totals)
    # Each is called when a request has ended, with the block keys of its prompts.
    on_end: list[Callable[[RequestRecord, Sequence[BlockKeys]], None]] = field(default_factory=list)
    _records: OrderedDict[str, RequestRecord] = field(default_factory=OrderedDict)

    def find(self, request_id: str) -> RequestRecord | None:
        return self._records.get(request_id[:_MAX_ID_CHARACTERS])

    def routed(self, choice: Choice, route: Route) -> RequestRecord:
        record = self._add(choice.request, route)
        costs = choice.costs
        record.endpoint = choice.endpoint
        record.cost = costs.total.item(choice.position)
        record.available_tokens = int(sum(row.item(row.argmax()) for row in choice.overlap.expected))
        if len(costs.slots) > 1:
            others = costs.total.copy()
            others[choice.position] = np.inf
            position = others.argmin()
            record.runner_up = self._pool[costs.slots.item(position)]
            record.runner_up_cost = others.item(position)
        return record

    def refused(self, request: TokenizedRequest, status: int | None, reason: str, held_seconds: float) -> None:
        route = Route([], tokens=request.prompt.length, token_source=request.prompt.source, held_seconds=held_seconds)
        record = self._add(request, route)
        record.status = status
        self._finish(record, reason, ())

    def accepted(self, record: RequestRecord) -> None:
        if not record.accepted:
            record.accepted = True
            self._metrics.accepted(record.route)

    def first_token(self, record: RequestRecord) -> None:
        record.first_token = self._clock() - record.routed_at

    def ended(self, record: RequestRecord, outcome: Outcome, prompts: Sequence[BlockKeys]) -> None:
        """A hit counts as the engine reported it, or else as we predicted it."""
        route = record.route
        if record.accepted and outcome not in (Outcome.REJECTED, Outcome.FAILED) and route.token_source != "none":
            actual = record.actual_cached_tokens
            cached = route.expected_tokens if actual is None else min(actual, route.tokens)
            self._metrics.saved_tokens.inc(cached)
            totals = self.totals
            totals.requests += 1
            totals.predicted_requests += actual is None
            totals.prompt_tokens += route.tokens
            totals.cached_tokens += cached
            totals.available_tokens += max(record.available_tokens, cached)
        self._finish(record, outcome.value, () if outcome is Outcome.REJECTED else prompts)

    def _add(self, request: TokenizedRequest, route: Route) -> RequestRecord:
        request_id = request.http.headers.get("x-request-id", "")[:_MAX_ID_CHARACTERS]
        record = RequestRecord(request_id or None, route, self._clock(), self._wall_clock(), likely_output(request))
        if request_id:
            self._records[request_id] = record
            self._records.move_to_end(request_id)
            if len(self._records) > MAX_RECORDS:
                self._records.popitem(last=False)
        return record

    def _finish(self, record: RequestRecord, outcome: str, prompts: Sequence[BlockKeys]) -> None:
        record.outcome = outcome
        record.ended = self._clock() - record.routed_at
        for notify in self.on_end:
            notify(record, prompts)


def likely_output(request: TokenizedRequest) -> int:
    return min(request.prompt.output or TYPICAL_OUTPUT_TOKENS, TYPICAL_OUTPUT_TOKENS)
