"""What every routing policy is given, and what it may listen to."""

import random

from benchmarks.fleet.engine import Engine, Flight, Run
from benchmarks.fleet.timeline import Timeline


class Router:
    def __init__(self, engines: int, block_size: int, timeline: Timeline, rng: random.Random) -> None:
        self.block_size, self.timeline, self.rng = block_size, timeline, rng
        self.engines = [Engine(number, block_size, timeline, self) for number in range(engines)]
        self.settled = 0  # Calls that have ended or been refused.

    def expect(self, when: float) -> None:
        """A call will arrive then."""

    def route(self, flight: Flight) -> None:
        raise NotImplementedError

    def first_token(self, flight: Flight) -> None:
        pass

    def ended(self, flight: Flight) -> None:
        self.settled += 1

    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None:
        pass
