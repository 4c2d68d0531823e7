"""Whether an endpoint, or the pool, can begin more work."""

import numpy as np

from extproc.load.capacity import Capacity
from extproc.load.outliers import OutlierDetector
from extproc.load.tracker import LoadTracker
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice
from extproc.types import Slots

_FULL_CACHE = 0.8  # A saturated engine's cache is never quite full, because the request that would fill it has to wait.


class SaturationDetector:
    """Turns load into figures that reach 1 when there is no room. `PoolLoad.pressure` gives one for each endpoint."""

    def __init__(self, pool: Pool, tracker: LoadTracker, capacity: Capacity, outliers: OutlierDetector) -> None:
        self._outliers = outliers
        self._pool = pool
        self._tracker = tracker
        self._capacity = capacity

    def pressure(self, choice: Choice) -> float:
        """Below 1, the chosen endpoint and its prefill endpoint can both begin this request at once."""
        load = self._capacity.load()
        slot = choice.endpoint.slot
        prefill = self.pressure(choice.prefill) if choice.prefill else 0.0
        if not load.requests[slot]:
            return prefill  # Waiting cannot make more room on an idle endpoint, however large the request is.
        needed = self._tracker.unshared_tokens(choice.endpoint, choice.request.keys) + load.output[slot]
        return float(max(prefill, load.pressure()[slot], (load.memory[slot] + needed) / load.capacity[slot]))

    def lowest_pressure(self) -> float:
        return float(self._capacity.load().pressure()[self._pool.within(None)].min())

    def mean(self, slots: Slots | None = None) -> float:
        """The saturation of these endpoints, or of all that can serve. At 1 or more, they can begin no more work."""
        if slots is None:
            awake = [endpoint.slot for endpoint in self._pool if not endpoint.metrics.asleep]
            slots = self._outliers.usable(np.array(awake, np.intp))
        if not len(slots):
            return 0.0
        load = self._capacity.load()
        pressure = np.sort(np.maximum(load.pressure(), load.memory / load.capacity / _FULL_CACHE)[slots])
        # One long prompt fills only its own endpoint. So an endpoint counts for more than 1 only as far as most do.
        median = pressure[(len(slots) - 1) // 2]
        return float(np.minimum(pressure, max(median, 1)).mean())
