"""The work in flight on every endpoint. A request is booked as it is routed and released exactly once.

The ledger also bridges the time between routing a prompt and hearing of it: blocks that events have not confirmed
count as present, until two seconds after a good end. What is unconfirmed even then becomes routing history.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from extproc.load.endpoint import EndpointLoad, InFlightPrompt
from extproc.load.pending import PendingPrefixes
from extproc.types import Clock, Endpoint, Floats, Outcome, RequestKeys, Words

LINGER_SECONDS = 2.0
MAX_PARTS = 16  # Prompts are compared in pairs, so the rest of a large batch is booked by its length alone.
_MEASURABLE_TOKENS = 512  # Below this, time to first token says more about overheads than about the prefill rate.


@dataclass(slots=True, eq=False)
class Booking:
    id: int
    own: bool  # Or another replica's.
    endpoint: Endpoint
    parts: list[InFlightPrompt]
    booked_at: float
    work: float  # Prompt tokens to compute before its first token, its own included.
    tokens: int
    expected: float  # Of those tokens, the ones that we took to be cached.
    session: int | None
    started: bool = False
    outcome: Outcome | None = None


class LoadTracker:
    def __init__(self, clock: Clock, remember: Callable[[Endpoint, list[InFlightPrompt]], None]) -> None:
        self._clock, self._remember = clock, remember
        self._accounts: dict[Endpoint, EndpointLoad] = {}
        self._guessing: set[EndpointLoad] = set()
        self._load = np.zeros((4, 0))
        self._frontier = PendingPrefixes()
        self._lingering: deque[tuple[float, InFlightPrompt, Outcome]] = deque()
        self._ids = count()
        self.revision = 0  # Rises with every change of load.
        self.typical_prefill = 1000.0
        self.observer: Callable[[Booking], None] | None = None  # Told when one of our own begins, starts or ends.

    def __getitem__(self, endpoint: Endpoint) -> EndpointLoad:
        return self._accounts[endpoint]

    def add(self, endpoint: Endpoint) -> None:
        self._load = np.pad(self._load, ((0, 0), (0, max(endpoint.slot + 1 - self._load.shape[1], 0))))
        self._accounts[endpoint] = EndpointLoad(endpoint, self._clock())
        self._post(self._accounts[endpoint])

    def remove(self, endpoint: Endpoint) -> None:
        account = self._accounts.pop(endpoint)
        self._guessing.discard(account)
        for part in list(account.unconfirmed):
            self._settle(account, part)

    def load(self) -> Floats:
        """Rows by slot: requests in flight, their distinct prompt tokens, and the tokens and pairs still to compute."""
        now = self._clock()
        for account in list(self._guessing):
            account.advance(now)
            self._post(account)
        return self._load

    def credit(self, keys: RequestKeys, expected: Floats) -> None:
        """Raise `expected` to what prompts in flight will have put on each endpoint."""
        for row in range(min(keys.count, MAX_PARTS)):
            for slot, tokens in self._frontier.shared(keys, row):
                expected[row, slot] = max(expected[row, slot], tokens)

    def book(
        self, endpoint: Endpoint, parts: Sequence[InFlightPrompt], own: bool = True, session: int | None = None
    ) -> Booking:
        account, now = self._accounts[endpoint], self._clock()
        account.requests += 1
        tokens, expected = sum(part.chain.tokens for part in parts), sum(part.done for part in parts)
        account.booked.add(tokens, expected)
        account.peak = max(account.peak, account.requests)
        self.typical_prefill += 0.02 * (tokens - expected - self.typical_prefill)
        for part in parts:
            account.add(part, now)
            if part.confirmed < len(part.chain.keys):
                account.unconfirmed[part] = None
                self._frontier.file(part)
        self._post(account)
        booking = Booking(
            next(self._ids), own, endpoint, list(parts), now, self._load[2, endpoint.slot], tokens, expected, session
        )
        self._tell(booking)
        return booking

    def confirm(self, endpoint: Endpoint, stored: Words, block_size: int) -> None:
        account = self._accounts[endpoint]
        if len(stored):
            account.hear(self._clock())
        if account.unconfirmed and len(stored):
            for part in account.confirm(set(stored.tolist()), block_size):
                self._settle(account, part)
            for part in account.unconfirmed:
                self._frontier.file(part)
            self._post(account)

    def start(self, booking: Booking) -> None:
        """The first token has come, so the prompt is computed."""
        if booking.started or booking.outcome or not (account := self._accounts.get(booking.endpoint)):
            return
        booking.started = True
        if any(part in account.waiting for part in booking.parts):  # Otherwise events have told everyone.
            self._tell(booking)
        if rate := self._rate(booking):
            account.rate += 0.2 * (rate - account.rate)
        account.waiting = [part for part in account.waiting if part not in booking.parts]
        self._post(account)

    def release(self, booking: Booking, outcome: Outcome) -> None:
        if booking.outcome:
            return
        booking.outcome = outcome
        self._tell(booking)
        if not (account := self._accounts.get(booking.endpoint)):
            return
        good = outcome in (Outcome.DONE, Outcome.UNSEEN)
        if outcome is Outcome.DONE:
            account.rate = max(account.rate, self._rate(booking))
        account.requests -= 1
        for part in booking.parts:
            account.remove(part, computed=good)
            if not good:
                self._settle(account, part)
            elif part in account.unconfirmed:
                self._lingering.append((self._clock() + LINGER_SECONDS, part, outcome))
        self._post(account)

    def drop_ended(self, endpoint: Endpoint) -> None:
        """The endpoint's cache was emptied, and with it whatever ended requests had put there."""
        for _, part, _ in self._lingering:
            if part.endpoint is endpoint:
                self._settle(self._accounts[endpoint], part)

    def expire(self, everything: bool = False, slack: float = 0) -> None:
        """History takes many prompts for the price of one, so nothing is done until one is overdue by `slack`."""
        now, lasting = self._clock() + LINGER_SECONDS * everything, dict[Endpoint, list[InFlightPrompt]]()
        if self._lingering and self._lingering[0][0] > now - slack:
            return
        while self._lingering and self._lingering[0][0] <= now:
            _, part, outcome = self._lingering.popleft()
            account = self._accounts.get(part.endpoint)
            if not account or part not in account.unconfirmed:
                continue
            self._settle(account, part)
            # Where events do speak, their silence about a stream whose end we did not see means that it was cut.
            if outcome is Outcome.DONE or not (part.exact and account.heard):
                lasting.setdefault(part.endpoint, []).append(part)
            account.missed(part)
        for endpoint, parts in lasting.items():
            self._remember(endpoint, parts)

    def _tell(self, booking: Booking) -> None:
        if booking.own and self.observer:
            self.observer(booking)

    def _rate(self, booking: Booking) -> float:
        elapsed = self._clock() - booking.booked_at
        return booking.work / elapsed if booking.work >= _MEASURABLE_TOKENS and elapsed > 0 else 0.0

    def _settle(self, account: EndpointLoad, part: InFlightPrompt) -> None:
        account.unconfirmed.pop(part, None)
        self._frontier.remove(part)

    def _post(self, account: EndpointLoad) -> None:
        self._load[:, account.endpoint.slot] = account.requests, account.tokens, account.prefill(), account.pairs()
        self.revision += 1
        if account.guessing:
            self._guessing.add(account)
        else:
            self._guessing.discard(account)
