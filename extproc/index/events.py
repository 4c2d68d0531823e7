"""What happens to an engine's cache, in the same plain values for every engine and release."""

from dataclasses import dataclass
from enum import IntEnum

from extproc.types import Tokens


class Tier(IntEnum):
    GPU = 0
    CPU = 1
    STORAGE = 2


@dataclass(slots=True)
class BlockStored:
    hashes: list[int]
    parent: int | None
    tokens: Tokens  # Empty when an offload tier announces blocks by their hashes alone.
    block_size: int
    tier: Tier = Tier.GPU
    group: int = 0
    adapter: str | None = None
    salt: str | None = None
    opaque_from: int | None = None  # The first block that depends on more than tokens, such as an image.


@dataclass(slots=True)
class BlockRemoved:
    hashes: list[int]
    tier: Tier = Tier.GPU
    group: int = 0


class AllBlocksCleared:
    """The engine's cache is empty."""


class EventsLost:
    """Events are missing here, so what came before is in doubt. Never sent by an engine."""


Event = BlockStored | BlockRemoved | AllBlocksCleared | EventsLost


@dataclass(slots=True)
class Batch:
    stamp: float | None  # The engine's clock. With the sequence number it tells one run's batch from another's.
    events: list[Event]
    errors: int = 0
