"""Keeps traffic away from an endpoint that fails. Having no queue, it would otherwise look like the best one.

A few failures close together bench it. It then gets one request after each pause, and a success brings it back.
"""

from dataclasses import dataclass

import numpy as np

from extproc.types import Clock, Endpoint, Slots

_BENCH_AT = 2.5
_KINDS_KEPT, _KIND_SECONDS = 1024, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0


@dataclass(slots=True)
class _Record:
    strikes: float = 0.0
    pause: float = _FIRST_PAUSE
    until: float = 0.0


class OutlierDetector:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._records: dict[Endpoint, _Record] = {}
        self._served: dict[int, tuple[Endpoint, float]] = {}

    def failing(self) -> list[Endpoint]:
        return [endpoint for endpoint, record in self._records.items() if record.strikes >= _BENCH_AT]

    def benched(self) -> list[int]:
        now = self._clock()
        return [endpoint.slot for endpoint, record in self._records.items() if record.until > now]

    def usable(self, slots: Slots) -> Slots:
        """`slots` without the benched ones, unless that would leave none."""
        rest = slots[~np.isin(slots, benched)] if (benched := self.benched()) else slots
        return rest if len(rest) else slots

    def is_own_fault(self, endpoint: Endpoint, kind: int, status: int) -> bool:
        """An unknown model or key is the client's mistake, unless another endpoint has just accepted the same."""
        if status in (401, 403, 404):
            other, when = self._served.get(kind, (endpoint, 0.0))
            return other is not endpoint and self._clock() - when < _KIND_SECONDS
        return status >= 500 or status == 429

    def picked(self, endpoint: Endpoint) -> None:
        if (record := self._records.get(endpoint)) and record.strikes >= _BENCH_AT:
            record.pause = min(2 * record.pause, _LONGEST_PAUSE)
            record.until = self._clock() + record.pause

    def failed(self, endpoint: Endpoint) -> None:
        record = self._records.setdefault(endpoint, _Record())
        record.strikes = min(record.strikes + 1, _BENCH_AT + 1)
        if record.strikes >= _BENCH_AT:
            record.until = self._clock() + record.pause

    def succeeded(self, endpoint: Endpoint, kind: int) -> None:
        """Strikes fade and do not vanish, so an endpoint that fails every other request is benched too."""
        self._served.pop(kind, None)
        self._served[kind] = endpoint, self._clock()
        if len(self._served) > _KINDS_KEPT:
            del self._served[next(iter(self._served))]
        if record := self._records.get(endpoint):
            record.strikes *= 0.7
            record.pause, record.until = _FIRST_PAUSE, 0.0
            if record.strikes < 0.1:
                self.forget(endpoint)

    def forget(self, endpoint: Endpoint) -> None:
        self._records.pop(endpoint, None)

    def remove(self, endpoint: Endpoint) -> None:
        """What only an endpoint that left would accept is no fault of those that remain."""
        self.forget(endpoint)
        self._served = {kind: served for kind, served in self._served.items() if served[0] is not endpoint}
