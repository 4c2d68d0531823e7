"""Outlier detection: keeps traffic away from an endpoint whose requests fail.

Such an endpoint has no queue, so by load alone it would look like the best one.
"""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from extproc.types import Clock, Endpoint, Slots

_EJECT_AT_FAILURES = 2.5  # Successes leave fractions in the count, so the threshold lies between two and three.
_FAILURES_KEPT_BY_A_SUCCESS = 0.7
_FIRST_EJECTION_SECONDS = 1.0
_LONGEST_EJECTION_SECONDS = 10.0
_MAX_SIGNATURES = 1024
_SIGNATURE_SECONDS = 60.0


@dataclass(slots=True)
class _Health:
    failures: float = 0.0
    ejection_seconds: float = _FIRST_EJECTION_SECONDS
    ejected_until: float = 0.0


class OutlierDetector:
    """Ejects an endpoint after three failures close together.

    When an ejection ends, the endpoint gets one trial request and is ejected again for twice as long. A success ends
    the ejection at once.

    A request's *signature* is a hash of its path, model and API key. Every endpoint should accept or refuse requests
    with the same signature alike.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._health: dict[Endpoint, _Health] = {}  # Only endpoints that have failed lately are here.
        # For each recent signature, the endpoint that last accepted it, and when.
        self._accepted: OrderedDict[int, tuple[Endpoint, float]] = OrderedDict()

    def failing(self) -> list[Endpoint]:
        """The endpoints that are ejected, or that are due for a trial request."""
        return [endpoint for endpoint, health in self._health.items() if health.failures >= _EJECT_AT_FAILURES]

    def ejected(self) -> list[int]:
        """The slots that must get no request at the moment."""
        now = self._clock()
        return [endpoint.slot for endpoint, health in self._health.items() if health.ejected_until > now]

    def usable(self, slots: Slots) -> Slots:
        """`slots` without the ejected ones, unless that would leave none."""
        ejected = self.ejected()
        if not ejected:
            return slots
        rest = slots[~np.isin(slots, ejected)]
        return rest if len(rest) else slots

    def is_endpoints_fault(self, endpoint: Endpoint, signature: int, status: int) -> bool:
        """An unknown model or a wrong key is the client's fault, unless another endpoint has just accepted the same."""
        if status in (401, 403, 404):
            accepted_by, accepted_at = self._accepted.get(signature, (endpoint, 0.0))
            return accepted_by is not endpoint and self._clock() - accepted_at < _SIGNATURE_SECONDS
        return status >= 500 or status == 429

    def picked(self, endpoint: Endpoint) -> None:
        """If this is a failing endpoint's trial request, eject it again until that request has succeeded."""
        health = self._health.get(endpoint)
        if health and health.failures >= _EJECT_AT_FAILURES:
            health.ejection_seconds = min(2 * health.ejection_seconds, _LONGEST_EJECTION_SECONDS)
            health.ejected_until = self._clock() + health.ejection_seconds

    def failed(self, endpoint: Endpoint) -> None:
        health = self._health.setdefault(endpoint, _Health())
        health.failures = min(health.failures + 1, _EJECT_AT_FAILURES + 1)
        if health.failures >= _EJECT_AT_FAILURES:
            health.ejected_until = self._clock() + health.ejection_seconds

    def succeeded(self, endpoint: Endpoint, signature: int) -> None:
        self._accepted[signature] = (endpoint, self._clock())
        self._accepted.move_to_end(signature)
        if len(self._accepted) > _MAX_SIGNATURES:
            self._accepted.popitem(last=False)
        if health := self._health.get(endpoint):
            # A success lowers the count and does not reset it, so failing every other request also leads to ejection.
            health.failures *= _FAILURES_KEPT_BY_A_SUCCESS
            health.ejection_seconds = _FIRST_EJECTION_SECONDS
            health.ejected_until = 0.0
            if health.failures < 0.1:
                self.reset(endpoint)

    def reset(self, endpoint: Endpoint) -> None:
        self._health.pop(endpoint, None)

    def remove(self, endpoint: Endpoint) -> None:
        """A model may leave the pool with its endpoint, and the 404s that follow are no fault of the others."""
        self.reset(endpoint)
        for signature, (accepted_by, _) in list(self._accepted.items()):
            if accepted_by is endpoint:
                del self._accepted[signature]
