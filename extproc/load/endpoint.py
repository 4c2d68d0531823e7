"""The work in flight on one endpoint: its prompts, and how much of each is still to be computed."""

from bisect import bisect_left
from dataclasses import dataclass

from extproc.types import BlockKeys, Endpoint

_FIRST_RATE = 10_000.0  # Prefill tokens a second, until we have seen the endpoint's own.
_SILENT_AFTER = 3


@dataclass(slots=True, eq=False)
class InFlightPrompt:
    """One prompt of a booking."""

    endpoint: Endpoint
    chain: BlockKeys
    exact: bool  # Whether events could confirm its blocks.
    confirmed: int  # Leading blocks that events place on the endpoint.
    done: float  # Leading tokens that it need not compute: cached, computed, or left to an earlier prompt.
    novel: int = 0  # Tokens that were new to the endpoint, and that its engine should therefore announce.
    booked_at: float = 0


@dataclass(slots=True)
class Tally:
    """Prompt tokens of some requests: all of them, those we expected to be cached, and those the engine found."""

    requests: int = 0
    tokens: float = 0
    expected: float = 0
    found: float = 0

    def add(self, tokens: float, expected: float, found: float = 0) -> None:
        self.requests += 1
        self.tokens += tokens
        self.expected += expected
        self.found += found


class EndpointLoad:
    def __init__(self, endpoint: Endpoint, now: float) -> None:
        self.endpoint = endpoint
        self.requests = 0
        self.peak = 0  # The most requests since the gauges were last read.
        self.tokens = 0  # Distinct prompt tokens in flight.
        self.waiting: list[InFlightPrompt] = []  # Not yet computed, in order of arrival.
        self.unconfirmed: dict[InFlightPrompt, None] = {}
        # New prompts in a row that ended well, and that were met by no event at all, or by none that matched.
        self.silent = self.unmatched = 0
        self.unannounced = 0  # The new tokens of the silent ones.
        self.booked, self.reported = Tally(), Tally()
        self.differed_at = 0  # The requests in `booked` when the engine's counters first disagreed with it.
        self.rate = _FIRST_RATE
        self._prompts: list[BlockKeys] = []  # Sorted, so a prompt's longest shared prefix is with a neighbour.
        self._advanced_at = now

    @property
    def heard(self) -> bool:
        """Whether we can count on events to report this endpoint's progress."""
        return self.endpoint.facts.publishes and self.silent + self.unmatched < _SILENT_AFTER

    @property
    def guessing(self) -> bool:
        return bool(self.waiting) and not (self.heard and all(part.exact for part in self.waiting))

    def prefill(self) -> float:
        return sum(part.chain.tokens - part.done for part in self.waiting)

    def pairs(self) -> float:
        """Of tokens: each one still to compute attends to all those before it."""
        return sum(part.chain.tokens**2 - part.done**2 for part in self.waiting) / 2

    def shared(self, chain: BlockKeys) -> int:
        """Leading tokens that it has in common with any prompt in flight."""
        return self._shared(chain, self._position(chain))

    def add(self, part: InFlightPrompt, now: float) -> None:
        self.advance(now)
        part.novel, part.booked_at = int(part.chain.tokens - part.done), now
        position = self._position(part.chain)
        self.tokens += part.chain.tokens - self._shared(part.chain, position)
        self._prompts.insert(position, part.chain)
        if part.confirmed < len(part.chain.keys) or not part.exact:
            self.waiting.append(part)

    def remove(self, part: InFlightPrompt, computed: bool) -> None:
        position = self._position(part.chain)
        del self._prompts[position]
        self.tokens -= part.chain.tokens - self._shared(part.chain, position)
        if part in self.waiting:
            if not computed:
                self._hand_over(part)
            self.waiting.remove(part)

    def confirm(self, stored: set[int], block_size: int) -> list[InFlightPrompt]:
        """Follow each prompt through the blocks just stored. Returns the prompts that are now wholly confirmed."""
        whole = []
        for part in self.unconfirmed:
            chain, reached = part.chain, part.confirmed
            step = max(block_size // chain.block_size, 1)  # It may have been booked before we knew the block size.
            while reached + step <= len(chain.keys) and chain.keys[reached + step - 1] in stored:
                reached += step
            if reached > part.confirmed:
                self.unmatched = 0
                part.confirmed, part.done = reached, max(part.done, reached * chain.block_size)
            if part.exact and reached + step > len(chain.keys):
                whole.append(part)
        if whole:
            finished = set(whole)
            self.waiting = [part for part in self.waiting if part not in finished]
        return whole

    def hear(self, now: float) -> None:
        facts = self.endpoint.facts
        self.silent = self.unannounced = 0
        facts.heard_at, facts.computed = now, facts.computed and 0

    def missed(self, part: InFlightPrompt) -> None:
        if part.novel < 2 * part.chain.block_size:
            return
        heard_at = self.endpoint.facts.heard_at
        if heard_at is None or heard_at < part.booked_at:
            self.silent += 1
            self.unannounced += part.novel
        else:
            self.unmatched += part.exact

    def advance(self, now: float) -> None:
        """Where events cannot tell, assume that the endpoint works through its prompts in order at its usual rate."""
        budget, self._advanced_at = (now - self._advanced_at) * self.rate, now
        for part in [part for part in self.waiting if not (part.exact and self.heard)]:
            left = part.chain.tokens - part.done
            if left > budget:
                part.done += budget
                return
            budget -= left
            self.waiting.remove(part)

    def _hand_over(self, aborted: InFlightPrompt) -> None:
        """Later prompts that counted on an aborted one for a shared prefix must now compute it themselves."""
        covered = aborted.done
        for part in self.waiting[self.waiting.index(aborted) + 1 :]:
            if (shared := part.chain.shared(aborted.chain)) > covered:
                if part.done <= shared:
                    part.done = max(min(part.done, covered), part.confirmed * part.chain.block_size)
                covered = shared

    def _position(self, chain: BlockKeys) -> int:
        return bisect_left(self._prompts, chain.packed, key=lambda other: other.packed)

    def _shared(self, chain: BlockKeys, position: int) -> int:
        return max(map(chain.shared, self._prompts[max(position - 1, 0) : position + 1]), default=0)
