"""Keeps each endpoint's snapshot in Redis up to date, and takes it over when it is better than our own index.

Every replica subscribes to every engine, so in normal running they all have the same index and need no snapshot. One is
needed by a replica that has just started, or that has missed events which the engine can no longer replay.

There is no leader. Every two seconds, each replica reads the heads of all snapshots and compares each with its own
position, using `compare_snapshots`:

- If the stored one is useless, or has a gap where we have none, we overwrite it at once.
- If it is only behind, we overwrite it once it has stood unchanged for six seconds. Any replica's write restarts that
  wait for all the others, so only about one of them does the work.
- If it is ahead, or covers batches that we missed, we ask our subscriber to take it over. `engines/recovery.py` makes
  the final decision, since only the engine can show whether a snapshot is of its current epoch.

A round writes only a few megabytes, starting with the snapshots that have stood longest. So the time in which all are
refreshed grows with their size, and a large pool costs no more each second than a small one.

A replica that needs an up-to-date snapshot right now asks on the channel. Each other replica then stores its own, if
that is newer, and confirms the result.

Snapshots also carry routing history and sessions, which no event can restore. Replicas normally agree on those because
they hear each other's requests. After an outage of Redis they do not, so for a while they merge the stored ones.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from msgspec.structs import replace

from extproc.index.prefix_index import Index
from extproc.index.snapshot import Position, Snapshot
from extproc.load.caches import CacheView
from extproc.load.pace import scrape_seconds
from extproc.replication.channel import Channel
from extproc.replication.client import RedisError
from extproc.replication.messages import PeerMessage
from extproc.replication.store import TTL_SECONDS, Head, SnapshotStore
from extproc.scheduling.pool import Pool
from extproc.scheduling.sessions import Sessions
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint

_ROUND_SECONDS = 2.0
_REFRESH_SECONDS = 6.0  # Together with the rounds, this stores a change within ten seconds.
_ROUND_BYTES = 8 * 2**20
_HEADS_PER_READ = 32  # Reading and comparing this many holds up the event loop for about a millisecond.
_ANSWER_SECONDS = 1.0  # A replica that asks for a snapshot waits this long.
_ANSWER_RETRY_SECONDS = 0.02
_MERGE_AFTER_OUTAGE_SECONDS = 30.0
_MAX_TAKEOVER_ATTEMPTS = 3
_DATA_LOST = "Redis lost its data, so snapshots are being written again. Until then a starting replica may be cold."


class Stored(Enum):
    """How the stored snapshot compares with our own index."""

    USELESS = auto()  # It is absent, unreadable, or of an earlier epoch of the engine.
    LESS_COMPLETE = auto()  # It has a gap in a stretch of events that we have whole.
    BEHIND = auto()
    LEVEL = auto()
    AHEAD = auto()
    MORE_COMPLETE = auto()  # It covers batches that we missed.
    LATER_EPOCH = auto()  # The engine has restarted, and we have not noticed yet.


def compare_snapshots(ours: Position, stored: Position | None) -> Stored:
    if stored is None:
        return Stored.USELESS
    if order := _epoch_order(ours, stored):
        return Stored.LATER_EPOCH if order > 0 else Stored.USELESS
    if stored.sequence is not None and stored.since < ours.since:
        return Stored.MORE_COMPLETE
    if stored.reach > ours.reach:
        return Stored.AHEAD
    if stored.since > ours.since:
        return Stored.LESS_COMPLETE
    if stored.reach == ours.reach and stored.anchors != ours.anchors:
        # An anchor links blocks whose parent we never saw to a prompt in flight (see index/anchors.py). If the same
        # events gave one replica more of them, it heard of a request that the other missed.
        return Stored.AHEAD if stored.anchors > ours.anchors else Stored.BEHIND
    return Stored.BEHIND if stored.reach < ours.reach else Stored.LEVEL


def _epoch_order(ours: Position, stored: Position) -> int:
    """Positive if the stored epoch is later than ours, negative if earlier, and zero if nothing shows a difference."""
    if ours.started is not None and stored.started is not None:
        return _sign(stored.started - ours.started)
    if ours.stamp is not None and stored.stamp is not None:
        # Within one epoch, sequence numbers and timestamps rise together.
        later = _sign(stored.stamp - ours.stamp)
        return later if later != _sign(stored.reach - ours.reach) else 0
    return 0


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


class Subscribers(Protocol):
    """What snapshot sync needs from `engines`."""

    def position(self, endpoint: Endpoint) -> Position | None:
        """How far our index has got. It is None while the index is being loaded or is in the middle of a batch."""

    def request_snapshot(self, endpoint: Endpoint) -> None:
        """Try to take over the stored snapshot."""


@dataclass(slots=True)
class _KnownHead:
    """A stored head, and what we have done about it since we first read it."""

    head: Head
    first_read_at: float
    history_revision: int  # Our routing history up to this revision is taken to be in the snapshot.
    takeover_attempts: int = 0
    history_merged: bool = False


class SnapshotSync:
    """Runs the rounds that compare and store snapshots, answers other replicas, and loads snapshots for recovery."""

    def __init__(
        self,
        store: SnapshotStore,
        channel: Channel,
        subscribers: Subscribers,
        pool: Pool,
        index: Index,
        caches: CacheView,
        sessions: Sessions,
        metrics: Metrics,
        checks: Checks,
    ) -> None:
        self._store = store
        self._channel = channel
        self._subscribers = subscribers
        self._pool = pool
        self._index = index
        self._caches = caches
        self._sessions = sessions
        self._metrics = metrics
        self._checks = checks
        self._known: dict[Endpoint, _KnownHead] = {}
        self._wanted: dict[Endpoint, float] = {}  # Each has the time at which the replica that asked gives up.
        self._asked = asyncio.Event()
        self._confirmations: dict[str, asyncio.Event] = {}
        self._connections = 0
        self._merge_until = 0.0
        self._load_failed = False
        self._round_bytes = 0  # The size of the snapshots that have been written since this round began.
        channel.on_message = self._receive

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        await self._channel.attempted.wait()
        with contextlib.suppress(RedisError):
            if self._channel.up:
                return await self._store.load(endpoint)
        self._load_failed = True
        return None

    async def load_fresh(self, endpoint: Endpoint) -> Snapshot | None:
        """The snapshot, once a running replica has brought it up to date. Returns None if none does."""
        if not self._channel.listeners:
            return None
        confirmed = asyncio.Event()
        self._confirmations[endpoint.id] = confirmed
        self._channel.ask_for_snapshot(endpoint.id)
        try:
            await asyncio.wait_for(confirmed.wait(), _ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            self._confirmations.pop(endpoint.id, None)
        return await self.load(endpoint)

    def restore(self, endpoint: Endpoint, snapshot: Snapshot) -> None:
        self._caches.restore(endpoint, snapshot, time.time())
        self._merge_sessions(endpoint, snapshot)
        self._metrics.snapshots.inc()

    def merge_history(self, endpoint: Endpoint, snapshot: Snapshot, blocks_too: bool) -> None:
        self._index[endpoint].merge_history(snapshot, time.time(), blocks_too)
        self._merge_sessions(endpoint, snapshot)

    async def run(self) -> None:
        await self._channel.attempted.wait()
        while True:
            if self._channel.up:
                try:
                    self._checks.report("snapshots", _DATA_LOST if await self._round() else None)
                except RedisError as error:
                    self._checks.report("snapshots", f"{error} Until then a starting replica may be cold.")
            await asyncio.sleep(_ROUND_SECONDS)

    async def answer(self) -> None:
        """Store and confirm the snapshots that other replicas ask for."""
        while True:
            await self._asked.wait()
            self._asked.clear()
            wanted = self._wanted
            self._wanted = {}
            busy = await self.store_now(list(wanted))
            if to_retry := {endpoint: wanted[endpoint] for endpoint in busy if wanted[endpoint] > time.monotonic()}:
                self._wanted = to_retry | self._wanted
                asyncio.get_running_loop().call_later(_ANSWER_RETRY_SECONDS, self._asked.set)

    async def store_now(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        """Returns the endpoints that could not be stored because they are in the middle of a batch."""
        busy = []
        with contextlib.suppress(RedisError):
            for endpoint, head in zip(endpoints, await self._store.heads(endpoints), strict=True):
                if not self._position(endpoint):
                    busy.append(endpoint)
                elif await self._sync(endpoint, head, urgent=True):
                    self._channel.confirm_snapshot(endpoint.id)
        return busy

    async def _round(self) -> bool:
        """Returns whether snapshots that were stored have vanished."""
        for endpoint in [endpoint for endpoint in self._known if endpoint not in self._pool]:
            del self._known[endpoint]
            await self._store.expire_soon(endpoint)
        self._round_bytes = 0
        vanished = False
        endpoints = sorted(self._pool, key=self._unchanged_since)
        for start in range(0, len(endpoints), _HEADS_PER_READ):
            some = endpoints[start : start + _HEADS_PER_READ]
            for endpoint, head in zip(some, await self._store.heads(some), strict=True):
                known = self._known.get(endpoint)
                if head.encrypted and not known:
                    await self._store.keep(endpoint)  # The pod may have left the pool and come back.
                vanished |= bool(known and known.head.encrypted and not head.encrypted)
                await self._sync(endpoint, head, urgent=False)
        return vanished

    def _unchanged_since(self, endpoint: Endpoint) -> float:
        """A snapshot that is missing comes before all others."""
        known = self._known.get(endpoint)
        return known.first_read_at if known and known.head.position else 0.0

    async def _sync(self, endpoint: Endpoint, head: Head, urgent: bool) -> bool:
        """Write the snapshot, take it over, or leave it. Returns whether it is now as good as our own index."""
        ours = self._position(endpoint)
        if not ours or not self._channel.up:
            return False
        now = time.monotonic()
        history = self._index[endpoint].history
        known = self._note_head(endpoint, head, now, urgent)
        age = now - known.first_read_at
        due = urgent or age >= _REFRESH_SECONDS
        theirs = head.position
        match compare_snapshots(ours, theirs):
            case Stored.USELESS | Stored.LESS_COMPLETE:
                write = True
            case Stored.BEHIND:
                write = due
            case Stored.LEVEL:
                has_more_history = await self._merge_after_outage(endpoint, known)
                history_changed = history.revision != known.history_revision
                write = has_more_history or (due and history_changed) or age > TTL_SECONDS / 2
            case Stored.MORE_COMPLETE if due and known.takeover_attempts > 1 and theirs and theirs.reach < ours.reach:
                # No replica keeps this snapshot up to date, and replay cannot bring it forward, so it is a dead end.
                write = True
            case Stored.MORE_COMPLETE | Stored.AHEAD if not urgent:
                # If the snapshot is only ahead, we first wait a round, as our own events may be about to catch up.
                worth_trying = age > 0 or (theirs and theirs.since < ours.since)
                if worth_trying and known.takeover_attempts < _MAX_TAKEOVER_ATTEMPTS:
                    known.takeover_attempts += 1
                    self._subscribers.request_snapshot(endpoint)
                return False
            case Stored.LATER_EPOCH if age >= max(_REFRESH_SECONDS, 3 * scrape_seconds(len(self._pool), idle=True)):
                write = True  # We have scraped the engine since and seen no restart, so the stored start time is wrong.
            case verdict:
                # The snapshot has events that we have not seen, so we can confirm it only by the engine's start time.
                same_start = theirs is not None and ours.started is not None and ours.started == theirs.started
                return same_start and verdict is not Stored.LATER_EPOCH
        if write and not urgent and self._round_bytes >= _ROUND_BYTES:
            return False
        return await self._write(endpoint, head) if write else True

    def _note_head(self, endpoint: Endpoint, head: Head, now: float, urgent: bool) -> _KnownHead:
        known = self._known.get(endpoint)
        if known is None:
            self._known[endpoint] = _KnownHead(head, now, 0, history_merged=not head.encrypted)
        elif known.head != head:
            # Another replica has written. It hears the same requests as we do, so we count our history as stored. If it
            # missed the last few, it will write again by itself. At shutdown or when asked, we do not rely on that.
            revision = known.history_revision if urgent else self._index[endpoint].history.revision
            self._known[endpoint] = _KnownHead(head, now, revision)
        return self._known[endpoint]

    async def _merge_after_outage(self, endpoint: Endpoint, known: _KnownHead) -> bool:
        """After an outage of Redis, merge the stored history into ours. Returns whether we then have more than it."""
        if self._connections != self._channel.connections:
            self._connections = self._channel.connections
            self._merge_until = time.monotonic() + _MERGE_AFTER_OUTAGE_SECONDS
        had_outage = self._connections > 1 or self._load_failed
        if known.history_merged or not had_outage or time.monotonic() > self._merge_until:
            return False
        snapshot = await self._store.load(endpoint)
        known.history_merged = True
        ours = self._position(endpoint)
        if not snapshot or not ours or compare_snapshots(ours, snapshot.position) is not Stored.LEVEL:
            return False
        self.merge_history(endpoint, snapshot, blocks_too=False)
        return len(self._index[endpoint].history) > len(snapshot.history_keys) / 8  # A stored key takes 8 bytes.

    async def _write(self, endpoint: Endpoint, old: Head) -> bool:
        position = self._position(endpoint)
        if not position:
            return False
        cache = self._index[endpoint]
        revision = cache.history.revision
        snapshot = cache.snapshot(position, time.time())
        snapshot.sessions = self._sessions.on(endpoint)
        self._round_bytes += snapshot.nbytes
        if head := await self._store.replace(endpoint, old, snapshot):
            self._known[endpoint] = _KnownHead(head, time.monotonic(), revision, history_merged=True)
        return True  # If another replica wrote first, its snapshot is just as new.

    def _position(self, endpoint: Endpoint) -> Position | None:
        position = self._subscribers.position(endpoint) if endpoint in self._pool else None
        return position and replace(position, anchors=len(self._index[endpoint].blocks.anchors.ancestors))

    def _merge_sessions(self, endpoint: Endpoint, snapshot: Snapshot) -> None:
        for session in snapshot.sessions:
            if not self._sessions.endpoint_of(session):
                self._sessions.pin(session, endpoint)

    def _receive(self, message: PeerMessage) -> None:
        for address in message.stored:
            if confirmed := self._confirmations.get(address):
                confirmed.set()
        if wanted := set(filter(None, map(self._pool.find, message.wanted))):
            self._wanted |= dict.fromkeys(wanted, time.monotonic() + _ANSWER_SECONDS)
            self._asked.set()
