"""KV events, from an engine's msgpack to plain values.

Engines send each event as a map or as a tagged array, and add fields from one release to the next. One pool can hold
several releases, so every message is read on its own and unknown fields and tags are passed over.
"""

from array import array
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from extproc.index.events import AllBlocksCleared, Batch, BlockRemoved, BlockStored, EventsLost, Tier
from extproc.index.runs import Runs
from extproc.index.unpacking import MAX_ITEMS, TooLargeError, unpack

_STORED_FIELDS = (
    *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
    *("extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)
_REMOVED_FIELDS = ("type", "block_hashes", "medium", "group_idx")
# Sliding-window and state-space groups skip blocks, so they say nothing about a whole prefix.
_DENSE_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_LOW_64 = 2**64 - 1
_from_bytes, _GPU = int.from_bytes, Tier.GPU  # Each is slow to look up, and is needed for every block.
# Each of these is far more than one step of an engine brings.
MAX_BATCH_BYTES = 8 * 2**20
MAX_BATCH_BLOCKS = MAX_ITEMS  # Also of events, since an engine may send one for each block.
MAX_BATCH_RUNS = 2**14
_ARRAYS = (list, map)  # A large one is a `map`.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def decode(payload: bytes) -> Batch:
    """Never raises: what cannot be read is counted in `errors`, and the rest of the batch is kept."""
    try:
        if len(payload) > MAX_BATCH_BYTES:
            raise TooLargeError
        stamp, items = islice(unpack(payload), 2)
        if not isinstance(items, _ARRAYS):
            raise TypeError("the events are not a list")
        return _batch(float(stamp), items)
    except TooLargeError:
        return Batch(None, [EventsLost()], errors=1)
    except _MALFORMED:
        return Batch(None, [], errors=1)


def _batch(stamp: float, items: Iterable[Any]) -> Batch:
    batch, runs, blocks = Batch(stamp, []), Runs(), 0
    for number, item in enumerate(items, 1):
        try:
            event = _event(item)
        except _MALFORMED:
            event = None
            batch.errors += 1
        if isinstance(event, AllBlocksCleared):
            batch.events, runs = [event], Runs()  # What came before no longer matters, and a clear reads a whole table.
        elif event is not None:
            count, blocks = runs.add(event), blocks + len(event.hashes)
            if count > MAX_BATCH_RUNS or blocks > MAX_BATCH_BLOCKS:
                raise TooLargeError
        if number > MAX_BATCH_BLOCKS:
            raise TooLargeError
    batch.events += runs.pieces()
    return batch


def _event(item: Any) -> BlockStored | BlockRemoved | AllBlocksCleared | None:
    if isinstance(item, _ARRAYS):
        fields = list(islice(item, len(_STORED_FIELDS)))
        item = dict(zip(_STORED_FIELDS if fields[0] == "BlockStored" else _REMOVED_FIELDS, fields, strict=False))
    match item["type"]:
        case "BlockRemoved":
            return BlockRemoved(
                _hashes(item["block_hashes"]), _tier(item.get("medium")), int(item.get("group_idx") or 0)
            )
        case "BlockStored":
            return _stored(item)
        case "AllBlocksCleared":
            return AllBlocksCleared()
    return None


def _stored(item: dict[str, Any]) -> BlockStored | None:
    hashes = _hashes(item["block_hashes"])
    if not hashes or item.get("kv_cache_spec_kind") not in _DENSE_KINDS:
        return None
    ids = item.get("token_ids") or ()
    # With speculative decoding, SGLang pairs each token with the next.
    if ids and (not isinstance(ids, list) or isinstance(ids[0], list)):
        ids = (pair[0] for pair in ids)
    tokens = np.frombuffer(array("I", ids), np.uint32)
    block_size = int(item.get("block_size") or 0)
    if len(tokens) and len(tokens) != len(hashes) * block_size:
        if item.get("group_idx") is not None and item.get("kv_cache_spec_kind") is None:
            return None  # A sparse group, from a release that does not name the kind.
        raise ValueError("the tokens do not fill the blocks")
    parent = item.get("parent_block_hash")
    event = BlockStored(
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


def _read_extra_keys(event: BlockStored, extra_keys: Any, named_adapter: bool) -> None:
    """Entries are untagged: the adapter's name comes first, and the salt last and only in a prompt's first block."""
    for position, entry in enumerate(extra_keys):
        # A salt that follows anything but the adapter is on an opaque block, so three items settle it.
        if not entry or not (rest := list(islice(entry, named_adapter, 3))):
            continue
        if position == 0 and event.parent is None and isinstance(rest[-1], str):
            event.salt = rest.pop()
        if rest:
            event.opaque_from = position
            return


def _hashes(values: Any) -> list[int]:
    if not isinstance(values, list):
        raise TypeError("the hashes are not a list")
    return [_from_bytes(value[-8:]) if isinstance(value, bytes) else value & _LOW_64 for value in values]


def _tier(medium: str | None) -> Tier:
    if medium == "GPU" or medium is None or (medium := medium.upper()) == "GPU":
        return _GPU
    return Tier.CPU if medium.startswith("CPU") else Tier.STORAGE
