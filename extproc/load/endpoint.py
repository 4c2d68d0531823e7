"""The prompts in flight on one endpoint, and how much of each is still to be computed."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter

from extproc.load.accuracy import EventCoverage, PredictionWindow
from extproc.types import BlockKeys, Endpoint

_INITIAL_PREFILL_RATE = 10_000.0  # We assume this many tokens a second until we have measured the endpoint's own rate.
_packed = attrgetter("packed")


@dataclass(slots=True, eq=False)
class InFlightPrompt:
    """One prompt of a request in flight. A batch has several."""

    endpoint: Endpoint
    blocks: BlockKeys
    exact: bool  # Whether its ids are the engine's own, so that KV events can confirm its blocks.
    confirmed: int  # The number of leading blocks that events place on the endpoint.
    done: float  # The leading tokens that need no more prefill: cached, computed, or left to an earlier prompt.
    new_tokens: int = 0  # The tokens that the endpoint lacked when it was routed, which the engine should announce.
    routed_at: float = 0


class EndpointLoad:
    """Counts one endpoint's requests, their distinct prompt tokens, and their remaining prefill.

    Remaining prefill falls as KV events confirm a prompt's blocks. Where events cannot do that, because the engine
    publishes none or the ids are approximate, it is estimated from the endpoint's prefill rate.
    """

    def __init__(self, endpoint: Endpoint, now: float) -> None:
        self.endpoint = endpoint
        self.requests = 0
        self.peak_requests = 0  # The most requests at once since the engine's gauges were last read.
        self.tokens = 0  # A prefix that several prompts share counts once, as it does in the engine's cache.
        self.prefilling: list[InFlightPrompt] = []  # The prompts that are not computed yet, in order of arrival.
        self.unconfirmed: dict[InFlightPrompt, None] = {}  # The prompts with blocks that no event has announced yet.
        self.prefill_rate = _INITIAL_PREFILL_RATE
        self.coverage = EventCoverage(endpoint)
        self.predictions = PredictionWindow(endpoint)
        self._sorted: list[BlockKeys] = []  # In sorted order, a prompt shares its longest prefix with a neighbour.
        self._estimated_at = now

    @property
    def needs_estimate(self) -> bool:
        """Whether some remaining prefill falls with time, and not with events."""
        if not self.prefilling:
            return False
        return not (self.coverage.reliable and all(prompt.exact for prompt in self.prefilling))

    def remaining_prefill(self) -> tuple[float, float]:
        """The tokens still to compute, and their attention pairs: each attends to every token before it."""
        tokens = 0.0
        squares = 0.0
        for prompt in self.prefilling:
            tokens += prompt.blocks.tokens - prompt.done
            squares += prompt.blocks.tokens**2 - prompt.done**2
        return tokens, squares / 2

    def shared(self, blocks: BlockKeys) -> int:
        """The leading tokens that these blocks have in common with any prompt in flight."""
        return self._shared_with_neighbours(blocks, self._position(blocks))

    def add(self, prompt: InFlightPrompt, now: float) -> None:
        self.estimate_progress(now)
        blocks = prompt.blocks
        prompt.new_tokens = int(blocks.tokens - prompt.done)
        prompt.routed_at = now
        position = self._position(blocks)
        self.tokens += blocks.tokens - self._shared_with_neighbours(blocks, position)
        self._sorted.insert(position, blocks)
        if prompt.confirmed < len(blocks.keys) or not prompt.exact:
            self.prefilling.append(prompt)

    def remove(self, prompt: InFlightPrompt, computed: bool) -> None:
        position = self._position(prompt.blocks)
        del self._sorted[position]
        self.tokens -= prompt.blocks.tokens - self._shared_with_neighbours(prompt.blocks, position)
        if prompt in self.prefilling:
            if not computed:
                self._reassign_prefix(prompt)
            self.prefilling.remove(prompt)

    def confirm(self, stored: set[int], block_size: int, is_plain: bool) -> list[InFlightPrompt]:
        """Advance each prompt over the keys that the engine has just stored. Returns those now wholly confirmed.

        Only a plain cache announces every block, and the one that ends a prompt.
        """
        finished = []
        for prompt in self.unconfirmed:
            blocks = prompt.blocks
            reached = prompt.confirmed
            # A prompt that was routed before we knew the engine's block size may have smaller blocks than the engine.
            step = max(block_size // blocks.block_size, 1)
            while reached + step <= len(blocks.keys) and blocks.keys[reached + step - 1] in stored:
                reached += step
            if not is_plain and not stored.isdisjoint(blocks.keys[reached:]):
                reached = next(end for end in range(len(blocks.keys), 0, -1) if blocks.keys[end - 1] in stored)
            if reached > prompt.confirmed:
                self.coverage.prompt_confirmed()
                prompt.confirmed = reached
                prompt.done = max(prompt.done, reached * blocks.block_size)
            if prompt.exact and reached + step > (len(blocks.keys) if is_plain else blocks.reusable):
                finished.append(prompt)
        if finished:
            gone = set(finished)
            self.prefilling = [prompt for prompt in self.prefilling if prompt not in gone]
        return finished

    def estimate_progress(self, now: float) -> None:
        """Assume that the engine prefills, in order and at its usual rate, the prompts that events cannot track."""
        tokens = (now - self._estimated_at) * self.prefill_rate
        self._estimated_at = now
        untracked = [prompt for prompt in self.prefilling if not (prompt.exact and self.coverage.reliable)]
        for prompt in untracked:
            remaining = prompt.blocks.tokens - prompt.done
            if remaining > tokens:
                prompt.done += tokens
                return
            tokens -= remaining
            self.prefilling.remove(prompt)

    def _reassign_prefix(self, aborted: InFlightPrompt) -> None:
        """Later prompts that relied on an aborted one to compute their shared prefix must now compute it themselves."""
        covered = aborted.done
        for prompt in self.prefilling[self.prefilling.index(aborted) + 1 :]:
            shared = prompt.blocks.shared(aborted.blocks)
            if shared > covered:
                if prompt.done <= shared:
                    prompt.done = max(min(prompt.done, covered), prompt.confirmed * prompt.blocks.block_size)
                covered = shared

    def _position(self, blocks: BlockKeys) -> int:
        return bisect_left(self._sorted, blocks.packed, key=_packed)

    def _shared_with_neighbours(self, blocks: BlockKeys, position: int) -> int:
        neighbours = self._sorted[max(position - 1, 0) : position + 1]
        return max(map(blocks.shared, neighbours), default=0)
