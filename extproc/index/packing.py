"""Decodes the usual event messages straight into `PackedEvents`, several times faster than `decoding` does.

A usual message is small, has every field in its expected type, and stores only blocks that depend on nothing but their
tokens and their parent. Any other message is left whole to `decoding`, which gives the same result for these too.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, Literal, get_args

import msgspec

from extproc.index.events import RUN, STEP_BLOCKS, Batch, PackedEvents, Tier

MAX_USUAL_BYTES = 256 * 2**10  # Whatever such a message holds, the typed decoders take a few milliseconds at most.
# A dense cache group keeps every block of a prompt. Sliding-window and state-space groups are sparse: they skip blocks,
# so their events say nothing about a whole prefix.
DENSE_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")

_LOW_64_BITS = 2**64 - 1
_RUN_FIELDS = len(RUN.names or ())
_LAST_BLOCKS = (RUN.names or ()).index("blocks") - _RUN_FIELDS  # The place of the last run's number of blocks.
_Group = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# msgspec makes no new string for a literal. Any other medium is rare enough for `decoding`.
_Medium = Literal["GPU", "CPU", "CPU_PINNED", "DISK", "STORAGE", "EXTERNAL"]
_OneName = tuple[str]


class _Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """The fields are in the order that they have in an event that is sent as an array."""

    block_hashes: tuple[int | bytes, ...]
    parent_block_hash: int | bytes | None = None
    token_ids: list[int] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: _Medium | None = None
    lora_name: str | None = None
    extra_keys: tuple[_OneName | None, ...] | None = None
    group_idx: _Group | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    cache_salt: None = None


class _Removed(msgspec.Struct, tag="BlockRemoved", gc=False):
    block_hashes: tuple[int | bytes, ...]
    medium: _Medium | None = None
    group_idx: _Group | None = None


class _StoredArray(_Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(_Removed, tag="BlockRemoved", array_like=True):
    pass


class _Maps(msgspec.Struct, array_like=True, gc=False):
    stamp: float
    events: list[_Stored | _Removed]


class _Arrays(msgspec.Struct, array_like=True, gc=False):
    stamp: float
    events: list[_StoredArray | _RemovedArray]


_REMOVED = {_Removed, _RemovedArray}
_DECODERS: list[msgspec.msgpack.Decoder[Any]] = [msgspec.msgpack.Decoder(_Maps), msgspec.msgpack.Decoder(_Arrays)]


def decode_usual(*payloads: bytes) -> Batch | None:
    """Decode consecutive messages as one batch, with the last one's stamp. Returns None unless all are usual ones."""
    if sum(map(len, payloads)) > MAX_USUAL_BYTES:
        return None
    for decoder in _DECODERS:
        stamps: list[float] = []
        try:
            packed = _pack(chain.from_iterable(_events(decoder, payloads, stamps)))
        except (ValueError, OverflowError, RecursionError):
            continue
        return Batch(stamps[-1], [packed], first_stamp=stamps[0]) if packed else None
    return None


def read_hashes(values: list[Any]) -> list[int]:
    """Engines send a hash as bytes, or as a signed or unsigned integer. The index keeps its low 64 bits."""
    return [int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & _LOW_64_BITS for value in values]


def read_tier(medium: str | None) -> Tier:
    if medium is None or medium.upper() == "GPU":
        return Tier.GPU
    return Tier.CPU if medium.upper().startswith("CPU") else Tier.STORAGE


_TIERS = {medium: int(read_tier(medium)) for medium in (None, *get_args(_Medium))}


def _events(decoder: msgspec.msgpack.Decoder[Any], payloads: Iterable[bytes], stamps: list[float]) -> Iterator[Any]:
    """Each message is decoded only when the last is done with, so that the same memory stays in the CPU's cache."""
    for payload in payloads:
        message = decoder.decode(payload)
        stamps.append(message.stamp)
        yield message.events


def _pack(events: Iterable[Any]) -> PackedEvents | None:
    """Engines send many events of one block each, so an event that continues the last run is merged into it.

    This loop runs for every event of every engine, so it calls nothing for the commonest ones.
    """
    runs: list[int] = []  # The fields of each RUN record.
    hashes: list[Any] = []
    tokens = array("I")
    roots: dict[int, tuple[str | None, str | None]] = {}
    # These describe the last run.
    medium = None
    group = None
    block_size = None
    removing = False
    for event in events:
        # Each branch reads `block_hashes` for itself, because Python speeds up a lookup that sees only one type.
        if type(event) in _REMOVED:
            block_hashes = event.block_hashes
            if removing and event.medium == medium and event.group_idx == group:
                runs[_LAST_BLOCKS] += len(block_hashes)
            else:
                medium = event.medium
                group = event.group_idx
                block_size = None
                removing = True
                runs += (False, _TIERS[medium], group or 0, len(block_hashes), False, 0, -1)
            hashes += block_hashes
            continue

        if event.kv_cache_spec_kind not in DENSE_KINDS:
            continue
        block_hashes = event.block_hashes
        token_ids = event.token_ids or []
        size = (event.block_size or 0) if token_ids else 0
        if not block_hashes or len(token_ids) != len(block_hashes) * size:
            return None
        # vLLM repeats the adapter's name as each block's extra key. Any other is a salt or a media item.
        if not event.lora_name and (event.lora_id or (event.extra_keys and any(event.extra_keys))):
            return None
        parent = event.parent_block_hash
        if size == block_size and parent == hashes[-1] and event.medium == medium and event.group_idx == group:
            runs[_LAST_BLOCKS] += len(block_hashes)
        else:
            medium = event.medium
            group = event.group_idx
            block_size = size
            removing = False
            if parent is not None:
                hashes.append(parent)
            elif event.lora_name:
                roots[len(runs) // _RUN_FIELDS] = (event.lora_name, None)
            runs += (True, _TIERS[medium], group or 0, len(block_hashes), parent is not None, size, -1)
        hashes += block_hashes
        tokens.fromlist(token_ids)
    if len(hashes) > STEP_BLOCKS:
        return None

    try:
        packed_hashes = array("Q", hashes)
    except (TypeError, OverflowError):
        packed_hashes = array("Q", read_hashes(hashes))
    return PackedEvents(array("i", runs).tobytes(), packed_hashes.tobytes(), tokens.tobytes(), roots)
