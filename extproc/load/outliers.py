"""Outlier detection: keeps traffic away from an endpoint that works worse than its peers.

Such an endpoint often has no queue, so by load alone it would look like the best one. `results` decides whether its
requests make it an outlier. This module adds what the scrapes show, and keeps each endpoint's state:

    starting    -> in service   The engine answered for the first time.
    in service  -> ejected      Its requests stand out, or it answers neither scrapes nor requests.
    ejected     -> in service   A trial request got further than the failed ones did, the cause is seen to be gone, or
                                every other endpoint fails too.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from extproc.load.results import LONG_SILENCE_SECONDS, MEMORY_SECONDS, Ending, Results, SentRequest, Stage
from extproc.telemetry.metrics import Metrics
from extproc.types import SILENCE_SECONDS, Clock, Endpoint, Slots

_MAX_PEERS = 16  # An endpoint is compared with at most this many others: those that have ended a request most lately.
_UNANSWERED_SCRAPES_TO_EJECT = 2
_STUCK_SECONDS = 10.0  # Once a request has been silent for this long, silence counts while clients are still waiting.
# A trial request goes to an ejected endpoint once in the longer time, or in the shorter if that is at most 1% of all.
_TRIAL_SECONDS = 15.0
_BUSY_TRIAL_SECONDS = 5.0
_REQUESTS_PER_TRIAL = 100
_MAX_SIGNATURES = 1024
_CAUSES = {Ending.ERROR: "errors", Ending.SILENT: "silence", Ending.CUT: "resets"}


@dataclass(slots=True)
class _Ejection:
    cause: str  # One of `_CAUSES`, "unreachable" or "starting".
    since: float
    stage: Stage  # The furthest that the failed requests got.
    gets_trials: bool
    last_trial_at: float
    requests_at_last_trial: int


@dataclass(slots=True)
class _Health:
    results: Results
    in_flight: dict[SentRequest, None] = field(default_factory=dict)
    restored_at: float = -math.inf
    unanswered_scrapes: int = 0
    answered_at: float = -math.inf  # When a scrape last got any answer.
    failed_prefiller: Endpoint | None = None  # The prefiller with which the endpoint's last request failed.


class OutlierDetector:
    """Hears how every request of this replica ends, and how every scrape does."""

    def __init__(self, metrics: Metrics, clock: Clock) -> None:
        self._metrics = metrics
        self._clock = clock
        self._health: dict[Endpoint, _Health] = {}  # The endpoint that last ended a request comes last.
        self._ejections: dict[Endpoint, _Ejection] = {}
        self._requests = 0
        self._typical_seconds = 0.0  # A moving average of the time that successful requests take.
        # For each recent signature, the endpoint that last accepted it, and when.
        self._accepted: OrderedDict[int, tuple[Endpoint, float]] = OrderedDict()
        self.all_failing = False  # Whether requests fail on every endpoint alike.

    def add(self, endpoint: Endpoint) -> None:
        self._health[endpoint] = _Health(Results(endpoint))

    def remove(self, endpoint: Endpoint) -> None:
        """A model may leave the pool with its endpoint, and the 404s that follow are no fault of the others."""
        del self._health[endpoint]
        self._ejections.pop(endpoint, None)
        for signature, (accepted_by, _) in list(self._accepted.items()):
            if accepted_by is endpoint:
                del self._accepted[signature]

    def maintain(self) -> None:
        """Call this about once a second."""
        now = self._clock()
        for health in self._health.values():
            health.results.expire(now)
        in_service = [health for endpoint, health in self._health.items() if endpoint not in self._ejections]
        self.all_failing = bool(in_service) and all(health.results.is_failing() for health in in_service)
        if self.all_failing:
            for endpoint, ejection in list(self._ejections.items()):
                if ejection.cause in _CAUSES.values():
                    self._restore(endpoint)

    # What the scheduler asks.

    def cause(self, endpoint: Endpoint) -> str | None:
        """Why the endpoint is out of service, or None if it is not."""
        ejection = self._ejections.get(endpoint)
        return ejection.cause if ejection else None

    def out_of_service(self) -> list[int]:
        """The slots that are ejected or starting."""
        return [endpoint.slot for endpoint in self._ejections]

    def barred(self) -> list[int]:
        """The slots that are out of service, apart from those that are due for a trial request."""
        return [endpoint.slot for endpoint, ejection in self._ejections.items() if not self._is_due(ejection)]

    def usable(self, slots: Slots) -> Slots:
        """`slots` without the barred ones, unless that would leave none."""
        if not self._ejections:
            return slots
        rest = slots[~np.isin(slots, self.barred())]
        return rest if len(rest) else slots

    def is_stuck(self, endpoint: Endpoint) -> bool:
        """Whether a request has waited there for long, with no sign that the engine is working."""
        health = self._health[endpoint]
        # We do not hear of each token, so only counters can show that a stream has stopped.
        watched = (sent for sent in health.in_flight if sent.stage is Stage.SENT or health.results.shows_progress)
        oldest = next(watched, None)
        waiting_since = max(oldest.routed_at, health.results.worked_at) if oldest else math.inf
        return health.results.scraped_at - waiting_since >= _STUCK_SECONDS

    def had_trouble(self, endpoint: Endpoint) -> bool:
        return self._clock() - self._health[endpoint].results.trouble_at < MEMORY_SECONDS

    def failed_before(self, request: SentRequest) -> bool:
        """Whether the request should try another endpoint, because this one has just failed one like it."""
        return self._health[request.endpoint].results.failed_before(request, self._clock())

    def failed_prefiller(self, decoder: Endpoint) -> Endpoint | None:
        """The decoder's next request must do without this prefiller, which shows which of the two is at fault."""
        return self._health[decoder].failed_prefiller

    def accepted_lately(self, signature: int, other_than: Endpoint | None = None) -> bool:
        accepted_by, accepted_at = self._accepted.get(signature, (other_than, -math.inf))
        return accepted_by is not other_than and self._clock() - accepted_at < MEMORY_SECONDS

    # What happens to requests.

    def sent(self, sent: SentRequest) -> None:
        now = self._clock()
        sent.routed_at = now
        sent.silent_since = now
        self._requests += 1
        health = self._health[sent.endpoint]
        health.in_flight[sent] = None
        health.failed_prefiller = None
        if self._ejections:
            for endpoint in filter(None, (sent.endpoint, sent.prefiller)):
                if ejection := self._ejections.get(endpoint):
                    ejection.last_trial_at = now
                    ejection.requests_at_last_trial = self._requests

    def reached(self, sent: SentRequest, stage: Stage) -> None:
        """The response has got this far with no error."""
        sent.stage = stage
        if sent.endpoint not in self._health:
            return
        if stage is Stage.HEADERS:
            self._accepted[sent.signature] = (sent.endpoint, self._clock())
            self._accepted.move_to_end(sent.signature)
            if len(self._accepted) > _MAX_SIGNATURES:
                self._accepted.popitem(last=False)
            # The decoder's sidecar answers only once the prefill is done.
            if sent.prefiller and sent.prefiller in self._health:
                self._succeeded(sent.prefiller, sent)
        ejection = self._ejections.get(sent.endpoint)
        # An engine that hangs may still send a stream's headers.
        is_proof = stage is Stage.FIRST_TOKEN or (ejection and ejection.cause != "silence")
        if ejection and is_proof and sent.routed_at >= ejection.since and stage > ejection.stage:
            self._restore(sent.endpoint)

    def aborted(self, sent: SentRequest, stalled: bool) -> None:
        """The stream ended early. `stalled` means that tokens had come, and had then stopped coming."""
        seconds = self._clock() - sent.routed_at
        if stalled or (sent.stage is not Stage.FIRST_TOKEN and seconds >= SILENCE_SECONDS):
            health = self._health.get(sent.endpoint)
            if health and self._clock() - health.results.worked_at >= LONG_SILENCE_SECONDS:
                # The work that the engine did just before it hung does not excuse the time since.
                sent.silent_since = max(sent.routed_at, health.results.worked_at)
            self.ended(sent, Ending.SILENT)
        elif seconds < max(self._typical_seconds, SILENCE_SECONDS):
            self.ended(sent, Ending.CUT)
        else:
            # A reset makes a response shorter. One that outlasted most others was left because it was slow.
            self.ended(sent, Ending.LEFT)

    def ended(self, sent: SentRequest, ending: Ending | None) -> None:
        """None is an ending that says nothing about the endpoint."""
        health = self._health.get(sent.endpoint)
        if health is None:
            return
        health.in_flight.pop(sent, None)
        now = self._clock()
        if ending is Ending.UNSEEN:
            was_quick = now - sent.routed_at < SILENCE_SECONDS
            if sent.stage is Stage.HEADERS and (was_quick or not health.results.shows_progress):
                ending = Ending.SUCCESS
            elif not health.results.shows_progress:
                ending = None
        if ending is Ending.SUCCESS:
            self._typical_seconds += 0.05 * (now - sent.routed_at - self._typical_seconds)
        if ending in (Ending.SUCCESS, Ending.LEFT):
            self._succeeded(sent.endpoint, sent)
        if ending:
            self._record(sent, ending, now)
        sent.blocks = None
        sent.expected = None

    # What happens to scrapes.

    def await_answer(self, endpoint: Endpoint) -> None:
        """Keep a new endpoint out of service until `answered` is called."""
        self._ejections[endpoint] = self._new_ejection("starting", Stage.SENT, gets_trials=False)

    def answered(self, endpoint: Endpoint) -> None:
        if self.cause(endpoint) == "starting":
            self._restore(endpoint)

    def scraped(self, endpoint: Endpoint, progressed: bool) -> None:
        """The engine answered a scrape in some way. `progressed` means that it has done work since the last one."""
        health = self._health[endpoint]
        health.unanswered_scrapes = 0
        health.answered_at = self._clock()
        if progressed:
            health.results.progressed_at = health.answered_at
        if ejection := self._ejections.get(endpoint):
            works_again = progressed and ejection.cause == "silence" and ejection.stage is not Stage.FIRST_TOKEN
            if works_again or ejection.cause == "unreachable":
                self._restore(endpoint)
        self._after_scrape(health)

    def unanswered(self, endpoint: Endpoint, refused: bool) -> None:
        """The engine answered none of our calls. `refused` means that its port is closed."""
        health = self._health[endpoint]
        serves_requests = health.results.succeeded_at > health.results.scraped_at
        health.unanswered_scrapes = 0 if serves_requests and not refused else health.unanswered_scrapes + 1
        cause = self.cause(endpoint)
        if health.unanswered_scrapes >= _UNANSWERED_SCRAPES_TO_EJECT and cause not in ("starting", "unreachable"):
            others = (each for each in self._health.values() if each is not health)
            if any(not each.unanswered_scrapes and each.answered_at > health.answered_at for each in others):
                # A closed port needs no trial request, because the next scrape finds out when it opens.
                self._eject(endpoint, "unreachable", Stage.SENT, gets_trials=not refused)
        self._after_scrape(health)

    def _after_scrape(self, health: _Health) -> None:
        """Silence is judged now, because a scrape is what shows whether the engine was working meanwhile."""
        now = self._clock()
        results = health.results
        results.scraped_at = now
        if self.is_stuck(results.endpoint):
            for sent in health.in_flight:
                is_watched = sent.stage is Stage.SENT or results.shows_progress
                if is_watched and not sent.ending and now - sent.routed_at >= LONG_SILENCE_SECONDS:
                    sent.silent_since = max(sent.routed_at, results.worked_at)
                    self._record(sent, Ending.SILENT, now)
        self._judge(results.endpoint)

    def _record(self, sent: SentRequest, ending: Ending, now: float) -> None:
        is_listed = sent.ending is not None  # A request that stalled was listed while it was still in flight.
        sent.ending = ending
        sent.ended_at = now
        if ending is not Ending.SUCCESS:
            sent.find_conversation()
        involved = [sent.endpoint]
        if sent.prefiller and sent.prefiller in self._health and (ending is Ending.SUCCESS or not sent.stage):
            involved.append(sent.prefiller)
            if ending in _CAUSES:
                self._health[sent.endpoint].failed_prefiller = sent.prefiller
        for endpoint in involved:
            health = self._health.pop(endpoint)
            self._health[endpoint] = health
            if not is_listed or sent not in health.results.recent:
                health.results.recent.append(sent)
            if ending is not Ending.SUCCESS:
                health.results.trouble_at = now
        if ending in (Ending.ERROR, Ending.CUT):
            for endpoint in involved:
                self._judge(endpoint, (ending,))

    def _succeeded(self, endpoint: Endpoint, sent: SentRequest) -> None:
        self._health[endpoint].results.succeeded_at = self._clock()
        ejection = self._ejections.get(endpoint)
        if ejection and (sent.routed_at >= ejection.since or ejection.cause == "silence"):
            self._restore(endpoint)

    def _judge(self, endpoint: Endpoint, kinds: tuple[Ending, ...] = tuple(_CAUSES)) -> None:
        health = self._health[endpoint]
        if endpoint in self._ejections or not self.had_trouble(endpoint):
            return
        for kind in kinds:
            evidence = health.results.stands_out(kind, islice(self._peers(endpoint), _MAX_PEERS), self._succeeded_at)
            # Old failures still count after a return, so one new failure ejects an endpoint that fails now and then.
            if any(sent.routed_at >= health.restored_at for sent in evidence):
                self._eject(endpoint, _CAUSES[kind], max(sent.stage for sent in evidence), gets_trials=True)
                return

    def _peers(self, endpoint: Endpoint) -> Iterator[Results]:
        for other, health in reversed(self._health.items()):
            if other is not endpoint and other not in self._ejections:
                yield health.results

    def _succeeded_at(self, endpoint: Endpoint) -> float:
        health = self._health.get(endpoint)
        return health.results.succeeded_at if health else -math.inf

    def _eject(self, endpoint: Endpoint, cause: str, stage: Stage, gets_trials: bool) -> None:
        if endpoint not in self._ejections:
            self._metrics.ejections.labels(cause).inc()
        self._ejections[endpoint] = self._new_ejection(cause, stage, gets_trials)

    def _new_ejection(self, cause: str, stage: Stage, gets_trials: bool) -> _Ejection:
        now = self._clock()
        return _Ejection(cause, now, stage, gets_trials, now, self._requests)

    def _restore(self, endpoint: Endpoint) -> None:
        health = self._health[endpoint]
        if self._ejections.pop(endpoint).cause == "unreachable":
            health.results.recent.clear()  # They failed because the engine was down.
        health.restored_at = self._clock()
        health.unanswered_scrapes = 0

    def _is_due(self, ejection: _Ejection) -> bool:
        is_busy = self._requests - ejection.requests_at_last_trial >= _REQUESTS_PER_TRIAL
        pause = _BUSY_TRIAL_SECONDS if is_busy else _TRIAL_SECONDS
        return ejection.gets_trials and self._clock() - ejection.last_trial_at >= pause
