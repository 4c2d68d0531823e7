"""Virtual time."""

import heapq
from collections.abc import Callable
from itertools import count


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._order = count()

    def __call__(self) -> float:
        return self.now

    def at(self, when: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._due, (when, next(self._order), action, arguments))

    def after(self, seconds: float, action: Callable[..., object], *arguments: object) -> None:
        self.at(self.now + seconds, action, *arguments)

    def run(self, finished: Callable[[], bool]) -> None:
        while self._due and not finished():
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
