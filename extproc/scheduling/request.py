"""A request with all that we have worked out about it, and where it would go."""

from dataclasses import dataclass

from extproc.scheduling.cost import Costs
from extproc.types import Endpoint, Overlap, Prompt, Request, RequestKeys


@dataclass(slots=True, eq=False)
class TokenizedRequest:
    request: Request
    prompt: Prompt
    keys: RequestKeys
    adapter: str | None = None
    session: int | None = None
    priority: int = 0
    tenant: str = ""


@dataclass(slots=True)
class Choice:
    job: TokenizedRequest
    overlap: Overlap
    costs: Costs
    position: int  # Of the winner, among the candidates in `costs`.
    endpoint: Endpoint
    prefill: "Choice | None" = None  # Where the prompt is computed, if that is another endpoint.

    @property
    def uncached(self) -> float:
        return float(self.costs.uncached[self.position])
