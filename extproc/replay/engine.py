"""A model server: first come first served, chunked prefill, and an LRU prefix cache.

Output memory is reserved when a request begins, so nothing is preempted. Steps that only decode are taken in bulk.
"""

import heapq
import math
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Container
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from extproc.replay.timeline import Timeline
from extproc.replay.trace import Call

_STEP_TOKENS = 8192
_STEP_SEQUENCES = 256
_CONTEXT_SHARE = 48 / 55_000  # A token of context adds this share of a prefilled token's time to each decode step.
_DOUBLING_CONTEXT = 30_000  # At this position, attention doubles the time to prefill a token.


@dataclass(frozen=True, slots=True)
class EngineModel:
    """The defaults stand for a 32B model on two H100s."""

    cache_tokens: int = 307_200
    prefill_rate: float = 1 / 55e-6  # Tokens a second, at the start of a prompt.
    step_seconds: float = 0.012  # The time of a step with almost nothing to do.
    event_seconds: float = 0.015  # How late its KV events reach the router.


@dataclass(slots=True, eq=False)
class Flight:
    """One call, and what became of it."""

    call: Call
    arrived: float
    engine: int = -1
    found: int = 0  # Leading blocks that the engine had.
    cached: int = 0
    computed: int = 0
    first_token: float = math.inf
    ended: float = math.inf
    refused: bool = False


Run = tuple[int | None, list[int]]  # Blocks just stored, after their parent.


class Listener(Protocol):
    def first_token(self, flight: Flight) -> None: ...
    def ended(self, flight: Flight) -> None: ...
    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None: ...


