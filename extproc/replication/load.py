"""Keeps the requests in flight equal on all replicas. It does no I/O: `channel` carries the messages.

A replica announces each request when it is routed, gets its first token, and ends. Pub/sub may lose a message, so each
replica also lists its live requests in a heartbeat every second. A receiver releases any request that is not in that
list, and asks again for any that it never heard begin. If the heartbeats stop, all of that replica's load is released.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from extproc.index.prefix_index import Index
from extproc.load.endpoint import InFlightPrompt
from extproc.load.tracker import InFlightRequest, LoadTracker
from extproc.replication.messages import PeerMessage, RequestRouted, SharedPrompt
from extproc.scheduling.flow_control import PeerQueues
from extproc.scheduling.pool import Pool
from extproc.scheduling.sessions import Sessions
from extproc.types import BlockKeys, Clock, Outcome

_PEER_TIMEOUT_SECONDS = 5.0
_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


@dataclass(slots=True)
class _Peer:
    heard_at: float
    # A request is None here if its endpoint is not in our pool.
    requests: dict[int, InFlightRequest | None] = field(default_factory=dict)


class SharedLoad:
    """Writes our own requests into outgoing messages, and other replicas' requests into our tracker."""

    def __init__(
        self,
        name: str,
        pool: Pool,
        index: Index,
        tracker: LoadTracker,
        sessions: Sessions,
        queues: PeerQueues,
        clock: Clock,
    ) -> None:
        self.name = name
        self._pool = pool
        self._index = index
        self._tracker = tracker
        self._sessions = sessions
        self._queues = queues
        self._clock = clock
        self._own: dict[int, InFlightRequest] = {}
        self._unannounced: dict[int, InFlightRequest] = {}
        self._changed: dict[int, InFlightRequest] = {}
        self._missing: dict[str, list[int]] = {}
        self.peers: dict[str, _Peer] = {}
        self.on_change: Callable[[], None] = lambda: None  # This is called when there is something to send.
        tracker.on_change = self._own_request_changed
        queues.name = name
        queues.on_change = lambda: self.on_change()

    def fill(self, message: PeerMessage, heartbeat: bool) -> None:
        """Move everything that is waiting to be sent into the message."""
        message.holding = self._queues.own
        message.began = [_routed(request) for request in self._unannounced.values()]
        for request in (self._unannounced | self._changed).values():
            if request.outcome:
                message.ended.append((request.id, request.outcome.value))
            elif request.started:
                message.started.append(request.id)
        message.live = list(self._own) if heartbeat else None
        message.missing = self._missing
        self._unannounced = {}
        self._changed = {}
        self._missing = {}

    def receive(self, message: PeerMessage) -> None:
        now = self._clock()
        peer = self.peers.setdefault(message.sender, _Peer(now))
        peer.heard_at = now
        self._queues.set_peer(message.sender, message.holding)
        for routed in message.began:
            if peer.requests.get(routed.id) is None:
                peer.requests[routed.id] = self._reserve(routed)
        for number in message.started:
            if request := peer.requests.get(number):
                self._tracker.first_token(request)

        ended = dict(message.ended)
        if message.live is not None:
            ended = dict.fromkeys(peer.requests.keys() - set(message.live), Outcome.ABORTED.value) | ended
            if unknown := [number for number in message.live if peer.requests.get(number) is None]:
                self._missing[message.sender] = unknown
                self.on_change()
        for number, outcome in ended.items():
            if request := peer.requests.pop(number, None):
                self._tracker.release(request, _OUTCOMES.get(outcome, Outcome.ABORTED))

        asked_for = self._own if message.hello else message.missing.get(self.name, ())
        if to_repeat := self._own.keys() & asked_for:
            self._unannounced |= {number: self._own[number] for number in sorted(to_repeat)}
            self.on_change()

    def expire(self) -> None:
        """Release the load of replicas that have gone silent."""
        for name, peer in list(self.peers.items()):
            if self._clock() - peer.heard_at > _PEER_TIMEOUT_SECONDS:
                del self.peers[name]
                self._queues.set_peer(name, None)
                for request in filter(None, peer.requests.values()):
                    self._tracker.release(request, Outcome.ABORTED)

    def _own_request_changed(self, request: InFlightRequest) -> None:
        if request.id in self._own:
            self._changed[request.id] = request
        else:
            self._unannounced[request.id] = request
        if request.outcome:
            self._own.pop(request.id, None)
        else:
            self._own[request.id] = request
        self.on_change()

    def _reserve(self, routed: RequestRouted) -> InFlightRequest | None:
        endpoint = self._pool.find(routed.endpoint)
        if endpoint is None or endpoint.spec.uid != routed.uid:
            return None
        if routed.session:
            self._sessions.pin(routed.session, endpoint)
        prompts = []
        for shared in routed.parts:
            states = np.frombuffer(shared.states, np.uint64).reshape(-1, 2)
            blocks = BlockKeys(states, shared.block_size, shared.tokens)
            # The engine's events for this prompt may have reached us before this message did.
            self._index[endpoint].place_late(blocks)
            confirmed = self._index.resident(endpoint, blocks)
            done = max(shared.done, confirmed * shared.block_size)
            prompts.append(InFlightPrompt(endpoint, blocks, shared.exact, confirmed, done))
        return self._tracker.reserve(endpoint, prompts, own=False)


def _routed(request: InFlightRequest) -> RequestRouted:
    prompts = []
    for prompt in request.prompts:
        blocks = prompt.blocks
        done = float(prompt.done)
        prompts.append(SharedPrompt(blocks.states.tobytes(), blocks.block_size, blocks.tokens, prompt.exact, done))
    return RequestRouted(request.id, request.endpoint.id, request.endpoint.spec.uid, prompts, request.session)
