"""What a pick would do, as JSON: the tokens, what each endpoint holds and would cost, and why any is ruled out."""

from typing import Any

from extproc.load.caches import CacheView
from extproc.load.tracker import LoadTracker
from extproc.picker import Picker
from extproc.prompts.media import known_ids
from extproc.scheduling.filters import RuledOut
from extproc.scheduling.pool import Pool
from extproc.types import Request

# This maps each term's public name to its field in `Costs`. A term with none is gone, and stays for the programs
# that read it.
_TERMS = {
    "queued": "queued",
    "uncached": "uncached",
    "attention": "attention",
    "overflow": "overflow",
    "stall": "recompute_penalty",
    "decode": None,
    "drawn": "spread_penalty",
    "adapter": "adapter",
    "repeat": "second_prefill",
    "crowding": "load_factor",
}


class Explainer:
    """Runs the picker's own steps up to the choice, and stops before flow control and the reservation."""

    def __init__(self, picker: Picker, pool: Pool, caches: CacheView, tracker: LoadTracker) -> None:
        self._picker = picker
        self._pool = pool
        self._caches = caches
        self._tracker = tracker

    async def explain(self, http: Request) -> dict[str, Any]:
        request = await self._picker.prepare(http)
        ruled_out: RuledOut = {}
        choice = self._picker.choose(request, ruled_out=ruled_out)
        overlap = choice.overlap if choice else self._caches.overlap(request.keys)
        cached = overlap.cached.sum(axis=0)
        expected = overlap.expected.sum(axis=0)
        rows: dict[int, dict[str, Any]] = {
            endpoint.slot: {
                "address": endpoint.address,
                "rank": endpoint.rank,
                "cached_tokens": int(cached[endpoint.slot]),
                "expected_tokens": int(expected[endpoint.slot]),
                "in_flight": self._tracker[endpoint].requests,
                "cost": None,
                "terms": None,
                "ruled_out": ruled_out.get(endpoint.slot),
            }
            for endpoint in self._pool
        }
        if choice:
            costs = choice.costs
            for position, slot in enumerate(costs.slots.tolist()):
                rows[slot]["cost"] = float(costs.total[position])
                rows[slot]["terms"] = {
                    name: float(getattr(costs, field)[position]) if field else 0.0 for name, field in _TERMS.items()
                }
        prompt = request.prompt
        listed = {name for endpoint in self._pool for name in endpoint.info.names}
        return {
            "picked": choice.endpoint.address if choice else None,
            "picked_rank": choice.endpoint.rank if choice else None,
            "prefiller": choice.prefill.endpoint.address if choice and choice.prefill else None,
            "token_source": prompt.source,
            "fallback": prompt.fallback,
            "tokens": prompt.length,
            "model": prompt.model,
            "model_listed": prompt.model in listed if prompt.model and listed else None,
            "adapter": request.adapter,
            "priority": request.priority,
            "prompts": [known_ids(ids).tolist() for ids in prompt.sequences if prompt.source != "approximate"],
            "endpoints": list(rows.values()),
        }
