"""Which endpoints may take a request. Hard rules can leave none; a preference is dropped when none would meet it."""

import numpy as np
from numpy.typing import NDArray

from extproc.load.outliers import OutlierDetector
from extproc.scheduling.pool import Pool
from extproc.types import Slots

Mask = NDArray[np.bool_]
_NO_DECODE = ("prefill", "encode", "encode-prefill")


class Filters:
    def __init__(self, pool: Pool, failures: OutlierDetector) -> None:
        self._pool, self._failures = pool, failures
        self.refresh()

    def refresh(self) -> None:
        """Call when the members, or what they serve, have changed."""
        pool = self._pool
        width = max((endpoint.slot for endpoint in pool), default=-1) + 1
        self._decodes, self._prefills = np.zeros((2, width), bool)
        self._context = np.full(width, np.inf)
        self._serving: dict[str, Mask] = {}
        for endpoint in pool:
            role, facts = endpoint.spec.role, endpoint.facts
            self._decodes[endpoint.slot] = role not in _NO_DECODE
            self._prefills[endpoint.slot] = "prefill" in role or role == "both"
            self._context[endpoint.slot] = facts.context or np.inf
            for name in facts.names:
                self._serving.setdefault(name, np.zeros(width, bool))[endpoint.slot] = True
        # An engine that lists nothing may serve anything.
        unlisted = [endpoint.slot for endpoint in pool if not endpoint.facts.models]
        for mask in self._serving.values():
            mask[unlisted] = True
        self._serving = {name: mask for name, mask in self._serving.items() if mask.sum() < len(pool)}
        self._asleep = [endpoint.slot for endpoint in pool if endpoint.facts.asleep]
        self._shortest = self._context.min(initial=np.inf)
        self._all_decode = self._decodes.sum() == len(pool)

    def destinations(
        self,
        subset: frozenset[str] | None,
        model: str | None,
        contexts: tuple[int, int],
        why_not: dict[int, str] | None = None,
    ) -> Slots:
        """`why_not` is filled with the reason for each slot that is ruled out."""
        slots = _narrow(self._pool.within(None), self._pool.within(subset), "not in the subset hint", why_not)
        if not self._all_decode:
            slots = _narrow(slots, slots[self._decodes[slots]], "its role is not to decode", why_not)
        return self._preferred(slots, model, contexts, why_not)

    def prefillers(self, model: str | None, contexts: tuple[int, int]) -> Slots:
        slots = np.flatnonzero(self._prefills)
        # With none that works, the decoding endpoint does better to prefill for itself.
        return self._preferred(np.setdiff1d(slots, self._failures.benched() + self._asleep), model, contexts, None)

    def _preferred(
        self, slots: Slots, model: str | None, contexts: tuple[int, int], why_not: dict[int, str] | None
    ) -> Slots:
        if model in self._serving and len(kept := slots[self._serving[model][slots]]):
            slots = _narrow(slots, kept, "it does not serve this model", why_not)
        for needed in contexts:
            if needed > self._shortest and len(kept := slots[self._context[slots] >= needed]):
                slots = _narrow(slots, kept, "its context is too short", why_not)
        if self._asleep and len(kept := np.setdiff1d(slots, self._asleep)):
            slots = _narrow(slots, kept, "it is asleep", why_not)
        return _narrow(slots, self._failures.usable(slots), "it has been failing", why_not)


def _narrow(slots: Slots, kept: Slots, reason: str, why_not: dict[int, str] | None) -> Slots:
    if why_not is not None:
        why_not.update(dict.fromkeys(np.setdiff1d(slots, kept).tolist(), reason))
    return kept
