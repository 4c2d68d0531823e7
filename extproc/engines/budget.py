"""One budget in bytes for the KV events that this process has received and not yet applied, whatever the pool's size.

A live message that does not fit is dropped, and shows as a gap. A replay waits for room instead, since nothing is lost
by asking later. Each has a budget of its own, so a flood of live messages cannot stop the replay that would mend it.
"""

import asyncio
from collections.abc import Sized

_SHARED_BYTES = 32 * 2**20  # Live messages of any endpoint may take this much.
_PRIVATE_BYTES = 16 * 2**20  # This is split evenly, so that one engine's flood costs a quiet engine nothing.
REPLAY_BYTES = 16 * 2**20  # One replay is cut off at this size, and the rest is asked for once it has been applied.
_ALL_REPLAYS_BYTES = 3 * REPLAY_BYTES


class EventBudget:
    """The totals of every `Account`. A worker reads only some of the pool, and has that share of the live budget."""

    def __init__(self, pool: Sized, read_here: Sized) -> None:
        self.pool = pool
        self.read_here = read_here
        self.live = 0
        self.replayed = 0
        self.replay_ended = asyncio.Event()
        # Decoding a large message takes several times its size. Threads share the GIL, so taking turns costs nothing.
        self.large_decode = asyncio.Lock()
        self.next_step = asyncio.Lock()  # Subscribers that wake together pass through this, one in a turn of the loop.


class Account:
    """What one endpoint holds of the budget."""

    def __init__(self, budget: EventBudget) -> None:
        self.budget = budget
        self._live = 0
        self._replayed = 0

    def admit_live(self, size: int) -> bool:
        budget = self.budget
        pool_size = len(budget.pool)
        shared_is_full = budget.live * pool_size >= _SHARED_BYTES * len(budget.read_here)
        if shared_is_full and (self._live + size) * pool_size > _PRIVATE_BYTES:
            return False
        self._live += size
        budget.live += size
        return True

    def release_live(self, size: int) -> None:
        self._live -= size
        self.budget.live -= size

    async def reserve_replay(self) -> int:
        """Returns how many bytes a replay may take. Call `hold_replayed` once it is known how many it took."""
        budget = self.budget
        # Endpoints that hold batches already could wait for each other for ever, so they take whatever room is left.
        while not self._replayed and budget.replayed + REPLAY_BYTES > _ALL_REPLAYS_BYTES:
            budget.replay_ended.clear()
            await budget.replay_ended.wait()
        room = min(max(_ALL_REPLAYS_BYTES - budget.replayed, 0), REPLAY_BYTES)
        self.hold_replayed(self._replayed + room)
        return room

    @property
    def replayed(self) -> int:
        return self._replayed

    def hold_replayed(self, size: int) -> None:
        """Set the size of the replayed batches that the endpoint holds."""
        if size < self._replayed:
            self.budget.replay_ended.set()
        self.budget.replayed += size - self._replayed
        self._replayed = size
