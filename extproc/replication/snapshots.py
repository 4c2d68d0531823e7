"""Keeps each endpoint's stored snapshot fresh, and takes it over when it is better than what we know.

There is no leader. Every replica compares its own position with the stored one, and whichever is first to find it
due writes.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Protocol

from extproc.fleet import Fleet
from extproc.index.snapshot import Position, Snapshot
from extproc.replication.channel import Channel
from extproc.replication.client import RedisError
from extproc.replication.messages import PeerMessage
from extproc.replication.precedence import Stored, compare
from extproc.replication.store import KEPT_SECONDS, Head, Store
from extproc.telemetry.checks import Checks
from extproc.types import Endpoint

ROUND_SECONDS = 2.0
REFRESH_SECONDS = 6.0  # With the rounds, a change is stored within ten seconds.
_ANSWER_SECONDS, _SETTLE_SECONDS = 1.0, 0.02
_RECONCILE_SECONDS = 30.0
_LOST = "Redis lost its data, so snapshots are being written again. Until then a starting replica may be cold."


class Followers(Protocol):
    def position(self, endpoint: Endpoint) -> Position | None:
        """None while what we know of the endpoint is being loaded, cleared or brought through a batch."""

    def seek_snapshot(self, endpoint: Endpoint) -> None:
        """Try to take over the stored snapshot."""


@dataclass(slots=True)
class _Seen:
    head: Head
    at: float
    history: int  # Our history's revision at that time.
    sought: int = 0
    merged: bool = False


class Snapshots:
    def __init__(self, store: Store, channel: Channel, fleet: Fleet, followers: Followers, checks: Checks) -> None:
        self._store, self._channel, self._fleet, self._followers = store, channel, fleet, followers
        self._checks = checks
        self._seen: dict[Endpoint, _Seen] = {}
        self._wanted: dict[Endpoint, float] = {}  # With the time at which the asker gives up.
        self._asked = asyncio.Event()
        self._answers: dict[str, asyncio.Event] = {}
        self._joins, self._reconcile_until = 0, 0.0
        self._missed = False  # Whether a load has failed.
        channel.on_news = self._hear

    async def load(self, endpoint: Endpoint) -> Snapshot | None:
        await self._channel.tried.wait()
        with contextlib.suppress(RedisError):
            if self._channel.up:
                return await self._store.load(endpoint)
        self._missed = True
        return None

    async def load_fresh(self, endpoint: Endpoint) -> Snapshot | None:
        """The snapshot, once a running replica has brought it up to date. None if none does."""
        if not self._channel.listeners:
            return None
        answer = self._answers[endpoint.address] = asyncio.Event()
        self._channel.say(wanted=endpoint.address)
        try:
            await asyncio.wait_for(answer.wait(), _ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            self._answers.pop(endpoint.address, None)
        return await self.load(endpoint)

    async def run(self) -> None:
        await self._channel.tried.wait()
        while True:
            if self._channel.up:
                try:
                    self._checks.report("snapshots", _LOST if await self._round() else None)
                except RedisError as error:
                    self._checks.report("snapshots", f"{error} Until then a starting replica may be cold.")
            await asyncio.sleep(ROUND_SECONDS)

    async def answer(self) -> None:
        while True:
            await self._asked.wait()
            self._asked.clear()
            wanted, self._wanted = self._wanted, {}
            unsettled = await self.store_now(list(wanted))
            if again := {each: wanted[each] for each in unsettled if wanted[each] > time.monotonic()}:
                self._wanted = again | self._wanted
                asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._asked.set)

    async def store_now(self, endpoints: list[Endpoint]) -> list[Endpoint]:
        """Returns those that have no position at the moment, as in the middle of a large batch."""
        unsettled = []
        with contextlib.suppress(RedisError):
            for endpoint, head in zip(endpoints, await self._store.heads(endpoints), strict=True):
                if not self._position(endpoint):
                    unsettled.append(endpoint)
                elif await self._sync(endpoint, head, urgent=True):
                    self._channel.say(stored=endpoint.address)
        return unsettled

    async def _round(self) -> bool:
        """Returns whether snapshots have vanished."""
        for endpoint in [endpoint for endpoint in self._seen if endpoint not in self._fleet.pool]:
            del self._seen[endpoint]
            await self._store.retire(endpoint)
        endpoints = list(self._fleet.pool)
        heads = dict(zip(endpoints, await self._store.heads(endpoints), strict=True))
        for endpoint in endpoints:
            if heads[endpoint].sealed and endpoint not in self._seen:
                await self._store.keep(endpoint)  # It may have been retired, and come back.
        had = [endpoint for endpoint, seen in self._seen.items() if seen.head.sealed and endpoint in heads]
        for endpoint, head in heads.items():
            await self._sync(endpoint, head, urgent=False)
        return any(not heads[endpoint].sealed for endpoint in had)

    async def _sync(self, endpoint: Endpoint, head: Head, urgent: bool) -> bool:
        """Returns whether the stored snapshot is now as good as what we know."""
        if not (ours := self._position(endpoint)) or not self._channel.up:
            return False
        history, now = self._fleet.index[endpoint].history, time.monotonic()
        seen = self._seen.get(endpoint)
        if not seen or seen.head != head:
            # If another replica wrote without some of this history, it knows so and will write again.
            revision = seen.history if seen and urgent else history.revision if seen else 0
            seen = self._seen[endpoint] = _Seen(head, now, revision, merged=not seen and not head.sealed)
        due = urgent or now - seen.at >= REFRESH_SECONDS
        match compare(ours, head.position):
            case Stored.USELESS | Stored.PATCHIER:
                write = True
            case Stored.BEHIND:
                write = due
            case Stored.LEVEL:
                write = await self._reconcile_history(endpoint, seen)
                write |= (due and history.revision != seen.history) or now - seen.at > KEPT_SECONDS / 2
            case Stored.FULLER if due and seen.sought > 1 and head.position and head.position.reach < ours.reach:
                write = True  # Nobody continues it, and we cannot bridge to it.
            case Stored.FULLER | Stored.AHEAD if not urgent:
                # One that is merely ahead gets a round in which we may catch up by ourselves.
                if (now > seen.at or (head.position and head.position.since < ours.since)) and seen.sought < 3:
                    seen.sought += 1
                    self._followers.seek_snapshot(endpoint)
                return False
            case Stored.LATER_RUN if now - seen.at >= REFRESH_SECONDS:
                write = True  # We have asked the engine since, so it is the stored time that is wrong.
            case verdict:
                # We cannot vouch for what we have not followed, unless it is plainly of the same run.
                dated = head.position and ours.started is not None and ours.started == head.position.started
                return bool(dated) and verdict is not Stored.LATER_RUN
        return await self._write(endpoint, head) if write else True

    async def _reconcile_history(self, endpoint: Endpoint, seen: _Seen) -> bool:
        """An outage leaves each replica history that the others lack. Returns whether we have more than is stored."""
        if self._joins != self._channel.joins:
            self._joins, self._reconcile_until = self._channel.joins, time.monotonic() + _RECONCILE_SECONDS
        if seen.merged or (self._joins < 2 and not self._missed) or time.monotonic() > self._reconcile_until:
            return False
        snapshot, seen.merged = await self._store.load(endpoint), True
        if not snapshot or not (ours := self._position(endpoint)) or compare(ours, snapshot.position) != Stored.LEVEL:
            return False
        self._fleet.merge_history(endpoint, snapshot, time.time())
        return len(self._fleet.index[endpoint].history) * 8 > len(snapshot.history_keys)

    async def _write(self, endpoint: Endpoint, old: Head) -> bool:
        if not (position := self._position(endpoint)):
            return False
        revision = self._fleet.index[endpoint].history.revision
        if head := await self._store.replace(endpoint, old, self._fleet.snapshot(endpoint, position, time.time())):
            self._seen[endpoint] = _Seen(head, time.monotonic(), revision, merged=True)
        return True  # If we lost the race, the winner's is as new.

    def _position(self, endpoint: Endpoint) -> Position | None:
        return self._followers.position(endpoint) if endpoint in self._fleet.pool else None

    def _hear(self, news: PeerMessage) -> None:
        for address in news.stored:
            if answer := self._answers.get(address):
                answer.set()
        if wanted := set(filter(None, map(self._fleet.pool.find, news.wanted))):
            self._wanted |= dict.fromkeys(wanted, time.monotonic() + _ANSWER_SECONDS)
            self._asked.set()
