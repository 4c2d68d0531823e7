"""Spreads the periodic reads of many engines over a few points of their period.

Reading all engines at one moment would hold up requests. Reading each at a moment of its own takes twice the CPU time,
because the code has left the CPU's caches each time.
"""

import math
import random
import time
from collections.abc import Sized

_ENGINES_AT_A_POINT = 32
_EARLIEST_SHARE = 1 / 8
_PROCESS_OFFSET = random.random()  # This keeps workers from all sending to the router at one moment.


class ReadSchedule:
    """When one engine is read. `read_here` is all the engines that this process reads."""

    def __init__(self, read_here: Sized) -> None:
        self._read_here = read_here
        self._place = random.random()

    def delay(self, period: float) -> float:
        """The seconds until the next read. It is never at once, since the last timer may have fired early."""
        points = math.ceil(len(self._read_here) / _ENGINES_AT_A_POINT) or 1
        share = _PROCESS_OFFSET + int(self._place * points) / points
        earliest = period * _EARLIEST_SHARE
        return earliest + (period * share - time.monotonic() - earliest) % period
