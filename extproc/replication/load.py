"""Keeps the ledgers of all replicas equal: our bookings as news, and theirs into our ledger. No I/O.

Bookings are announced as they begin and end. Each replica also lists its live ones every second, so a lost message
heals, and a replica that falls silent has its load released.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from extproc.fleet import Fleet
from extproc.load.endpoint import InFlightPrompt
from extproc.load.tracker import Booking
from extproc.replication.messages import Began, PeerMessage, Shard
from extproc.types import BlockKeys, Outcome

SILENCE_SECONDS = 5.0
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


@dataclass(slots=True)
class _Peer:
    heard_at: float
    bookings: dict[int, Booking | None] = field(default_factory=dict)  # None for an endpoint that we do not have.


class SharedBookings:
    def __init__(self, name: str, fleet: Fleet, wake: Callable[[], None]) -> None:
        """`wake` is called when there is something to send."""
        self._name, self._fleet, self._wake = name, fleet, wake
        self._own: dict[int, Booking] = {}
        self._unannounced: dict[int, Booking] = {}
        self._changed: dict[int, Booking] = {}
        self._missing: dict[str, list[int]] = {}
        self.peers: dict[str, _Peer] = {}
        fleet.ledger.observer = self._observe
        fleet.peers.name, fleet.peers.on_change = name, wake

    def fill(self, news: PeerMessage, heartbeat: bool) -> None:
        """Move all that is waiting to be said into `news`."""
        news.holding = self._fleet.peers.own
        news.began = [_began(booking) for booking in self._unannounced.values()]
        for booking in (self._unannounced | self._changed).values():
            if booking.outcome:
                news.ended.append((booking.id, booking.outcome.value))
            elif booking.started:
                news.started.append(booking.id)
        news.live, news.missing = list(self._own) if heartbeat else None, self._missing
        self._unannounced, self._changed, self._missing = {}, {}, {}

    def hear(self, news: PeerMessage) -> None:
        ledger, now = self._fleet.ledger, self._fleet.clock()
        peer = self.peers.setdefault(news.sender, _Peer(now))
        peer.heard_at = now
        self._fleet.peers.heard(news.sender, news.holding)
        for began in news.began:
            if peer.bookings.get(began.id) is None:
                peer.bookings[began.id] = self._book(began)
        for number in news.started:
            if booking := peer.bookings.get(number):
                ledger.start(booking)
        ended = dict(news.ended)
        if news.live is not None:
            ended = dict.fromkeys(peer.bookings.keys() - set(news.live), Outcome.ABORTED.value) | ended
            if unknown := [number for number in news.live if peer.bookings.get(number) is None]:
                self._missing[news.sender] = unknown
                self._wake()
        for number, outcome in ended.items():
            if booking := peer.bookings.pop(number, None):
                ledger.release(booking, _OUTCOMES.get(outcome, Outcome.ABORTED))
        if again := self._own.keys() & (self._own if news.hello else news.missing.get(self._name, ())):
            self._unannounced |= {number: self._own[number] for number in sorted(again)}
            self._wake()

    def expire(self) -> None:
        for name, peer in list(self.peers.items()):
            if self._fleet.clock() - peer.heard_at > SILENCE_SECONDS:
                self._fleet.peers.heard(name, None)
                for booking in filter(None, self.peers.pop(name).bookings.values()):
                    self._fleet.ledger.release(booking, Outcome.ABORTED)

    def _observe(self, booking: Booking) -> None:
        (self._changed if booking.id in self._own else self._unannounced)[booking.id] = booking
        if booking.outcome:
            self._own.pop(booking.id, None)
        else:
            self._own[booking.id] = booking
        self._wake()

    def _book(self, began: Began) -> Booking | None:
        endpoint = self._fleet.pool.find(began.endpoint)
        if endpoint is None or endpoint.spec.uid != began.uid:
            return None
        if began.session:
            self._fleet.sessions.settle(began.session, endpoint)
        parts = []
        for shard in began.parts:
            chain = BlockKeys(np.frombuffer(shard.states, np.uint64).reshape(-1, 2), shard.block_size, shard.tokens)
            confirmed = self._fleet.index.resident(endpoint, chain)  # Its events may have reached us first.
            parts.append(
                InFlightPrompt(endpoint, chain, shard.exact, confirmed, max(shard.done, confirmed * shard.block_size))
            )
        return self._fleet.ledger.book(endpoint, parts, own=False)


def _began(booking: Booking) -> Began:
    parts = [
        Shard(part.chain.states.tobytes(), part.chain.block_size, part.chain.tokens, part.exact, float(part.done))
        for part in booking.parts
    ]
    return Began(booking.id, booking.endpoint.address, booking.endpoint.spec.uid, parts, booking.session)
