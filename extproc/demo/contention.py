"""Tells whether the machine was too busy for the demo's times to mean much.

The kernel counts how long a thread was ready to run and had no core. Unlike the load average, that covers only the time
of the demo and the cores that it may use.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

# The demo's own Envoy takes the core now and then, so some waiting is normal.
_BUSY_SHARE = 0.25


@dataclass(frozen=True)
class CpuTimes:
    """The nanoseconds for which the main thread has run, and has waited for a core."""

    running: int
    waiting: int

    @classmethod
    def now(cls) -> Self:
        """Both are zero on a kernel that does not count them."""
        try:
            running, waiting, _ = Path("/proc/self/schedstat").read_text().split()
        except (OSError, ValueError):
            return cls(0, 0)
        return cls(int(running), int(waiting))

    def warning_since(self, earlier: Self) -> str | None:
        waiting = self.waiting - earlier.waiting
        share = waiting / max(waiting + self.running - earlier.running, 1)
        if share < _BUSY_SHARE:
            return None
        return (
            f"This machine is busy: the demo waited for a core {share:.0%} of the time that it needed one. Go by the "
            "hit rates, and run it again on an idle machine for the times."
        )
