"""One endpoint's cache as its events report it.

Events name blocks by the engine's hashes, which are opaque to us. The table maps each to our chain state, which
resolves parents and removals, and counts its copies in each tier. A batch of events is applied by reading every entry
it touches at once, stepping through the events in order on that copy, and writing the result back at once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extproc.index.anchors import Anchors
from extproc.index.events import BlockRemoved, BlockStored, Tier
from extproc.index.holders import CPU, DOUBTED, GPU, STORAGE, Holders
from extproc.index.keys import BlockHasher
from extproc.index.table import Table
from extproc.types import BlockKeys, Words, keys_of

# `copies` has a count for each tier, then a mark for a block that was on the GPU before events were lost.
# `age` orders entries for expiry, lowest first.
ENTRY = np.dtype([("state", "<u8", 2), ("copies", "u1", 4), ("age", "<u4")])
_DOUBT = 3
_FLAGS = np.array([GPU, CPU, STORAGE, DOUBTED], np.uint8)
_MASK = GPU | CPU | STORAGE | DOUBTED
_MAX_COPIES = 255
_ANCHOR_ATTEMPTS = 16  # In one batch. Each reads every unconfirmed prompt of the endpoint.


class Residency:
    def __init__(self, slot: int, keyer: BlockHasher, holders: Holders) -> None:
        self._slot, self._keyer, self._holders = slot, keyer, holders
        self._table = Table(ENTRY)
        self.anchors = Anchors(slot, keyer, holders)
        self._age = 0
        self.on_gpu = 0
        self.orphans = 0  # Blocks announced under a parent that we never saw.

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def plan(self, blocks: int) -> None:
        if not self._table:
            self._table = Table(ENTRY, blocks)

    def apply(self, events: Sequence[BlockStored | BlockRemoved], in_flight: Sequence[BlockKeys] = ()) -> Words:
        """Apply events in order. Returns the keys that came to be on the GPU, even if a later event removed them."""
        hashes: list[int] = []
        for event in events:
            hashes += event.hashes
            if isinstance(event, BlockStored) and event.parent is not None:
                hashes.append(event.parent)
        names, inverse = np.unique(self._keyer.names(hashes), return_inverse=True)
        places, before = self._table.read(names)
        draft = _Draft(names, before.copy())
        self._age += 1

        rows, start, inferred, attempts = inverse.tolist(), 0, [], _ANCHOR_ATTEMPTS if in_flight else 0
        for event in events:
            own = rows[start : (start := start + len(event.hashes))]
            if isinstance(event, BlockRemoved):
                draft.remove(own, event.tier)
                continue
            parent = None
            if event.parent is not None:
                parent, start = rows[start], start + 1
                if attempts and event.tier == Tier.GPU and len(event.tokens) and not draft.copies[parent][Tier.GPU]:
                    attempts -= 1
                    if (states := self.anchors.find(event, in_flight)) is not None:
                        draft.states[parent] = states[-1]
                        draft.store([parent], Tier.GPU, self._age)
                        inferred.append(keys_of(states[:-1]))
                        self.anchors.add(int(names[parent]), inferred[-1])
            if not self._name(draft, event, own, parent):
                own = [row for row in own if any(draft.copies[row])]
                self.orphans += len(event.hashes) - len(own)
            draft.store(own, event.tier, self._age)

        self._commit(names, places, before, draft.finish())
        return np.concatenate([keys_of(draft.states[draft.stored]), *inferred])

    def items(self) -> tuple[Words, NDArray[Any]]:
        return self._table.items()

    def restore(self, names: Words, entries: NDArray[Any]) -> None:
        self.trim(0)
        self._overwrite(names, entries)
        self._age = int(entries["age"].max(initial=0))

    def doubt(self) -> None:
        """Stop vouching for any block, but keep the names, so that later removals and children still resolve."""
        names, entries = self._table.items()
        copies = entries["copies"]
        copies[:, _DOUBT] |= copies[:, Tier.GPU] > 0
        copies[:, :_DOUBT] = 0
        self._overwrite(names, entries)

    def drop_doubted(self) -> None:
        names, entries = self._table.items()
        entries["copies"][:, _DOUBT] = 0
        self._overwrite(names, entries)

    def trim_gpu(self, limit: int) -> None:
        """Some announcements are never followed by a removal, so the oldest go once the cache cannot hold them all."""
        names, entries = self._table.items()
        held = np.flatnonzero(_flags(entries) & (GPU | DOUBTED))
        oldest = held[np.lexsort((entries["age"][held], entries["copies"][held, _DOUBT] == 0))[: len(held) - limit]]
        entries = entries[oldest]
        entries["copies"][:, [Tier.GPU, _DOUBT]] = 0
        self._overwrite(names[oldest], entries)

    def trim(self, limit: int) -> None:
        names, entries = self._table.items()
        oldest = np.argsort(entries["age"])[: max(len(names) - limit, 0)]
        self._overwrite(names[oldest], np.zeros(len(oldest), ENTRY))

    def _name(self, draft: "_Draft", event: BlockStored, own: list[int], parent: int | None) -> bool:
        """Give the event's blocks their chain states, if the chain can be followed to them."""
        if not len(event.tokens):
            return False
        if parent is None:
            state = self._keyer.root(event.adapter, event.salt)
        elif any(draft.copies[parent]):
            state = draft.states[parent].tobytes()
        else:
            return False
        states = self._keyer.extend(state, event.tokens, event.block_size)
        if event.opaque_from is not None:
            # No prompt's chain leads to these states, yet children and removals resolve through them.
            states[event.opaque_from :] = draft.names[own[event.opaque_from :], None]
        draft.states[own] = states
        return True

    def _overwrite(self, names: Words, entries: NDArray[Any]) -> None:
        self._commit(names, *self._table.read(names), entries)

    def _commit(self, names: Words, places: NDArray[np.intp], before: NDArray[Any], after: NDArray[Any]) -> None:
        old_flags, new_flags = _flags(before), _flags(after)
        old_keys, new_keys = keys_of(before["state"]), keys_of(after["state"])
        changed = (old_flags != new_flags) | (old_keys != new_keys)
        left, came = changed & (old_flags != 0), changed & (new_flags != 0)
        flags = np.concatenate([np.zeros(np.count_nonzero(left), np.uint8), new_flags[came]])
        self._holders.assign(np.concatenate([old_keys[left], new_keys[came]]), self._slot, _MASK, flags)
        self._table.write(names, places, after, new_flags != 0)
        if self.anchors.ancestors:
            self.anchors.drop(names[new_flags & GPU == 0].tolist())
        self.on_gpu += int(
            np.count_nonzero(new_flags & (GPU | DOUBTED)) - np.count_nonzero(old_flags & (GPU | DOUBTED))
        )


