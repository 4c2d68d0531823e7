"""What replicas tell each other of their queues, so that they neither jump a higher priority nor fill the same room."""

import time
from collections.abc import Callable

from extproc.types import Clock


class Peers:
    def __init__(self) -> None:
        self.name = ""
        self.clock: Clock = time.time  # Turns need a clock that replicas have in common.
        self.on_change: Callable[[], None] = lambda: None
        self.own: int | None = None  # The highest priority that we hold.
        self._theirs: dict[str, int] = {}

    @property
    def top_priority(self) -> int | None:
        return max(self._theirs.values(), default=None)

    @property
    def turn(self) -> tuple[int, int]:
        """Our place among the replicas that hold requests, and their number."""
        return sum(name < self.name for name in self._theirs), len(self._theirs) + 1

    def announce(self, priority: int | None) -> None:
        if priority != self.own:
            self.own = priority
            self.on_change()

    def heard(self, name: str, priority: int | None) -> None:
        if priority is None:
            self._theirs.pop(name, None)
        else:
            self._theirs[name] = priority
