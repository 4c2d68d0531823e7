"""Decodes the usual event messages straight into `PackedEvents`, several times faster than `decoding` does.

A usual message is small, has every field in its expected type, and stores only blocks that depend on nothing but their
tokens and their parent. Any other message is left whole to `decoding`, which gives the same result for these too.
"""

import struct
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any, ClassVar

import msgspec

from extproc.index.events import STEP_BLOCKS, Batch, PackedEvents, Tier, pack_run

MAX_USUAL_BYTES = 256 * 2**10  # Whatever such a message holds, the typed decoders take a few milliseconds at most.
# A dense cache group keeps every block of a prompt. Sliding-window and state-space groups are sparse: they skip blocks,
# so their events say nothing about a whole prefix.
DENSE_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")

_LOW_64_BITS = 2**64 - 1
_GPU = int(Tier.GPU)  # An enum is slow to look up, and this is needed for every run.
_Group = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_OneName = tuple[str]
# What the events of one run share: the medium, the cache group and the block size, which is None for removals.
_Kind = tuple[str | None, int | None, int | None]


class _Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """The fields are in the order that they have in an event that is sent as an array."""

    stores: ClassVar[bool] = True
    block_hashes: list[int | bytes]
    parent_block_hash: int | bytes | None = None
    token_ids: list[int] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[_OneName | None] | None = None
    group_idx: _Group | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    cache_salt: None = None


class _Removed(msgspec.Struct, tag="BlockRemoved", gc=False):
    stores: ClassVar[bool] = False
    block_hashes: list[int | bytes]
    medium: str | None = None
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


_DECODERS: list[msgspec.msgpack.Decoder[Any]] = [msgspec.msgpack.Decoder(_Maps), msgspec.msgpack.Decoder(_Arrays)]


def decode_usual(*payloads: bytes) -> Batch | None:
    """Decode consecutive messages as one batch, with the last one's stamp. Returns None unless all are usual ones."""
    if sum(map(len, payloads)) > MAX_USUAL_BYTES:
        return None
    for decoder in _DECODERS:
        try:
            messages = list(map(decoder.decode, payloads))
            packed = _pack(chain.from_iterable([message.events for message in messages]))
        except (ValueError, RecursionError, struct.error):
            continue
        return Batch(messages[-1].stamp, [packed], first_stamp=messages[0].stamp) if packed else None
    return None


def read_hashes(values: list[Any]) -> list[int]:
    """Engines send a hash as bytes, or as a signed or unsigned integer. The index keeps its low 64 bits."""
    return [int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & _LOW_64_BITS for value in values]


def read_tier(medium: str | None) -> Tier:
    if medium is None or medium.upper() == "GPU":
        return Tier.GPU
    return Tier.CPU if medium.upper().startswith("CPU") else Tier.STORAGE


def _pack(events: Iterable[Any]) -> PackedEvents | None:
    """Engines send many events of one block each, so an event that continues the last run is merged into it."""
    runs: list[bytes] = []
    hashes: list[Any] = []
    tokens: list[int] = []
    roots: dict[int, tuple[str | None, str | None]] = {}
    # The run that is still open is described by these three.
    kind: _Kind | None = None
    start = 0
    has_parent = False
    for event in events:
        if not event.stores:
            event_kind: _Kind = (event.medium, event.group_idx, None)
            if event_kind == kind:
                hashes += event.block_hashes
                continue
            parent = None
            continues = False
        elif event.kv_cache_spec_kind not in DENSE_KINDS:
            continue
        elif _is_usual(event):
            parent = event.parent_block_hash
            event_kind = (event.medium, event.group_idx, event.block_size if event.token_ids else 0)
            continues = event_kind == kind and parent == hashes[-1]
            tokens += event.token_ids or ()
        else:
            return None

        if not continues:
            if kind:
                runs.append(_run(kind, len(hashes) - start, has_parent))
            has_parent = parent is not None
            if has_parent:
                hashes.append(parent)
            elif event.stores and event.lora_name:
                roots[len(runs)] = (event.lora_name, None)
            kind = event_kind
            start = len(hashes)
        hashes += event.block_hashes
    if kind:
        runs.append(_run(kind, len(hashes) - start, has_parent))
    if len(hashes) > STEP_BLOCKS:
        return None

    try:
        packed_hashes = struct.pack(f"{len(hashes)}Q", *hashes)
    except struct.error:
        packed_hashes = struct.pack(f"{len(hashes)}Q", *read_hashes(hashes))
    return PackedEvents(b"".join(runs), packed_hashes, struct.Struct(f"{len(tokens)}I").pack(*tokens), roots)


def _is_usual(event: _Stored) -> bool:
    if not event.block_hashes or (event.lora_id and not event.lora_name):
        return False
    if event.token_ids and len(event.token_ids) != len(event.block_hashes) * (event.block_size or 0):
        return False
    # vLLM repeats the adapter's name for each block. Any other extra key is a salt or a media item.
    return not event.extra_keys or bool(event.lora_name) or not any(event.extra_keys)


def _run(kind: _Kind, blocks: int, has_parent: bool) -> bytes:
    medium, group, block_size = kind
    tier = _GPU if medium == "GPU" else read_tier(medium)
    return pack_run(block_size is not None, tier, group or 0, blocks, has_parent, block_size or 0, -1)
