"""Which endpoints may take a request.

There are two kinds of filter. A *requirement* may leave no endpoint, and the request then gets 503. A *preference* is
ignored if no endpoint meets it, so that an engine can give its own error. To add a requirement, add a `_keep` to
`destinations`. To add a preference, add a `_prefer` to `_apply_preferences`. Add either to `prefillers` if it applies
to prefill endpoints too. If a filter keeps an array in `_rebuild`, whoever changes its input must call `Pool.refresh`.
"""

import numpy as np
from numpy.typing import NDArray

from extproc.engine_rules import rules_for
from extproc.load.outliers import OutlierDetector
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import TokenizedRequest
from extproc.scheduling.targets import ANY_NAME
from extproc.types import Endpoint, Prompt, Slots

RuledOut = dict[int, str]  # For /explain: the reason why each slot is not a candidate.

_ROLES_THAT_DO_NOT_DECODE = ("prefill", "encode", "encode-prefill")


class Filters:
    """Filters by arrays indexed by slot, which are rebuilt when the pool changes, so a pick never loops over it."""

    def __init__(self, pool: Pool, outliers: OutlierDetector) -> None:
        self._pool = pool
        self._outliers = outliers
        self._rebuild()

    def destinations(self, request: TokenizedRequest, ruled_out: RuledOut | None = None) -> Slots:
        """The slots that the gateway may be told to send the request to."""
        if self._revision != self._pool.revision:
            self._rebuild()
        slots = self._pool.within(None)
        slots = _keep(slots, self._pool.within(request.http.subset), "not in the subset hint", ruled_out)
        if not self._all_decode:
            slots = _keep(slots, slots[self._decodes[slots]], "its role is not to decode", ruled_out)
        return self._apply_preferences(slots, request, ruled_out)

    def prefillers(self, request: TokenizedRequest, decoder: Endpoint) -> Slots:
        """The slots that may compute the prompt for this decoder. Call `destinations` first."""
        # Every preference is a requirement here, because the decoder can prefill for itself.
        prompt = request.prompt
        allowed = self._prefills & (self._context > _longest(prompt)) & self._serving.get(request.served_name, True)
        allowed[self._outliers.barred() + self._asleep] = False
        failed = self._outliers.failed_prefiller(decoder)
        if failed and failed in self._pool:
            allowed[failed.slot] = False
        return np.flatnonzero(allowed)

    def _apply_preferences(self, slots: Slots, request: TokenizedRequest, ruled_out: RuledOut | None) -> Slots:
        prompt = request.prompt
        if (storing := request.stores_response) and storing in self._pool:
            slots = _prefer(slots, slots[slots == storing.slot], "it lacks the stored response", ruled_out)
        if request.served_name in self._serving:
            serving = slots[self._serving[request.served_name][slots]]
            slots = _prefer(slots, serving, "it does not serve this model", ruled_out)
        # The context should hold the prompt and one more token, and if possible all the output that is asked for.
        longest = _longest(prompt)
        for needed in (longest + 1, longest + prompt.output):
            if needed > self._shortest_context:
                slots = _prefer(slots, slots[self._context[slots] >= needed], "its context is too short", ruled_out)
        if self._asleep:
            slots = _prefer(slots, np.setdiff1d(slots, self._asleep), "it is asleep", ruled_out)
        usable = self._outliers.usable(slots)
        if ruled_out is not None:
            for slot in np.setdiff1d(slots, usable).tolist():
                is_new = self._outliers.cause(self._pool[slot]) == "starting"
                ruled_out[slot] = "it has not answered yet" if is_new else "it has been failing"
        if prompt.model_keys:
            running = [slot for key in prompt.model_keys for slot in self._pool.by_model.get(key, ())]
            return _prefer(usable, usable[np.isin(usable, running)], "its model has another tokenizer", ruled_out)
        return usable

    def _rebuild(self) -> None:
        pool = self._pool
        width = max((endpoint.slot for endpoint in pool), default=-1) + 1
        self._revision = pool.revision
        self._decodes = np.zeros(width, bool)
        self._prefills = np.zeros(width, bool)
        self._context = np.full(width, np.inf)
        serving: dict[str | None, NDArray[np.bool_]] = {}
        for endpoint in pool:
            role = endpoint.spec.role
            self._decodes[endpoint.slot] = role not in _ROLES_THAT_DO_NOT_DECODE
            self._prefills[endpoint.slot] = "prefill" in role or role == "both"
            self._context[endpoint.slot] = endpoint.info.context or np.inf
            for name in (*endpoint.info.names, *[ANY_NAME] * rules_for(endpoint.info.engine).serves_any_name):
                serving.setdefault(name, np.zeros(width, bool))[endpoint.slot] = True
        # An engine whose models are unknown may serve any of them.
        unknown = [endpoint.slot for endpoint in pool if not endpoint.info.models]
        for mask in serving.values():
            mask[unknown] = True
        # A model that every endpoint serves needs no filtering.
        self._serving = {name: mask for name, mask in serving.items() if mask.sum() < len(pool)}
        self._asleep = [endpoint.slot for endpoint in pool if endpoint.metrics.asleep]
        self._shortest_context = self._context.min(initial=np.inf)
        self._all_decode = self._decodes.sum() == len(pool)


def _longest(prompt: Prompt) -> int:
    return max(map(len, prompt.sequences), default=0) if prompt.exact else 0


def _keep(slots: Slots, kept: Slots, reason: str, ruled_out: RuledOut | None) -> Slots:
    if ruled_out is not None:
        ruled_out.update(dict.fromkeys(np.setdiff1d(slots, kept).tolist(), reason))
    return kept


def _prefer(slots: Slots, preferred: Slots, reason: str, ruled_out: RuledOut | None) -> Slots:
    return _keep(slots, preferred, reason, ruled_out) if len(preferred) else slots