class Engine:
    def __init__(
        self, number: int, model: EngineModel, block_size: int, timeline: Timeline, listener: Listener
    ) -> None:
        self._number = number
        self._model = model
        self._size = block_size
        self._timeline = timeline
        self._listener = listener
        self._token_seconds = 1 / model.prefill_rate
        self._context_seconds = _CONTEXT_SHARE / model.prefill_rate
        self.waiting: deque[Flight] = deque()
        self.gauges = (0, 0, 0.0)  # Running, waiting and memory use, as of the last step.
        self._prefilling: list[Flight] = []
        self._decoding: list[tuple[int, int, Flight]] = []  # By the step at which each ends.
        self._pins: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._cached: set[int] = set()
        self._removed: list[int] = []
        self._private = 0  # Tokens of output and of partial blocks.
        self._context = 0
        self._step = 0
        self._order = count()
        self._plan: tuple[float, int, list[tuple[Flight, int]]] | None = None  # Start, steps, prefill chunks.

    def submit(self, flight: Flight) -> None:
        flight.engine = self._number
        self.waiting.append(flight)
        if not self._plan:
            self._begin()
        elif self._plan[1] > 1:
            began, steps, _ = self._plan
            base, growth = self._decode_cost()
            linear, elapsed = base - growth / 2, self._timeline.now - began
            if (taken := int((math.sqrt(linear**2 + 2 * growth * elapsed) - linear) / growth) + 1) < steps:
                self._schedule(began, taken, [], 0)

    def _used(self) -> int:
        return len(self._pins) * self._size + self._private

    def _decode_cost(self) -> tuple[float, float]:
        """The next step's seconds, and how much longer each later one takes."""
        sequences = len(self._decoding)
        base = self._model.step_seconds + sequences * self._token_seconds + self._context * self._context_seconds
        return base, sequences * self._context_seconds

    def _begin(self) -> None:
        budget, chunks, seconds = _STEP_TOKENS - len(self._decoding), list[tuple[Flight, int]](), 0.0
        while budget and (len(chunks) < len(self._prefilling) or self._admit()):
            flight = self._prefilling[len(chunks)]
            tokens = min(flight.call.length - flight.computed, budget)
            seconds += tokens * self._token_seconds * (1 + (flight.computed + tokens / 2) / _DOUBLING_CONTEXT)
            budget -= tokens
            chunks.append((flight, tokens))
            # As in vLLM, a block can be hit from the moment that it is scheduled.
            self._cached.update(self._chunk_blocks(flight, tokens))
        running = len(self._prefilling) + len(self._decoding)
        self.gauges = running, len(self.waiting), self._used() / self._model.cache_tokens
        self._plan = None
        if chunks or self._decoding:
            self._schedule(self._timeline.now, 1 if chunks else self._decoding[0][0] - self._step, chunks, seconds)

    def _chunk_blocks(self, flight: Flight, tokens: int) -> list[int]:
        return flight.call.blocks[
            max(flight.computed // self._size, flight.found) : (flight.computed + tokens) // self._size
        ]

    def _schedule(self, began: float, steps: int, chunks: list[tuple[Flight, int]], prefill: float) -> None:
        base, growth = self._decode_cost()
        self._plan = began, steps, chunks
        self._timeline.at(began + prefill + steps * base + growth * steps * (steps - 1) / 2, self._end, self._plan)

    def _admit(self) -> bool:
        running = len(self._prefilling) + len(self._decoding)
        if not self.waiting or running >= _STEP_SEQUENCES:
            return False
        flight, pins, size = self.waiting[0], self._pins, self._size
        call = flight.call
        private = call.length - len(call.blocks) * size + call.output
        capacity = self._model.cache_tokens
        if running and self._used() + private + size * (len(call.blocks) - leading(call.blocks, pins)) > capacity:
            return False
        hits = leading(call.blocks, self._cached)
        flight.cached = flight.computed = min(hits, (call.length - 1) // size) * size
        flight.found = hits
        self._private += private
        for block in call.blocks:
            pins[block] = pins.get(block, 0) + 1
            self._idle.pop(block, None)
        for _ in range(min(len(self._idle) - (capacity - self._used()) // size, len(self._idle))):
            block, _ = self._idle.popitem(last=False)
            self._cached.discard(block)
            self._removed.append(block)
        self._prefilling.append(self.waiting.popleft())
        return True

    def _end(self, plan: tuple[float, int, list[tuple[Flight, int]]]) -> None:
        if plan is not self._plan:
            return
        _, steps, chunks = plan
        self._step += steps
        self._context += steps * len(self._decoding)
        stored: list[Run] = []
        for flight, tokens in chunks:
            call, first = flight.call, flight.computed // self._size
            if blocks := self._chunk_blocks(flight, tokens):
                stored.append((call.blocks[first - 1] if first else None, blocks))
            flight.computed += tokens
            if flight.computed == call.length:
                self._prefilling.remove(flight)
                heapq.heappush(self._decoding, (self._step + call.output - 1, next(self._order), flight))
                self._context += call.length + 1
                flight.first_token = self._timeline.now
                self._listener.first_token(flight)
        if stored or self._removed:
            self._timeline.after(self._model.event_seconds, self._listener.events, self._number, self._removed, stored)
            self._removed = []
        while self._decoding and self._decoding[0][0] <= self._step:
            self._release(heapq.heappop(self._decoding)[2])
        self._begin()

    def _release(self, flight: Flight) -> None:
        call, pins = flight.call, self._pins
        self._context -= call.length + call.output
        self._private -= call.length - len(call.blocks) * self._size + call.output
        for block in reversed(call.blocks):  # So that a prompt is evicted from its tail.
            pins[block] -= 1
            if not pins[block]:
                del pins[block]
                self._idle[block] = None
        flight.ended = self._timeline.now
        self._listener.ended(flight)


def leading(blocks: list[int], known: Container[int], also: Container[int] = ()) -> int:
    """How many leading blocks are known. A cache evicts a prompt from its end, so a binary search is enough."""
    if not blocks or (blocks[0] not in known and blocks[0] not in also):
        return 0
    return bisect_left(blocks, True, key=lambda block: block not in known and block not in also)
