"""How an endpoint's recent requests ended, and whether that is worse than at its peers.

A request can end badly in three ways, and each has an innocent explanation that must be ruled out:

- An *error* may be the body's fault. So a body counts once, however often it is sent.
- *Silence* may be a slow engine and an impatient client. So it counts only if the engine has shown no sign of work
  since: no request finished there, and no counter moved.
- A *cut* stream looks the same whether the engine reset it or the client left. Cache affinity sends all of one client's
  requests to one endpoint, so a conversation counts once.

What remains is compared with the peers over the same time. The endpoint is an outlier if, at their rate, so many bad
endings would have a chance below 1 in 100,000.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

import numpy as np

from extproc.types import BlockKeys, Endpoint, Floats

MEMORY_SECONDS = 60.0
# Silence of this length counts double, because an engine with a stuck request looks busy and gets few others.
LONG_SILENCE_SECONDS = 4.0

_MAX_RESULTS = 32
_CHANCE = 1e-5
_COUNTER_DELAY_SECONDS = 1.0  # A scrape shows a request's work only if it is taken this long after the request began.
_MISSING_MODEL_SECONDS = 10.0
_SILENCES_TO_MOVE = 2
_FAILING_STREAK = 3
_SICK_PEER_RESULTS = 5  # A peer with this many bad endings and no success is sick too, and is no standard to judge by.


class Ending(Enum):
    SUCCESS = auto()
    ERROR = auto()  # A failing status, an error event in the stream, or a refused connection.
    SILENT = auto()  # The client or the gateway gave up while nothing was coming.
    CUT = auto()  # The stream ended early, straight after the engine was last heard.
    LEFT = auto()  # The client left a stream that was working. This says how patient clients are, and nothing more.
    UNSEEN = auto()  # The gateway did not show the end, so only the engine's counters can say that it worked.
    NO_SUCH_MODEL = auto()


class Stage(IntEnum):
    """How far a response got."""

    SENT = 0
    HEADERS = 1
    FIRST_TOKEN = 2


# Peers are assumed to end badly at least this often. It takes four errors or silences in a row to stand out from that,
# or seven cuts.
_LOWEST_RATES = {Ending.ERROR: 0.05, Ending.SILENT: 0.05, Ending.CUT: 0.15}
_CLIENT_MAY_HAVE_LEFT = (Ending.SILENT, Ending.CUT, Ending.LEFT)


@dataclass(slots=True, eq=False)
class SentRequest:
    """One routed request, as the outlier detector sees it."""

    endpoint: Endpoint
    prefiller: Endpoint | None  # It shares the blame for a failure that comes before the response's headers.
    fingerprint: int  # A hash of the body, which is the same for a client's retry.
    signature: int  # A hash of the path, model and API key. Every endpoint should accept or refuse these alike.
    session: int | None
    blocks: BlockKeys | None
    expected: Floats | None  # The tokens of its prompt that each slot held when it was routed.
    routed_at: float = 0.0
    stage: Stage = Stage.SENT
    ending: Ending | None = None
    ended_at: float = 0.0
    silent_since: float = 0.0
    conversation: int = 0  # `find_conversation` sets this.

    def find_conversation(self) -> None:
        """Identify what ties the request to its endpoint: its session, or the first block that only that one holds."""
        self.conversation = self.conversation or self.session or self._first_own_block() or self.fingerprint

    def partner_of(self, endpoint: Endpoint) -> Endpoint | None:
        """The other endpoint that may have caused this request's failure."""
        if self.stage is not Stage.SENT:
            return None
        return self.prefiller if endpoint is self.endpoint else self.endpoint

    def _first_own_block(self) -> int | None:
        if self.blocks is None or self.expected is None:
            return None
        slot = self.endpoint.slot
        size = self.blocks.block_size
        elsewhere = int(np.delete(self.expected, slot).max(initial=0)) // size
        here = min(int(self.expected[slot]) // size, len(self.blocks.keys))
        return self.blocks.keys[elsewhere] if elsewhere < here else None


class Results:
    """One endpoint's last requests, oldest first, and its last signs of work."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.recent: deque[SentRequest] = deque(maxlen=_MAX_RESULTS)
        self.trouble_at = -math.inf  # When a request last ended in any way but success.
        self.succeeded_at = -math.inf
        self.progressed_at = -math.inf  # When a scrape last showed that the engine had done work.
        self.scraped_at = -math.inf  # When a scrape last ended, with or without an answer.

    @property
    def shows_progress(self) -> bool:
        """Whether the engine has counters or KV events that move when it works."""
        return self.progressed_at > -math.inf

    @property
    def worked_at(self) -> float:
        return max(self.succeeded_at, self.progressed_at)

    def expire(self, now: float) -> None:
        while self.recent and self.recent[0].ended_at < now - MEMORY_SECONDS:
            self.recent.popleft()

    def ending_of(self, sent: SentRequest) -> Ending | None:
        """The ending, in the light of what the engine has done since. Silence that is not proven counts as LEFT."""
        if sent.ending is Ending.UNSEEN and self.progressed_at > sent.routed_at:
            return Ending.SUCCESS
        if sent.ending not in (Ending.SILENT, Ending.UNSEEN):
            return sent.ending
        scraped_since = self.scraped_at >= max(sent.ended_at, sent.routed_at + _COUNTER_DELAY_SECONDS)
        return Ending.SILENT if scraped_since and not self._has_worked_since(sent) else Ending.LEFT

    def failed_before(self, request: SentRequest, now: float) -> bool:
        """Whether this endpoint has just failed the same body, lacked its model, or kept its conversation waiting."""
        silent_bodies = []
        for sent in reversed(self.recent):
            if sent.ending is Ending.ERROR and sent.fingerprint == request.fingerprint:
                return True
            if sent.ending is Ending.NO_SUCH_MODEL and sent.signature == request.signature:
                return now - sent.ended_at < _MISSING_MODEL_SECONDS
            if sent.ending is Ending.SILENT and not self._has_worked_since(sent):
                request.find_conversation()
                if request.conversation == sent.conversation or request.fingerprint == sent.fingerprint:
                    silent_bodies.append(sent.fingerprint)
        # One body that hangs the engine moves only itself, and not the other requests of its conversation.
        return max(silent_bodies.count(request.fingerprint), len(set(silent_bodies))) >= _SILENCES_TO_MOVE

    def is_failing(self) -> bool:
        """Whether the last few distinct requests all failed in a way that no client's leaving can explain."""
        bodies = set()
        for sent in reversed(self.recent):
            ending = self.ending_of(sent)
            if ending is Ending.SUCCESS:
                break
            if ending is Ending.ERROR or (ending is Ending.SILENT and _is_long_silence(sent)):
                bodies.add(sent.fingerprint)
        return len(bodies) >= _FAILING_STREAK

    def stands_out(
        self, kind: Ending, peers: Iterable["Results"], succeeded_at: Callable[[Endpoint], float]
    ) -> Sequence[SentRequest]:
        """The requests that make this endpoint an outlier by one kind of ending. It is empty if it is not one."""
        lowest_rate = _LOWEST_RATES[kind]
        evidence = self._least_likely_run(kind, lowest_rate, succeeded_at)
        if not evidence:
            return ()
        rate = self._rate_of_peers(kind, peers, since=min(sent.ended_at for sent in evidence))
        # Doubling the odds keeps chance from ejecting one of hundreds of endpoints that are all alike.
        rate = 2 * rate / (1 + rate)
        return evidence if rate <= lowest_rate else self._least_likely_run(kind, rate, succeeded_at)

    def _has_worked_since(self, sent: SentRequest) -> bool:
        # An engine that stalls after every first token still moves its counters, so they cannot excuse that.
        counters_count = sent.stage is not Stage.FIRST_TOKEN or _is_long_silence(sent)
        return self.succeeded_at > sent.silent_since or (counters_count and self.progressed_at > sent.silent_since)

    def _least_likely_run(
        self, kind: Ending, rate: float, succeeded_at: Callable[[Endpoint], float]
    ) -> Sequence[SentRequest]:
        """Try each run of requests that ends with the newest, and return the bad ones of the least likely run."""
        distinct: dict[int, SentRequest] = {}
        bad = 0
        good = 0
        lowest_chance = _CHANCE
        evidence: Sequence[SentRequest] = ()
        for sent in reversed(self.recent):
            ending = self.ending_of(sent)
            good += ending is Ending.SUCCESS
            key = sent.conversation if kind is Ending.CUT else sent.fingerprint
            if ending is not kind or key in distinct:
                continue
            # A failure of two endpoints counts against this one only once the other has shown that it works.
            partner = sent.partner_of(self.endpoint)
            if partner and succeeded_at(partner) < sent.ended_at:
                continue
            distinct[key] = sent
            bad += 2 if kind is Ending.SILENT and _is_long_silence(sent) else 1
            if bad > rate * (bad + good) and (chance := _chance_of(bad, good, rate)) < lowest_chance:
                lowest_chance = chance
                evidence = list(distinct.values())
        return evidence

    def _rate_of_peers(self, kind: Ending, peers: Iterable["Results"], since: float) -> float:
        """The peers' share of such endings: since that time or in all that we remember, whichever is higher."""
        alike = (kind,) if kind is Ending.ERROR else _CLIENT_MAY_HAVE_LEFT
        tallies = []
        for peer in peers:
            tally = _Tally()
            for sent in peer.recent:
                if sent.partner_of(peer.endpoint) is not self.endpoint:
                    ending = peer.ending_of(sent)
                    tally.add(ending in alike, ending is Ending.SUCCESS, is_new=sent.ended_at >= since)
            tallies.append(tally)
        if any(tally.new_successes for tally in tallies):
            tallies = [tally for tally in tallies if tally.new_successes or tally.new_bad < _SICK_PEER_RESULTS]
        elif kind is not Ending.ERROR or not tallies:
            # Clients may be leaving everywhere. An error needs no such proof, or idle peers would never be tried.
            return 1.0
        overall = sum(tally.bad for tally in tallies) / max(sum(tally.total for tally in tallies), 1)
        new = sum(tally.new_bad for tally in tallies) / max(sum(tally.new_total for tally in tallies), 1)
        return max(overall, new)


@dataclass(slots=True)
class _Tally:
    """A peer's results. The new ones came since the suspect endpoint began to fail."""

    total: int = 0
    bad: int = 0
    new_total: int = 0
    new_bad: int = 0
    new_successes: int = 0

    def add(self, bad: bool, success: bool, is_new: bool) -> None:
        self.total += 1
        self.bad += bad
        if is_new:
            self.new_total += 1
            self.new_bad += bad
            self.new_successes += success


def _is_long_silence(sent: SentRequest) -> bool:
    return sent.ended_at - sent.silent_since >= LONG_SILENCE_SECONDS and sent.ending is Ending.SILENT


def _chance_of(bad: int, good: int, rate: float) -> float:
    """The binomial probability of exactly this many bad and good endings."""
    return math.comb(bad + good, bad) * rate**bad * (1 - rate) ** good
