"""Decodes a batch of KV events from an engine's msgpack.

A batch is an array that starts with a timestamp and a list of events. Engines send each event either as a map or as an
array that starts with its type, and they add fields from one release to the next. One pool can mix releases, so every
event is read on its own, and unknown fields and event types are ignored.

`packing` has a quicker way for the usual messages, which `decode` tries first. This module then has three sections:

1. Reading one event. This covers every form that vLLM and SGLang send.
2. Resizing events. Many small events are merged and very long ones are split, to suit the event loop.
3. Unpacking msgpack in bounded steps, so that a huge message cannot stall the process.
"""

import contextlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import msgspec
import numpy as np

from extproc.index.events import (
    KINDS,
    MAX_WINDOW,
    STEP_BLOCKS,
    AllBlocksCleared,
    Batch,
    BlockEvent,
    BlockRemoved,
    BlockStored,
    EventsLost,
    Kind,
    lookahead_number,
    media_mark,
)
from extproc.index.packing import decode_usual, read_hashes, read_tier
from extproc.types import Tokens

# A payload of up to this size is quick to decode, whatever it holds.
SMALL_BYTES = 32 * 2**10

# A batch over any of these limits is treated as lost. Each limit is far above what one engine step produces.
MAX_BATCH_BYTES = 8 * 2**20
MAX_BATCH_BLOCKS = 2**18  # This also limits the number of events, since an engine may send one for each block.
MAX_BATCH_RUNS = 2**14  # A run is a sequence of events that can be merged into one.

# Reading a value of the wrong shape raises one of these.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
# `_unpack` returns a small msgpack array as a list, and a large one as a lazy `map`.
_ARRAYS = (list, map)


class _TooLargeError(Exception):
    """The batch is over one of the limits."""


def decode(payload: bytes) -> Batch:
    """Decode one batch. This never raises: undecodable events are counted in `errors`, and the others are kept."""
    return decode_usual(payload) or decode_any(payload)


def decode_any(payload: bytes) -> Batch:
    try:
        if len(payload) > MAX_BATCH_BYTES:
            raise _TooLargeError
        stamp, items = islice(_unpack(payload), 2)
        if not isinstance(items, _ARRAYS):
            raise TypeError("the events are not a list")
        return _read_batch(float(stamp), items)
    except _TooLargeError:
        return Batch(None, [EventsLost()], errors=1, over_limit=True)
    except _MALFORMED:
        return Batch(None, [], errors=1)


def _read_batch(stamp: float, items: Iterable[Any]) -> Batch:
    batch = Batch(stamp, [])
    merger = _EventMerger()
    block_count = 0
    for event_count, item in enumerate(items, 1):
        try:
            event = _read_event(item)
        except _MALFORMED:
            event = None
            batch.errors += 1
        if isinstance(event, AllBlocksCleared):
            # A clear makes all earlier events irrelevant. That includes earlier clears, which are slow to apply.
            batch.events = [event]
            merger = _EventMerger()
        elif event is not None:
            merger.add(event)
            block_count += len(event.hashes)
            if len(merger.runs) > MAX_BATCH_RUNS or block_count > MAX_BATCH_BLOCKS:
                raise _TooLargeError
        if event_count > MAX_BATCH_BLOCKS:
            raise _TooLargeError
    batch.events += merger.events()
    return batch


# Section 1: reading one event.

# The order of the fields in an event that is sent as an array.
_STORED_FIELDS = (
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
)
_REMOVED_FIELDS = ("type", "block_hashes", "medium", "group_idx")
_MAX_GROUP = 2**31 - 1
_MAX_EXTRA_KEYS = 64  # A block with more than this is not matched.
_MAX_LOOKAHEAD = 64


def _read_event(item: Any) -> BlockEvent | AllBlocksCleared | None:
    """Returns None for an event that is of no use to the index."""
    if isinstance(item, _ARRAYS):
        values = list(islice(item, len(_STORED_FIELDS)))
        fields = _STORED_FIELDS if values[0] == "BlockStored" else _REMOVED_FIELDS
        item = dict(zip(fields, values, strict=False))
        if isinstance(named := item.get("lora_name"), dict):
            # Some releases of SGLang put a map of their own fields in this position.
            item |= {name: named.get(name) for name in ("cache_salt", "lora_name")}
    match item["type"]:
        case "BlockRemoved":
            hashes = _read_hashes(item["block_hashes"])
            return BlockRemoved(hashes, read_tier(item.get("medium")), _read_group(item))
        case "BlockStored":
            return _read_stored(item)
        case "AllBlocksCleared":
            return AllBlocksCleared()
    return None


