"""The hit rate that a pool's engines got, beside the one that was there to be had."""

from typing import Any

from extproc.scheduling.journal import Journal, Totals
from extproc.shadow.estimate import ShadowEstimate


def savings_report(journal: Journal, shadow: ShadowEstimate | None) -> dict[str, Any]:
    """It is of the mirrored or of the routed requests, whichever are more. If there are both, `also` has the rest."""
    routed = journal.totals
    live = _counts(routed) | {
        "mode": "live",
        "hit_rate": _share(routed.cached_tokens, routed.prompt_tokens),
        "saved_tokens": routed.cached_tokens,
        "predicted_requests": routed.predicted_requests,
    }
    if not shadow:
        return live
    queried, found = shadow.observed
    mirrored = _counts(shadow.totals) | {
        "mode": "shadow",
        "hit_rate": _share(found, queried),
        "saved_tokens": 0,
        "mirrored_share": _share(shadow.totals.prompt_tokens, queried),
    }
    more, fewer = (live, mirrored) if routed.requests > shadow.totals.requests else (mirrored, live)
    return more | {"also": fewer} if fewer["requests"] else more


def _counts(totals: Totals) -> dict[str, Any]:
    return {
        "requests": totals.requests,
        "prompt_tokens": totals.prompt_tokens,
        "available_hit_rate": _share(totals.available_tokens, totals.prompt_tokens),
    }


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