class _Draft:
    """The entries that a batch touches, in lists: stepping through those is far quicker than through arrays."""

    def __init__(self, names: Words, entries: NDArray[Any]) -> None:
        self.names = names
        self._entries = entries
        self.states: Words = entries["state"]
        self.copies: list[list[int]] = entries["copies"].tolist()
        self._ages: list[int] = entries["age"].tolist()
        self.stored: list[int] = []

    def store(self, rows: list[int], tier: int, age: int) -> None:
        for row in rows:
            copies = self.copies[row]
            if copies[tier] < _MAX_COPIES:
                copies[tier] += 1
            self._ages[row] = age
        if tier == Tier.GPU:
            self.stored += rows
            for row in rows:
                self.copies[row][_DOUBT] = 0

    def remove(self, rows: list[int], tier: int) -> None:
        for row in rows:
            copies = self.copies[row]
            if copies[tier]:
                copies[tier] -= 1
                # A copy that outlives a removal may be only a repeated announcement, so it expires first.
                self._ages[row] = 0
            elif tier == Tier.GPU:
                copies[_DOUBT] = 0

    def finish(self) -> NDArray[Any]:
        self._entries["copies"] = self.copies
        self._entries["age"] = self._ages
        return self._entries


def _flags(entries: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray((entries["copies"] > 0).view(np.uint8) @ _FLAGS)