def _read_stored(item: dict[str, Any]) -> BlockStored | None:
    hashes = _read_hashes(item["block_hashes"])
    tokens = _read_tokens(item.get("token_ids") or ())
    block_size = _read_size(item.get("block_size"))
    kind = KINDS.get(item.get("kv_cache_spec_kind"), Kind.UNKNOWN)
    skips_blocks = len(tokens) and len(tokens) != len(hashes) * block_size
    if not hashes and (kind.is_dense or not len(tokens)):
        return None
    if skips_blocks and kind is Kind.UNNAMED and item.get("group_idx") is not None:
        kind = Kind.UNKNOWN  # This is a sparse group, from a release that does not name the kind of a group.
    if skips_blocks and (
        kind.is_dense or not block_size or len(tokens) % block_size or len(tokens) < len(hashes) * block_size
    ):
        raise ValueError("the tokens do not fill the blocks")
    parent_hash = item.get("parent_block_hash")
    parent = None if parent_hash is None else _read_hashes([parent_hash])[0]
    tier = read_tier(item.get("medium"))
    event = BlockStored(hashes, parent, tokens, block_size, tier, _read_group(item))
    event.kind = kind
    event.window = _read_size(item.get("kv_cache_spec_sliding_window"))
    for _, following in zip(hashes, item.get("lookahead_token_ids") or (), strict=False):
        event.lookahead = len(following)
        if event.lookahead > _MAX_LOOKAHEAD:
            raise ValueError("the lookahead is too long")
        event.lookaheads.append(lookahead_number(array("I", following)))

    lora_name = item.get("lora_name")
    if lora_name:
        event.adapter = str(lora_name)
    elif item.get("lora_id"):
        # The adapter is known only by number, so it gets a name that no request uses.
        event.adapter = f"\0{item['lora_id']}"
    # SGLang sends the salt in a field of its own. vLLM puts it in `extra_keys`.
    if salt := item.get("cache_salt"):
        event.salt = str(salt)
    _read_extra_keys(event, item.get("extra_keys") or (), has_lora_name=bool(lora_name))
    return event


def _read_tokens(token_ids: Any) -> Tokens:
    # With speculative decoding, SGLang sends each token paired with the next one. A large array of pairs is a `map`.
    if token_ids and (not isinstance(token_ids, list) or isinstance(token_ids[0], list)):
        token_ids = (pair[0] for pair in token_ids)
    return np.frombuffer(array("I", token_ids), np.uint32)


def _read_extra_keys(event: BlockStored, extra_keys: Any, has_lora_name: bool) -> None:
    """Take the salt and the media from vLLM's `extra_keys`, which has one entry for each block.

    An entry lists what the engine hashed besides tokens. Its items are untagged, so only their order identifies them:
    first the adapter's name, then a hash and an offset for each media item, and last the salt. Only the first block of
    a prompt has a salt. Anything else makes the blocks from there on opaque.
    """
    size = event.block_size
    is_whole = len(event.tokens) == len(event.hashes) * size
    for position, entry in enumerate(islice(extra_keys, len(event.hashes))):
        if not entry:
            continue
        others = list(islice(entry, has_lora_name, _MAX_EXTRA_KEYS + 1))
        if others and position == 0 and event.parent is None and isinstance(others[-1], str):
            event.salt = others.pop()
        for other in others:
            match other:
                case [str(item_hash), int(offset)] if len(others) < _MAX_EXTRA_KEYS and offset < size:
                    # A negative offset is of an item that began in an earlier block.
                    if offset >= 0 and is_whole:
                        event.tokens[position * size + offset] = media_mark(item_hash)
                case _:
                    event.opaque_from = position
                    return


def _read_size(value: Any) -> int:
    if not 0 <= (size := int(value or 0)) <= MAX_WINDOW:
        raise ValueError("a block size or a window is out of range")
    return size


def _read_hashes(values: Any) -> list[int]:
    if not isinstance(values, list):
        raise TypeError("the hashes are not a list")
    return read_hashes(values)


def _read_group(item: dict[str, Any]) -> int:
    group = int(item.get("group_idx") or 0)
    if not 0 <= group <= _MAX_GROUP:
        raise ValueError("the cache group is out of range")
    return group


# Section 2: resizing events.


