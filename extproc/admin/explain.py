"""A choice as JSON: the tokens, and what each endpoint holds and would cost."""

from typing import Any

from extproc.fleet import Fleet
from extproc.picker import Choice
from extproc.prompts.media import known_ids

_TERMS = ("queued", "uncached", "stall", "drawn", "crowding")


def explanation(choice: Choice, fleet: Fleet) -> dict[str, Any]:
    cached, expected = choice.overlap.cached.sum(axis=0), choice.overlap.expected.sum(axis=0)
    positions = {slot: position for position, slot in enumerate(choice.costs.slots.tolist())}
    endpoints = []
    for endpoint in fleet.pool:
        at = positions.get(endpoint.slot)
        endpoints.append(
            {
                "address": endpoint.address,
                "cached_tokens": int(cached[endpoint.slot]),
                "expected_tokens": int(expected[endpoint.slot]),
                "in_flight": fleet.ledger[endpoint].requests,
                "cost": None if at is None else float(choice.costs.total[at]),
                "terms": None if at is None else {name: float(getattr(choice.costs, name)[at]) for name in _TERMS},
            }
        )
    return {
        "picked": choice.endpoint.address,
        "token_source": choice.prompt.source,
        "prompts": [
            known_ids(ids).tolist() for ids in choice.prompt.sequences if choice.prompt.source != "approximate"
        ],
        "endpoints": endpoints,
    }
