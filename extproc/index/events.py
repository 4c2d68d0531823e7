"""KV-cache events as plain data, in one form for every engine and release. `decoding` makes them from msgpack."""

from dataclasses import dataclass
from enum import IntEnum

from extproc.types import Tokens

# The most blocks to apply before other tasks get a turn on the event loop. They take about 15 ms.
STEP_BLOCKS = 4096
# The fixed cost of applying one event, expressed in blocks.
_EVENT_OVERHEAD_BLOCKS = 8


class Tier(IntEnum):
    """Where a copy of a block lives. Engines call this the medium."""

    GPU = 0
    CPU = 1
    STORAGE = 2


@dataclass(slots=True)
class BlockStored:
    """The engine has cached consecutive blocks of one prompt."""

    hashes: list[int]  # The low 64 bits of the engine's hash of each block.
    parent: int | None  # The hash of the block before the first one, or None at the start of a prompt.
    tokens: Tokens  # Empty when an offload tier announces blocks by their hashes alone.
    block_size: int
    tier: Tier = Tier.GPU
    group: int = 0  # The KV-cache group. A hybrid model has several.
    adapter: str | None = None  # The name of the LoRA adapter.
    salt: str | None = None  # The request's `cache_salt`. Only an event that starts a prompt needs it.
    opaque_from: int | None = None  # The index of the first block that depends on more than tokens, such as an image.


@dataclass(slots=True)
class BlockRemoved:
    """The engine has evicted one copy of each of these blocks from one tier."""

    hashes: list[int]
    tier: Tier = Tier.GPU
    group: int = 0


class AllBlocksCleared:
    """The engine's cache is empty."""


class EventsLost:
    """Events are missing at this point, so the blocks reported earlier are stale. No engine sends this event."""


Event = BlockStored | BlockRemoved | AllBlocksCleared | EventsLost
BlockEvent = BlockStored | BlockRemoved


@dataclass(slots=True)
class Batch:
    """The events of one ZeroMQ message."""

    # The batch's time by the engine's clock, or None if the batch was undecodable. Sequence numbers start again when
    # an engine restarts, so only the stamp tells apart two batches with the same number.
    stamp: float | None
    events: list[Event]
    errors: int = 0  # The number of undecodable events. A wholly undecodable batch counts as one.


def weight(event: Event) -> int:
    """The work of applying an event, in blocks, to be compared with `STEP_BLOCKS`."""
    if isinstance(event, BlockEvent):
        return _EVENT_OVERHEAD_BLOCKS + len(event.hashes)
    return _EVENT_OVERHEAD_BLOCKS