class _EventMerger:
    """Merges consecutive events that continue each other, and then splits the results at `STEP_BLOCKS` blocks.

    Engines send many events of one block each, which are far quicker to apply as one event. An event is applied without
    a pause, though, so a very long one would delay every request.
    """

    def __init__(self) -> None:
        # Each run is its first event, which collects the hashes of the later ones, and the tokens of those later ones.
        # The tokens are concatenated only once, at the end.
        self.runs: list[tuple[BlockEvent, list[Tokens]]] = []

    def add(self, event: BlockEvent) -> None:
        if self.runs and _continues(self.runs[-1][0], event):
            merged, later_tokens = self.runs[-1]
            merged.hashes += event.hashes
            if isinstance(event, BlockStored) and isinstance(merged, BlockStored):
                merged.lookaheads += event.lookaheads
                later_tokens.append(event.tokens)
        else:
            self.runs.append((event, []))

    def events(self) -> Iterator[BlockEvent]:
        for merged, later_tokens in self.runs:
            if later_tokens and isinstance(merged, BlockStored):
                merged.tokens = np.concatenate([merged.tokens, *later_tokens])
            if len(merged.hashes) <= STEP_BLOCKS or _skips_blocks(merged):
                yield merged
            else:
                for start in range(0, len(merged.hashes), STEP_BLOCKS):
                    yield _slice_event(merged, start, start + STEP_BLOCKS)


def _continues(previous: BlockEvent, event: BlockEvent) -> bool:
    """Whether one merged event would mean the same as these two."""
    if previous.tier != event.tier or previous.group != event.group:
        return False
    if isinstance(event, BlockRemoved):
        return isinstance(previous, BlockRemoved)
    return (
        isinstance(previous, BlockStored)
        and not _skips_blocks(previous)
        and not _skips_blocks(event)
        and len(event.tokens) > 0
        and len(previous.tokens) > 0
        and event.parent == previous.hashes[-1]
        and event.block_size == previous.block_size
        and event.opaque_from is None
        and previous.opaque_from is None
    )


def _skips_blocks(event: BlockEvent) -> bool:
    return isinstance(event, BlockStored) and len(event.tokens) > len(event.hashes) * event.block_size


def _slice_event(event: BlockEvent, start: int, end: int) -> BlockEvent:
    """The blocks from `start` to `end`, as an event of their own."""
    if isinstance(event, BlockRemoved):
        return replace(event, hashes=event.hashes[start:end])
    opaque_from = None
    if event.opaque_from is not None and event.opaque_from < end:
        opaque_from = max(event.opaque_from - start, 0)
    return replace(
        event,
        hashes=event.hashes[start:end],
        parent=event.hashes[start - 1] if start else event.parent,
        tokens=event.tokens[start * event.block_size : end * event.block_size],
        opaque_from=opaque_from,
        lookaheads=event.lookaheads[start:end],
    )


# Section 3: unpacking msgpack in bounded steps.

_MAX_SCALARS = 2**21
_MAX_FIELDS = 32
# This decoder takes a string, or an array of scalars such as token ids or hashes. Those are quick even when large.
_FLAT_DECODER = msgspec.msgpack.Decoder(
    Annotated[list[int | bytes | None], msgspec.Meta(max_length=_MAX_SCALARS)] | str
)
# This decoder takes only the outer array or map, and leaves each value in it as raw bytes.
_SHALLOW_DECODER = msgspec.msgpack.Decoder(
    Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_BATCH_BLOCKS)]
    | Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=_MAX_FIELDS)]
)


def _unpack(raw: bytes | msgspec.Raw) -> Any:
    """Decode msgpack. In a large map or a large nested array, each value is decoded only when it is read.

    msgspec holds the GIL for a whole call, so a worker thread alone does not protect the event loop: eight million
    empty arrays would hold it for seconds and take 700 MB.

    Raises _TooLargeError, or ValueError if the bytes are not msgpack. Reading from a lazy result may raise them too.
    """
    if len(raw) <= SMALL_BYTES:
        return msgspec.msgpack.decode(raw)
    with contextlib.suppress(msgspec.ValidationError):
        return _FLAT_DECODER.decode(raw)
    try:
        values = _SHALLOW_DECODER.decode(raw)
    except msgspec.ValidationError as error:
        raise _TooLargeError from error
    return _LazyFields(values) if isinstance(values, dict) else map(_unpack, values)


class _LazyFields(dict[str, Any]):
    """A msgpack map that holds its values as raw bytes, and decodes one when it is read."""

    def __getitem__(self, name: str) -> Any:
        return _unpack(super().__getitem__(name))

    def get(self, name: str, default: Any = None) -> Any:
        raw = super().get(name)
        return default if raw is None else _unpack(raw)
