"""Brings events to the size that suits the event loop.

Engines send many events of one block each, and a run of them is applied far faster as one. A very long one would hold
up every stream, so it is cut.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from extproc.index.events import BlockRemoved, BlockStored, Event
from extproc.types import Tokens

STEP_BLOCKS = 4096  # About 15 ms of work.
_EVENT_BLOCKS = 8  # An event costs as much as this many more blocks.
_OF_BLOCKS = (BlockStored, BlockRemoved)


def weight(event: Event) -> int:
    """The work of applying it, in blocks."""
    return _EVENT_BLOCKS + (len(event.hashes) if isinstance(event, _OF_BLOCKS) else 0)


class Runs:
    def __init__(self) -> None:
        self._runs: list[
            tuple[BlockStored | BlockRemoved, list[Tokens]]
        ] = []  # With the tokens of the events joined to each.

    def add(self, event: BlockStored | BlockRemoved) -> int:
        """Returns the number of runs."""
        if self._runs and _continues(self._runs[-1][0], event):
            run, more = self._runs[-1]
            run.hashes += event.hashes
            if isinstance(event, BlockStored):
                more.append(event.tokens)
        else:
            self._runs.append((event, []))
        return len(self._runs)

    def pieces(self) -> Iterator[Event]:
        for run, more in self._runs:
            if more and isinstance(run, BlockStored):
                run.tokens = np.concatenate([run.tokens, *more])
            if len(run.hashes) <= STEP_BLOCKS:
                yield run
            else:
                yield from (_piece(run, start) for start in range(0, len(run.hashes), STEP_BLOCKS))


def _piece(run: BlockStored | BlockRemoved, start: int) -> Event:
    end = start + STEP_BLOCKS
    if isinstance(run, BlockRemoved):
        return replace(run, hashes=run.hashes[start:end])
    return replace(
        run,
        hashes=run.hashes[start:end],
        parent=run.hashes[start - 1] if start else run.parent,
        tokens=run.tokens[start * run.block_size : end * run.block_size],
        opaque_from=None if run.opaque_from is None or run.opaque_from >= end else max(run.opaque_from - start, 0),
    )


def _continues(last: Event, event: Event) -> bool:
    if isinstance(event, BlockRemoved):
        return isinstance(last, BlockRemoved) and last.tier == event.tier and last.group == event.group
    return (
        isinstance(event, BlockStored)
        and isinstance(last, BlockStored)
        and event.parent == last.hashes[-1]
        and (event.tier, event.group, event.block_size) == (last.tier, last.group, last.block_size)
        and event.opaque_from is last.opaque_from is None
        and bool(len(event.tokens) and len(last.tokens))
    )
