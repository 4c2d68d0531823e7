"""How full each endpoint is: the ledger, with what only the engine's gauges can show.

The ledger is always current and the gauges are a second old, so a gauge is never used as it is. Each reading only
teaches us a correction: traffic that bypassed the picker, memory taken by output, and a queue inside the engine.
Stale gauges mean no correction, and never a full endpoint.
"""

from dataclasses import dataclass

import numpy as np

from extproc.types import Floats

STEP_TOKENS = 8192  # What an engine computes in one step. With more queued, a new prompt cannot begin.
_LONG_QUEUE = 5
_STALE_SECONDS = 3.0
_FIRST_OUTPUT_TOKENS = 256.0


@dataclass(slots=True)
class Load:
    """By slot."""

    requests: Floats
    tokens: Floats  # Distinct prompt tokens of those requests.
    queued: Floats  # Prompt tokens still to compute.
    pairs: Floats  # Each of those tokens, times the tokens before it.
    memory: Floats  # Cache tokens that the requests hold or will need.
    capacity: Floats  # Infinite where unknown.
    output: Floats  # Cache tokens that one more request will take beyond its prompt.
    waiting: Floats  # Requests queued inside the engine.

    def pressure(self) -> Floats:
        """From 1 up, the endpoint cannot begin another request."""
        return np.maximum(
            np.maximum(self.queued / STEP_TOKENS, self.waiting / _LONG_QUEUE), self.memory / self.capacity
        )


class Capacity:
    def __init__(self) -> None:
        self._rows = np.zeros((6, 0))
        self._read_at: dict[int, float] = {}

    def add(self, slot: int) -> None:
        self._rows = np.pad(self._rows, ((0, 0), (0, max(slot + 1 - self._rows.shape[1], 0))))
        self._rows[:2, slot] = np.inf, _FIRST_OUTPUT_TOKENS
        self._forget(slot)

    def describe(self, slot: int, tokens: int) -> None:
        self._rows[0, slot] = tokens

    def observe(
        self, slot: int, now: float, running: float, waiting: float, usage: float | None, ledger: Floats, peak: int
    ) -> None:
        """`ledger` is the slot's column of the ledger, and `peak` its most requests since the last reading."""
        requests, tokens, queued, _ = ledger
        capacity, output = self._rows[:2, slot]
        # The gauge may still count requests that have just ended, hence the peak.
        hidden = max(running + waiting - peak, 0)
        excess = max(min(usage, 1) * capacity - (tokens - queued), 0) if usage and capacity < np.inf else 0.0
        if excess and requests and running and not hidden:
            output += 0.3 * (min(excess / running, capacity / 4) - output)
        hidden_tokens = max(excess - output * requests, 0) if hidden else 0
        # An engine with a queue is running all that it can, so whatever is beyond that number waits.
        at_once = hidden + requests - waiting if waiting else np.inf
        self._rows[1:, slot] = output, hidden, hidden_tokens, min(hidden, waiting), at_once
        self._read_at[slot] = now

    def expire(self, now: float) -> None:
        for slot in [slot for slot, at in self._read_at.items() if now - at > _STALE_SECONDS]:
            self._forget(slot)

    def load(self, ledger: Floats, typical_prompt: float) -> Load:
        capacity, output, hidden, hidden_tokens, hidden_waiting, at_once = self._rows
        requests, tokens = ledger[0] + hidden, ledger[1] + hidden_tokens
        queued, memory = ledger[2] + hidden_waiting * typical_prompt, tokens + ledger[0] * output
        return Load(requests, tokens, queued, ledger[3], memory, capacity, output, np.maximum(requests - at_once, 0))

    def _forget(self, slot: int) -> None:
        self._rows[2:, slot] = 0, 0, 0, np.inf
        self._read_at.pop(slot, None)
