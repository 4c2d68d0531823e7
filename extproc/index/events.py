"""KV events, from an engine's msgpack to plain values.

Engines send each event as a map or as a tagged array, and add fields from one release to the next. One pool can hold
several releases, so every message is read on its own and unknown fields and tags are passed over.
"""

from array import array
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np

from extproc.values import Tokens

_STORED_FIELDS = (
    *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
    *("extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)
_REMOVED_FIELDS = ("type", "block_hashes", "medium", "group_idx")
# Sliding-window and state-space groups skip blocks, so they say nothing about a whole prefix.
_DENSE_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_LOW_64 = 2**64 - 1
# A batch is applied on the event loop. Each of these is far more than one step of an engine brings.
MAX_BATCH_BYTES = 8 * 2**20
MAX_BATCH_BLOCKS = 2**17  # Also of events, since an engine may send one for each block.
MAX_BATCH_RUNS = 2**14


class Tier(IntEnum):
    GPU = 0
    CPU = 1
    STORAGE = 2


@dataclass(slots=True)
class Stored:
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
class Removed:
    hashes: list[int]
    tier: Tier = Tier.GPU
    group: int = 0


class Cleared:
    """The engine's cache is empty."""


class Lost:
    """Events are missing here, so what came before is in doubt. Never sent by an engine."""


Event = Stored | Removed | Cleared | Lost
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass(slots=True)
class Batch:
    stamp: float | None  # The engine's clock. With the sequence number it tells one run's batch from another's.
    events: list[Event]
    errors: int = 0


def decode(payload: bytes) -> Batch:
    """Never raises: what cannot be read is counted in `errors`, and the rest of the batch is kept."""
    if len(payload) > MAX_BATCH_BYTES:
        return _too_large()
    try:
        stamp, items, *_ = msgspec.msgpack.decode(payload)
        if not isinstance(items, list):
            raise TypeError("the events are not a list")
        batch = Batch(float(stamp), [])
    except _MALFORMED:
        return Batch(None, [], errors=1)
    if len(items) > MAX_BATCH_BLOCKS:
        return _too_large()
    blocks = 0
    for item in items:
        try:
            event = _event(item)
        except _MALFORMED:
            batch.errors += 1
            continue
        if isinstance(event, Cleared):
            batch.events = [event]  # What came before no longer matters, and each clear reads a whole table.
        elif event is not None:
            batch.events.append(event)
            blocks += len(event.hashes)
    if len(batch.events) > 1:
        batch.events = _joined(batch.events)
    return _too_large() if blocks > MAX_BATCH_BLOCKS or len(batch.events) > MAX_BATCH_RUNS else batch


def _too_large() -> Batch:
    return Batch(None, [Lost()], errors=1)


def _joined(events: list[Event]) -> list[Event]:
    """Engines send many events of one block each, and a run of them is applied far faster as one."""
    runs: list[list[Any]] = []
    for event in events:
        if runs and _continues(runs[-1][-1], event):
            runs[-1].append(event)
        else:
            runs.append([event])
    for first, *rest in runs:
        if rest:
            first.hashes += [each for event in rest for each in event.hashes]
            if isinstance(first, Stored):
                first.tokens = np.concatenate([first.tokens, *(event.tokens for event in rest)])
    return [run[0] for run in runs]


def _continues(last: Event, event: Event) -> bool:
    if isinstance(event, Removed):
        return isinstance(last, Removed) and last.tier == event.tier and last.group == event.group
    return (
        isinstance(event, Stored)
        and isinstance(last, Stored)
        and event.parent == last.hashes[-1]
        and (event.tier, event.group, event.block_size) == (last.tier, last.group, last.block_size)
        and event.opaque_from is last.opaque_from is None
        and bool(len(event.tokens) and len(last.tokens))
    )


def _event(item: Any) -> Stored | Removed | Cleared | None:
    if isinstance(item, list):
        item = dict(zip(_STORED_FIELDS if item[0] == "BlockStored" else _REMOVED_FIELDS, item, strict=False))
    match item["type"]:
        case "BlockRemoved":
            return Removed(_hashes(item["block_hashes"]), _tier(item.get("medium")), int(item.get("group_idx") or 0))
        case "BlockStored":
            return _stored(item)
        case "AllBlocksCleared":
            return Cleared()
    return None


def _stored(item: dict[str, Any]) -> Stored | None:
    hashes = _hashes(item["block_hashes"])
    if not hashes or item.get("kv_cache_spec_kind") not in _DENSE_KINDS:
        return None
    ids = item.get("token_ids") or ()
    if ids and isinstance(ids[0], list):  # With speculative decoding, SGLang pairs each token with the next.
        ids = [pair[0] for pair in ids]
    tokens = np.frombuffer(array("I", ids), np.uint32)
    block_size = int(item.get("block_size") or 0)
    if len(tokens) and len(tokens) != len(hashes) * block_size:
        if item.get("group_idx") is not None and item.get("kv_cache_spec_kind") is None:
            return None  # A sparse group, from a release that does not name the kind.
        raise ValueError("the tokens do not fill the blocks")
    parent = item.get("parent_block_hash")
    event = Stored(
        hashes,
        None if parent is None else _hashes([parent])[0],
        tokens,
        block_size,
        _tier(item.get("medium")),
        int(item.get("group_idx") or 0),
    )
    if name := item.get("lora_name"):
        event.adapter = str(name)
    elif item.get("lora_id"):
        event.adapter = f"\0{item['lora_id']}"  # Known by number only, so no request can match it.
    event.salt = str(salt) if (salt := item.get("cache_salt")) else None  # SGLang's place for it.
    _read_extra_keys(event, item.get("extra_keys") or (), named_adapter=bool(name))
    return event


def _read_extra_keys(event: Stored, extra_keys: Any, named_adapter: bool) -> None:
    """Entries are untagged: the adapter's name comes first, and the salt last and only in a prompt's first block."""
    for position, entry in enumerate(extra_keys):
        if not entry or not (rest := entry[named_adapter:]):
            continue
        if position == 0 and event.parent is None and isinstance(rest[-1], str):
            event.salt = rest.pop()
        if rest:
            event.opaque_from = position
            return


def _hashes(values: Any) -> list[int]:
    if not isinstance(values, list):
        raise TypeError("the hashes are not a list")
    return [int.from_bytes(value[-8:]) if isinstance(value, bytes) else value & _LOW_64 for value in values]


def _tier(medium: str | None) -> Tier:
    if medium is None or (medium := medium.upper()) == "GPU":
        return Tier.GPU
    return Tier.CPU if medium.startswith("CPU") else Tier.STORAGE
