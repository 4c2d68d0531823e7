"""What the steps of scheduling pass to each other: a tokenized request, its costs, and the endpoint chosen for it."""

from dataclasses import dataclass, field

from extproc.load.results import SentRequest
from extproc.types import Endpoint, Floats, Overlap, Prompt, Request, RequestKeys, Slots


@dataclass(slots=True, eq=False)
class TokenizedRequest:
    """A request with everything about it that does not depend on the pool's load."""

    http: Request
    prompt: Prompt
    keys: RequestKeys
    adapter: str | None = None
    served_name: str | None = None  # The model or adapter that an endpoint must serve.
    session: int | None = None  # A keyed digest of the session header.
    priority: int = 0
    tenant: str = ""
    body_bytes: int = 0  # With workers the body itself stays in the worker.
    stores_response: Endpoint | None = None  # The endpoint that has the stored response which the request needs.
    # Flow control sets this to the tokens that the cheapest endpoint lacks, and the queue is ordered by it.
    uncached: float = field(init=False)

    def __post_init__(self) -> None:
        self.uncached = max(self.prompt.length, 1)

    @property
    def signature(self) -> int:
        return hash((self.http.path, self.prompt.model, self.http.headers.get("authorization")))

    def as_sent(self, endpoint: Endpoint, prefiller: Endpoint | None, overlap: Overlap) -> SentRequest:
        """The request as the outlier detector knows it. Call this after its prompt has been looked up."""
        blocks = None
        for prompts in self.keys.by_block_size.values():
            blocks = prompts[0] if prompts else None
        # The checksum misses the middle of a long body, and the last block's key covers that.
        fingerprint = self.http.fingerprint ^ (blocks.keys[-1] if blocks and len(blocks.keys) else 0)
        expected = overlap.expected[0] if blocks else None
        return SentRequest(endpoint, prefiller, fingerprint, self.signature, self.session, blocks, expected)


@dataclass(slots=True)
class Costs:
    """Each term of the cost for each candidate, in the order of `slots`. `cost.py` explains the terms."""

    slots: Slots
    prefix: int | None  # The key of the last block of the longest prefix that any candidate holds.
    queued: Floats
    uncached: Floats
    attention: Floats
    overflow: Floats
    recompute_penalty: Floats
    spread_penalty: Floats
    adapter: Floats
    second_prefill: Floats
    load_factor: Floats
    total: Floats


@dataclass(slots=True)
class Choice:
    """Where a request would go. Nothing is reserved yet."""

    request: TokenizedRequest
    overlap: Overlap
    costs: Costs
    position: int  # The position of `endpoint` among the candidates in `costs`.
    endpoint: Endpoint
    prefill: "Choice | None" = None  # The endpoint that computes the prompt, if that is not the same one.

    @property
    def uncached(self) -> float:
        return float(self.costs.uncached[self.position])
