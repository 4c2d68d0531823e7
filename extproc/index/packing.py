"""Decodes the usual event messages straight into `PackedEvents`, several times faster than `decoding` does.

A usual message is small, has every field in its expected type, and stores only blocks that depend on nothing but their
tokens and their parent. Any other message is left whole to `decoding`, which gives the same result for these too.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec

from extproc.index.events import (
    KIND_BITS,
    KINDS,
    MAX_WINDOW,
    RUN,
    STEP_BLOCKS,
    Batch,
    Kind,
    PackedEvents,
    Tier,
    lookahead_number,
)

MAX_USUAL_BYTES = 256 * 2**10  # Whatever such a message holds, the typed decoders take a few milliseconds at most.

_LOW_64_BITS = 2**64 - 1
_RUN_FIELDS = len(RUN.names or ())
_LAST_BLOCKS = (RUN.names or ()).index("blocks") - _RUN_FIELDS  # The place of the last run's number of blocks.
_LAST_TOKENS = (RUN.names or ()).index("tokens") - _RUN_FIELDS
_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_WINDOW)]
_Group = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# msgspec makes no new string for a literal. Any other medium is rare enough for `decoding`.
_Medium = Literal["GPU", "CPU", "CPU_PINNED", "DISK", "STORAGE", "EXTERNAL"]
_OneName = tuple[str]


class _Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """The fields are in the order that they have in an event that is sent as an array."""

    block_hashes: tuple[int | bytes, ...]
    parent_block_hash: int | bytes | None = None
    token_ids: list[int] | None = None
    block_size: _Size | None = None
    lora_id: int | None = None
    medium: _Medium | None = None
    lora_name: str | None = None
    extra_keys: tuple[_OneName | None, ...] | None = None
    group_idx: _Group | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: _Size | None = None


class _StoredMap(_Stored, tag="BlockStored"):
    cache_salt: None = None
    lookahead_token_ids: list[tuple[int, ...]] | None = None


class _Removed(msgspec.Struct, tag="BlockRemoved", gc=False):
    block_hashes: tuple[int | bytes, ...]
    medium: _Medium | None = None
    group_idx: _Group | None = None


class _StoredArray(_Stored, tag="BlockStored", array_like=True):
    lookahead_token_ids: ClassVar[None] = None


class _RemovedArray(_Removed, tag="BlockRemoved", array_like=True):
    pass


class _Maps(msgspec.Struct, array_like=True, gc=False):
    stamp: float
    events: list[_StoredMap | _Removed]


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


def read_hashes(values: Iterable[Any]) -> list[int]:
    """Engines send a hash as bytes, or as a signed or unsigned integer. The index keeps its low 64 bits."""
    return [int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & _LOW_64_BITS for value in values]


def read_tier(medium: str | None) -> Tier:
    if medium is None or medium.upper() == "GPU":
        return Tier.GPU
    return Tier.CPU if medium.upper().startswith("CPU") else Tier.STORAGE


_KINDS = {name: int(kind) for name, kind in KINDS.items()}
_UNKNOWN = int(Kind.UNKNOWN)
_TIERS = {medium: int(read_tier(medium)) for medium in (None, *get_args(_Medium))}


def _events(decoder: msgspec.msgpack.Decoder[Any], payloads: Iterable[bytes], stamps: list[float]) -> Iterator[Any]:
    """Each message is decoded only when the last is done with, so that the same memory stays in the CPU's cache."""
    for payload in payloads:
        message = decoder.decode(payload)
        stamps.append(message.stamp)
        yield message.events


def _is_usual_part(event: Any) -> bool:
    """Whether this is an offload tier that gives no tokens, or a named sparse group that skips blocks."""
    if not event.token_ids:
        return bool(event.block_hashes)
    is_sparse = _KINDS.get(event.kv_cache_spec_kind, _UNKNOWN) > Kind.MLA
    blocks, rest = divmod(len(event.token_ids), event.block_size or MAX_WINDOW)
    return is_sparse and not rest and blocks > len(event.block_hashes)


def _pack(events: Iterable[Any]) -> PackedEvents | None:
    """Engines send many events of one block each, so an event that continues the last run is merged into it.

    This loop runs for every event of every engine, so it calls nothing for the commonest ones.
    """
    runs: list[int] = []  # The fields of each RUN record.
    hashes: list[Any] = []
    tokens = array("I")
    roots: dict[int, tuple[str | None, str | None]] = {}
    lookahead = 0
    lookaheads: dict[int, int] = {}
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
                runs += (False, _TIERS[medium], group or 0, len(block_hashes), False, 0, -1, 0, 0)
            hashes += block_hashes
            continue

        block_hashes = event.block_hashes
        token_ids = event.token_ids or []
        size = event.block_size or 0
        is_whole = len(token_ids) == len(block_hashes) * size > 0
        if not is_whole and not _is_usual_part(event):
            return None
        # vLLM repeats the adapter's name as each block's extra key. Any other is a salt or a media item.
        if not event.lora_name and (event.lora_id or (event.extra_keys and any(event.extra_keys))):
            return None
        if event.lookahead_token_ids:
            lookahead = len(event.lookahead_token_ids[0])
            lookaheads.update(
                zip(read_hashes(block_hashes), map(lookahead_number, event.lookahead_token_ids), strict=True)
            )
        parent = event.parent_block_hash
        if (
            is_whole
            and size == block_size
            and parent == hashes[-1]
            and event.medium == medium
            and event.group_idx == group
        ):
            runs[_LAST_BLOCKS] += len(block_hashes)
            runs[_LAST_TOKENS] += len(token_ids)
        else:
            medium = event.medium
            group = event.group_idx
            block_size = size if is_whole else None
            removing = False
            if parent is not None:
                hashes.append(parent)
            elif event.lora_name:
                roots[len(runs) // _RUN_FIELDS] = (event.lora_name, None)
            layer = (event.kv_cache_spec_sliding_window or 0) << KIND_BITS | _KINDS.get(
                event.kv_cache_spec_kind, _UNKNOWN
            )
            runs += (
                True,
                _TIERS[medium],
                group or 0,
                len(block_hashes),
                parent is not None,
                size,
                -1,
                len(token_ids),
                layer,
            )
        hashes += block_hashes
        tokens.fromlist(token_ids)
    if len(hashes) > STEP_BLOCKS:
        return None

    try:
        packed_hashes = array("Q", hashes)
    except (TypeError, OverflowError):
        packed_hashes = array("Q", read_hashes(hashes))
    return PackedEvents(
        array("i", runs).tobytes(), packed_hashes.tobytes(), tokens.tobytes(), roots, lookahead, lookaheads
    )
