"""What a pick would do, as JSON: the tokens, what each endpoint holds and would cost, and why any is ruled out."""

from typing import Any

from extproc.picker import Picker
from extproc.prompts.media import known_ids
from extproc.types import Request

TERMS = ("queued", "uncached", "attention", "overflow", "stall", "decode", "drawn", "adapter", "crowding")


async def explain(picker: Picker, request: Request) -> dict[str, Any]:
    job, placement, why_not = await picker.read(request), picker.placement, dict[int, str]()
    choice, fleet = placement.choose(job, why_not=why_not), placement.fleet
    overlap = choice.overlap if choice else placement.overlap(job.keys)
    cached, expected = overlap.cached.sum(axis=0), overlap.expected.sum(axis=0)
    rows: dict[int, dict[str, Any]] = {
        endpoint.slot: {
            "address": endpoint.address,
            "cached_tokens": int(cached[endpoint.slot]),
            "expected_tokens": int(expected[endpoint.slot]),
            "in_flight": fleet.ledger[endpoint].requests,
            "cost": None,
            "terms": None,
            "ruled_out": why_not.get(endpoint.slot),
        }
        for endpoint in fleet.pool
    }
    if choice:
        for at, slot in enumerate(choice.costs.slots.tolist()):
            rows[slot]["cost"] = float(choice.costs.total[at])
            rows[slot]["terms"] = {name: float(getattr(choice.costs, name)[at]) for name in TERMS}
    prefill, prompt = choice and choice.prefill, job.prompt
    listed = {name for endpoint in fleet.pool for name in endpoint.facts.names}
    return {
        "picked": choice and choice.endpoint.address,
        "prefiller": prefill and prefill.endpoint.address,
        "token_source": prompt.source,
        "fallback": prompt.fallback,
        "tokens": prompt.length,
        "model": prompt.model,
        "model_listed": prompt.model in listed if prompt.model and listed else None,
        "adapter": job.adapter,
        "priority": job.priority,
        "prompts": [known_ids(ids).tolist() for ids in prompt.sequences if prompt.source != "approximate"],
        "endpoints": list(rows.values()),
    }
