"""KV-cache events as plain data, in one form for every engine and release. `decoding` makes them from msgpack.

`BlockStored` and `BlockRemoved` each describe one event. Most events concern a block or two, so an object for each
would cost more than applying it. So they travel to the index as `PackedEvents`, which holds many in three arrays.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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


class Kind(IntEnum):
    """The kind of layer that a cache group serves."""

    UNNAMED = 0  # SGLang and older releases of vLLM do not say, and report only full attention.
    FULL = 1
    MLA = 2
    WINDOW = 3
    CHUNKED = 4
    MAMBA = 5
    UNKNOWN = 6

    @property
    def is_dense(self) -> bool:
        """Whether a hit needs every block from the start."""
        return self <= Kind.MLA


KIND_BITS = 3
MAX_WINDOW = 2**27
KINDS = {
    None: Kind.UNNAMED,
    "full_attention": Kind.FULL,
    "sink_full_attention": Kind.FULL,
    "mla_attention": Kind.MLA,
    "sliding_window": Kind.WINDOW,
    "sliding_window_mla": Kind.WINDOW,
    "chunked_local_attention": Kind.CHUNKED,
    "mamba": Kind.MAMBA,
}
LOOKAHEAD_FACTOR = 0x9E3779B97F4A7C15


def lookahead_number(tokens: Iterable[int]) -> int:
    """One nonzero 64-bit number for a block's lookahead tokens."""
    number = 1
    for token in tokens:
        number = (number * LOOKAHEAD_FACTOR + token) % 2**64
    return number


def media_mark(item_hash: str) -> int:
    """The id that replaces an item's first token before keys are made, so that later keys cover the item."""
    return int.from_bytes(hashlib.sha256(item_hash.encode(errors="replace")).digest()[:4]) >> 2 | 3 << 30


@dataclass(slots=True)
class BlockStored:
    """The engine has cached consecutive blocks of one prompt."""

    hashes: list[int]  # The low 64 bits of the engine's hash of each block.
    parent: int | None  # The hash of the block before the first one, or None at the start of a prompt.
    # A window or Mamba group gives the tokens of blocks that it skips too. An offload tier may give none.
    tokens: Tokens
    block_size: int
    tier: Tier = Tier.GPU
    group: int = 0  # The KV-cache group. A hybrid model has several.
    adapter: str | None = None  # The name of the LoRA adapter.
    salt: str | None = None  # The request's `cache_salt`. Only an event that starts a prompt needs it.
    opaque_from: int | None = None  # The index of the first block that depends on something that we cannot read.
    kind: Kind = Kind.UNNAMED
    window: int = 0
    lookahead: int = 0  # How many tokens after each block its hash also covers.
    lookaheads: list[int] = field(default_factory=list)  # The `lookahead_number` of each block.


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
        ("block_size", "i4"),
        ("opaque_from", "i4"),  # This is -1 if no block is opaque.
        ("tokens", "i4"),
        ("layer", "i4"),  # The `Kind` in the low `KIND_BITS`, and the window above them.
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
    lookahead: int = 0
    lookaheads: dict[int, int] = field(default_factory=dict)  # The keys are the blocks' hashes.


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
    hashes = np.array(event.hashes, np.uint64).tobytes()
    count = len(event.hashes)
    if isinstance(event, BlockRemoved):
        return PackedEvents(_pack_run(False, event.tier, event.group, count, False, 0, -1, 0, 0), hashes, b"", {})
    opaque_from = -1 if event.opaque_from is None else event.opaque_from
    has_parent = event.parent is not None
    layer = event.window << KIND_BITS | event.kind
    run = _pack_run(
        True, event.tier, event.group, count, has_parent, event.block_size, opaque_from, len(event.tokens), layer
    )
    roots = {0: (event.adapter, event.salt)} if not has_parent and (event.adapter or event.salt is not None) else {}
    if has_parent:
        hashes = struct.pack("Q", event.parent) + hashes
    lookaheads = dict(zip(event.hashes, event.lookaheads, strict=False))
    return PackedEvents(run, hashes, event.tokens.tobytes(), roots, event.lookahead, lookaheads)


def _join(parts: list[PackedEvents]) -> PackedEvents:
    if len(parts) == 1:
        return parts[0]
    roots = {}
    lookaheads: dict[int, int] = {}
    run_count = 0
    for part in parts:
        lookaheads |= part.lookaheads
        for index, root in part.roots.items():
            roots[run_count + index] = root
        run_count += len(part.runs) // RUN.itemsize
    runs = b"".join([part.runs for part in parts])
    hashes = b"".join([part.hashes for part in parts])
    tokens = b"".join([part.tokens for part in parts])
    return PackedEvents(runs, hashes, tokens, roots, max(part.lookahead for part in parts), lookaheads)
