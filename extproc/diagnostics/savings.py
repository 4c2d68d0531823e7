"""The hit rate that a pool's engines got, beside the one that was there to be had."""

from typing import Any

from extproc.scheduling.journal import Journal
from extproc.shadow.estimate import ShadowEstimate


def savings_report(journal: Journal, shadow: ShadowEstimate | None) -> dict[str, Any]:
    """It is of the mirrored requests, unless there are none and some were routed."""
    if shadow and (shadow.totals.requests or not journal.totals.requests):
        totals = shadow.totals
        queried, found = shadow.observed
        of_the_mode = {
            "mode": "shadow",
            "hit_rate": _share(found, queried),
            "saved_tokens": 0,
            "mirrored_share": _share(totals.prompt_tokens, queried),
        }
    else:
        totals = journal.totals
        of_the_mode = {
            "mode": "live",
            "hit_rate": _share(totals.cached_tokens, totals.prompt_tokens),
            "saved_tokens": totals.cached_tokens,
        }
    return of_the_mode | {
        "requests": totals.requests,
        "prompt_tokens": totals.prompt_tokens,
        "available_hit_rate": _share(totals.available_tokens, totals.prompt_tokens),
    }


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
