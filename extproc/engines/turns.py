"""Spreads the periodic reads of many engines over a few points of their period.

Reading all engines at one moment would hold up requests. Reading each at a moment of its own takes twice the CPU time,
because the code has left the CPU's caches each time.
"""

import random
import time

_TURNS = 4


class Turn:
    """One of the points, chosen at random."""

    def __init__(self) -> None:
        self._share = random.randrange(_TURNS) / _TURNS

    def delay(self, period: float) -> float:
        """The seconds until this turn next comes. It is never at once, since the last timer may have fired early."""
        earliest = period / _TURNS / 2
        return earliest + (period * self._share - time.monotonic() - earliest) % period
