"""What every routing policy is given, and what it may listen to."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from extproc.replay.engine import Engine, EngineModel, Flight, Run
from extproc.replay.timeline import Timeline


@dataclass(frozen=True, slots=True)
class Fleet:
    engines: int
    block_size: int
    model: EngineModel = field(default_factory=EngineModel)
    # Many gateways do not show kvpick the response's body. The baselines always get the first token.
    first_token: bool = True


class Router:
    """A policy routes each call by submitting it to one of `engines`, which then call the other methods."""

    def __init__(self, fleet: Fleet, timeline: Timeline, rng: random.Random) -> None:
        self.fleet = fleet
        self.block_size = fleet.block_size
        self.timeline = timeline
        self.rng = rng
        self.engines = [
            Engine(number, fleet.model, fleet.block_size, timeline, self) for number in range(fleet.engines)
        ]
        self.on_settled: Callable[[Flight], None] = lambda _: None  # A call has ended or been refused.

    def expect(self, when: float) -> None:
        """A call will arrive then."""

    def route(self, flight: Flight) -> None:
        raise NotImplementedError

    def first_token(self, flight: Flight) -> None:
        pass

    def ended(self, flight: Flight) -> None:
        self.on_settled(flight)

    def events(self, engine: int, removed: list[int], stored: list[Run]) -> None:
        pass
