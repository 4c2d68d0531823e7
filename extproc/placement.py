"""Choosing an endpoint for a job, and booking it there. Nothing here awaits."""

from dataclasses import replace

import numpy as np
import structlog

from extproc.fleet import Fleet
from extproc.load.capacity import Load
from extproc.load.endpoint import InFlightPrompt
from extproc.load.tracker import MAX_PARTS, Booking
from extproc.scheduling import adapters
from extproc.scheduling.request import Choice, TokenizedRequest
from extproc.telemetry.metrics import Metrics
from extproc.types import BlockKeys, Endpoint, Overlap, Prompt, RequestKeys, Slots

log = structlog.get_logger()
_FULL_CACHE = 0.8


class Placement:
    def __init__(self, fleet: Fleet, metrics: Metrics, prefill_min_tokens: int) -> None:
        self.fleet, self._metrics, self._prefill_min_tokens = fleet, metrics, prefill_min_tokens

    def choose(
        self, job: TokenizedRequest, overlap: Overlap | None = None, why_not: dict[int, str] | None = None
    ) -> Choice | None:
        """None if no endpoint may take the job."""
        fleet, prompt = self.fleet, job.prompt
        slots = fleet.eligibility.destinations(job.request.subset, prompt.model, _contexts(prompt), why_not)
        if not len(slots):
            return None
        try:
            choice = self._cheapest(job, overlap or self.overlap(job.keys), slots)
        except Exception:
            log.exception("scoring failed; routing on load")
            self._metrics.fallbacks.labels("error").inc()
            job.prompt = Prompt("none", (), prompt.length, prompt.model, exact=False)
            job.keys = RequestKeys(job.prompt, lambda _: [])
            choice = self._cheapest(job, self.overlap(job.keys), slots)
        if (home := fleet.sessions.home(job.session)) and home.slot in slots:
            # The others keep their costs, since a gateway may have to fall back on them.
            choice.endpoint, choice.position = home, slots.tolist().index(home.slot)
            if why_not is not None:
                why_not.update(dict.fromkeys(set(slots.tolist()) - {home.slot}, "the session lives elsewhere"))
        if choice.endpoint.spec.role and job.keys.count and choice.uncached >= self._prefill_min_tokens:
            choice.prefill = self._prefiller(choice)
        return choice

    def overlap(self, keys: RequestKeys) -> Overlap:
        fleet = self.fleet
        fleet.ledger.expire(slack=0.25)
        overlap = fleet.index.overlap(keys)
        fleet.ledger.credit(keys, overlap.expected)
        if not keys.reads_cache:
            overlap.cached[:] = overlap.expected[:] = 0
        return overlap

    def load(self) -> Load:
        return self.fleet.capacity.load(self.fleet.ledger.load(), self.fleet.ledger.typical_prefill)

    def pressure(self, choice: Choice) -> float:
        """Below 1, the chosen endpoint can begin this job at once."""
        load, slot = self.load(), choice.endpoint.slot
        prefill = self.pressure(choice.prefill) if choice.prefill else 0.0
        if not load.requests[slot]:
            return prefill
        needed = self._new_memory(choice.job, choice.endpoint) + load.output[slot]
        return float(max(prefill, load.pressure()[slot], (load.memory[slot] + needed) / load.capacity[slot]))

    def saturation(self, slots: Slots | None = None) -> float:
        """The mean pressure. From 1 up, the pool has more work than it can begin."""
        if slots is None:
            slots = np.array([each.slot for each in self.fleet.pool if not each.facts.asleep], np.intp)
        load = self.load()
        # A cache is never quite full, since the request that would fill it has to wait.
        pressure = np.maximum(load.pressure(), load.memory / load.capacity / _FULL_CACHE)
        return float(pressure[slots].mean()) if len(slots) else 0.0

    def book(
        self, endpoint: Endpoint, job: TokenizedRequest, overlap: Overlap, prefilled: bool = False, home: bool = True
    ) -> Booking:
        """`prefilled` if another endpoint computes the prompt, and `home` if the job's session should return here."""
        fleet, keys, slot = self.fleet, job.keys, endpoint.slot
        size = fleet.index[endpoint].block_size
        parts = [
            InFlightPrompt(
                endpoint, chain, keys.exact, int(overlap.cached[row, slot]) // size, float(overlap.expected[row, slot])
            )
            for row, chain in enumerate(keys.at(size)[:MAX_PARTS])
        ]
        if rest := keys.length - sum(part.chain.tokens for part in parts):
            keyless = BlockKeys(np.empty((0, 2), np.uint64), size, rest)
            parts.append(InFlightPrompt(endpoint, keyless, False, 0, float(overlap.expected[MAX_PARTS:, slot].sum())))
        if prefilled:
            parts = [replace(part, done=part.chain.tokens) for part in parts]
        if job.adapter and (job.adapter in endpoint.facts.adapters or not endpoint.facts.models):
            adapters.note_use(endpoint.facts, job.adapter)
        if session := job.session if home else None:
            fleet.sessions.settle(session, endpoint)
        fleet.failures.picked(endpoint)
        return fleet.ledger.book(endpoint, parts, session=session)

    def _cheapest(self, job: TokenizedRequest, overlap: Overlap, slots: Slots) -> Choice:
        fleet, expected = self.fleet, overlap.expected.sum(axis=0)
        prices = (
            [adapters.price(fleet.pool[slot].facts, job.adapter) for slot in slots.tolist()] if job.adapter else None
        )
        prefix = self._deepest_key(job.keys, overlap, slots)
        costs = fleet.chooser.costs(slots, job.keys.length, expected, prefix, prices, self.load())
        position = fleet.chooser.cheapest(costs)
        return Choice(job, overlap, costs, position, fleet.pool[slots[position]])

    def _prefiller(self, decode: Choice) -> Choice | None:
        job = decode.job
        if not len(slots := self.fleet.eligibility.prefillers(job.prompt.model, _contexts(job.prompt))):
            return None
        choice = self._cheapest(job, decode.overlap, slots)
        return None if choice.endpoint is decode.endpoint else choice

    def _deepest_key(self, keys: RequestKeys, overlap: Overlap, slots: Slots) -> int | None:
        if not keys.count:
            return None
        best = self.fleet.pool[slots[overlap.expected[0, slots].argmax()]]
        chain = keys.at(self.fleet.index[best].block_size)[0]
        blocks = min(int(overlap.expected[0, best.slot]) // chain.block_size, len(chain.keys))
        return chain.keys[blocks - 1] if blocks else None

    def _new_memory(self, job: TokenizedRequest, endpoint: Endpoint) -> int:
        """Blocks that running requests already hold take no more room."""
        chains = job.keys.at(self.fleet.index[endpoint].block_size)[:MAX_PARTS]
        return job.keys.length - sum(map(self.fleet.ledger[endpoint].shared, chains))


def _contexts(prompt: Prompt) -> tuple[int, int]:
    """The context that it needs to begin, and to give all the output that it asks for."""
    longest = max(map(len, prompt.sequences), default=0) if prompt.exact else 0
    return longest + 1, longest + prompt.output
