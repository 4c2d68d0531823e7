"""Tells a queue that will drain by itself from one that will not, and reports the second as the `overload` check.

The rule is that of CoDel (RFC 8289). A burst or a pause makes some requests late, and then the queue empties. Under
overload every request is late, for as long as it lasts. So nothing is shed until a long run of requests has been late.
From then on each late request is shed, which holds the wait near the target and still tokenizes as many as there is
time for.
"""

import asyncio
import math
import time
from collections.abc import Callable

from extproc.telemetry.checks import Checks
from extproc.types import Clock

_TARGET_SECONDS = 0.1  # A request that has waited longer is late.
# A run of late requests means overload once it has reached both of these.
_RUN_REQUESTS = 64
_RUN_SECONDS = 0.6
_RECOVERY_SECONDS = 1.0  # Overload ends when no request has been late for this long.
_CHECK_SECONDS = 10.0  # The check goes on failing for this long, so that a scrape can see it.

_OVERLOADED = (
    "Requests come faster than this replica can tokenize and route them, so some are routed by load alone. Add workers "
    "or replicas, and give each process a whole core."
)


class Backlog:
    """Judges one queue by how long its requests have waited. Use it only on the event loop."""

    def __init__(
        self,
        checks: Checks,
        subject: str = "",
        clock: Clock = time.monotonic,
        on_report: Callable[[bool], None] = lambda _: None,
    ) -> None:
        """`on_report` is told whether the check fails, from the start of an overload to its end."""
        self._on_report = on_report
        self._checks = checks
        self._subject = subject
        self._clock = clock
        self._run_length = 0
        self._run_began = 0.0
        self._shed_at = -math.inf
        self._failing = False
        checks.report("overload", None, subject)

    def sheds(self, waited: float) -> bool:
        """Take the wait of the request at the front of the queue, and return whether it should skip tokenizing."""
        if waited <= _TARGET_SECONDS:
            self._run_length = 0
            return False
        now = self._clock()
        if not self._run_length:
            self._run_began = now
        self._run_length += 1
        long_run = self._run_length >= _RUN_REQUESTS and now - self._run_began >= _RUN_SECONDS
        if not long_run and now - self._shed_at >= _RECOVERY_SECONDS:
            return False
        self._shed_at = now
        if not self._failing:
            self._update_check()
        return True

    def _update_check(self) -> None:
        remaining = self._shed_at + _CHECK_SECONDS - self._clock()
        self._failing = remaining > 0
        self._checks.report("overload", _OVERLOADED if self._failing else None, self._subject)
        if self._failing:
            asyncio.get_running_loop().call_later(remaining, self._update_check)
        self._on_report(self._failing)
