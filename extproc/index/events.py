"""KV-cache events as plain data, in one form for every engine and release. `decoding` makes them from msgpack.

`BlockStored` and `BlockRemoved` each describe one event. Most events concern a block or two, so an object for each
would cost more than applying it. So they travel to the index as `PackedEvents`, which holds many in three arrays.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby

import numpy as np

from extproc.types import Tokens

# The most blocks to apply before other tasks get a turn on the event loop. They take a few milliseconds.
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


# The record for one run, which is what one BlockStored or BlockRemoved says apart from its hashes and tokens.
RUN = np.dtype(
    [
        ("stores", "i4"),  # 1 for a store and 0 for a removal.
        ("tier", "i4"),
        ("group", "i4"),
        ("blocks", "i4"),
        ("has_parent", "i4"),
        ("block_size", "i4"),  # This is 0 if the run has no tokens.
        ("opaque_from", "i4"),  # This is -1 if no block is opaque.
    ]
)
_pack_run = struct.Struct(f"{RUN.itemsize // 4}i").pack


@dataclass(slots=True)
class PackedEvents:
    """Consecutive stores and removals. The arrays are kept as bytes, which are the quickest to join and to pickle."""

    runs: bytes  # RUN records.
    hashes: bytes  # For each run, its parent's hash if it has one, and then those of its blocks (uint64).
    tokens: bytes  # The tokens of each run (uint32).
    # The adapter and the salt of each run that starts a prompt and has either, by the run's index.
    roots: dict[int, tuple[str | None, str | None]]


class AllBlocksCleared:
    """The engine's cache is empty."""


class EventsLost:
    """Events are missing at this point, so the blocks reported earlier are stale. No engine sends this event."""


Event = BlockStored | BlockRemoved | PackedEvents | AllBlocksCleared | EventsLost
BlockEvent = BlockStored | BlockRemoved


@dataclass(slots=True)
class Batch:
    """The events of one ZeroMQ message."""

    # The batch's time by the engine's clock, or None if the batch was undecodable. Sequence numbers start again when
    # an engine restarts, so only the stamp tells apart two batches with the same number.
    stamp: float | None
    events: list[Event]
    errors: int = 0  # The number of undecodable events. A wholly undecodable batch counts as one.
    over_limit: bool = False  # The batch was dropped whole, because it is over one of the limits in `decoding`.
    first_stamp: float | None = None  # If several messages were decoded as one batch, this is the first one's time.


def weight(event: Event) -> int:
    """The work of applying an event, in blocks, to be compared with `STEP_BLOCKS`."""
    if isinstance(event, PackedEvents):
        return _EVENT_OVERHEAD_BLOCKS * len(event.runs) // RUN.itemsize + len(event.hashes) // 8
    if isinstance(event, BlockEvent):
        return _EVENT_OVERHEAD_BLOCKS + len(event.hashes)
    return _EVENT_OVERHEAD_BLOCKS


def pack(events: Iterable[Event]) -> Iterator[PackedEvents | AllBlocksCleared | EventsLost]:
    """Yields the same events, with each sequence of stores and removals joined into one `PackedEvents`."""
    packed = (_pack_one(event) if isinstance(event, BlockEvent) else event for event in events)
    for kind, group in groupby(packed, type):
        if kind is PackedEvents:
            yield _join([event for event in group if isinstance(event, PackedEvents)])
        else:
            yield next(group)  # A clear or a loss means the same however often it is repeated.


def _pack_one(event: BlockEvent) -> PackedEvents:
    if not event.hashes:
        return PackedEvents(b"", b"", b"", {})
    hashes = np.array(event.hashes, np.uint64).tobytes()
    if isinstance(event, BlockRemoved):
        return PackedEvents(_pack_run(False, event.tier, event.group, len(event.hashes), False, 0, -1), hashes, b"", {})
    block_size = event.block_size if len(event.tokens) else 0
    opaque_from = -1 if event.opaque_from is None else event.opaque_from
    run = _pack_run(True, event.tier, event.group, len(event.hashes), event.parent is not None, block_size, opaque_from)
    if event.parent is not None:
        return PackedEvents(run, struct.pack("Q", event.parent) + hashes, event.tokens.tobytes(), {})
    roots = {0: (event.adapter, event.salt)} if event.adapter or event.salt is not None else {}
    return PackedEvents(run, hashes, event.tokens.tobytes(), roots)


def _join(parts: list[PackedEvents]) -> PackedEvents:
    if len(parts) == 1:
        return parts[0]
    roots = {}
    run_count = 0
    for part in parts:
        for index, root in part.roots.items():
            roots[run_count + index] = root
        run_count += len(part.runs) // RUN.itemsize
    runs = b"".join([part.runs for part in parts])
    hashes = b"".join([part.hashes for part in parts])
    tokens = b"".join([part.tokens for part in parts])
    return PackedEvents(runs, hashes, tokens, roots)
