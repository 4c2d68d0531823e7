"""Tells whether the machine was too busy for the demo's times to mean much.

It counts the CPU time that other programs left over: what the demo used, and what nobody did. Unlike the load average,
that covers only the time of the demo and the cores that it may use, and does not hold the demo's own work against it.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# The demo's Python and its Envoy can each keep a core busy, and a little of that may go to others.
_CORES_USED = 2
_SHARE_NEEDED = 0.75


@dataclass(frozen=True)
class CpuTimes:
    """A reading of the clock, and of the CPU seconds that other programs have left over on `cores` cores."""

    clock: float
    left_over: float
    cores: int

    @classmethod
    def now(cls) -> Self:
        """A child's time counts only once it has ended. A system without /proc/stat reads as having no cores."""
        try:
            lines = Path("/proc/stat").read_text().splitlines()
        except OSError:
            return cls(time.monotonic(), 0, 0)
        allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        rows = [row for row in map(str.split, lines) if row[0] in allowed]
        idle = sum(int(row[4]) + int(row[5]) for row in rows) / os.sysconf("SC_CLK_TCK")
        return cls(time.monotonic(), idle + sum(os.times()[:4]), len(rows))

    def warning_since(self, earlier: Self) -> str | None:
        free = (self.left_over - earlier.left_over) / (self.clock - earlier.clock)
        if free >= _SHARE_NEEDED * min(self.cores, _CORES_USED):
            return None
        return (
            f"This machine is busy: other programs took {1 - free / self.cores:.0%} of its CPU time. Go by the hit "
            "rates, and run the demo again on an idle machine for the times."
        )
