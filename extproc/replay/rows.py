"""One request of a trace file, in the same form whatever the file's format."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass


class TraceError(Exception):
    """A trace cannot be used. The message names the file, the line if there is one, and the cause."""


@dataclass(slots=True)
class Row:
    place: str  # The file and the line, for messages.
    seconds: float | None  # When it arrived, if the file says.
    length: int
    output: int
    ids: Sequence[Hashable] | None  # One for each block. None means that the file says nothing of prefixes.
    block_size: int | None = None
    scope: Hashable = None  # Ids are equal only within one scope.
    session: Hashable = None
    delay: float | None = None  # The seconds between the session's previous answer and this request.
    pool: str | None = None
    parent: Hashable = None  # Where each turn has a `session` of its own, this is that of the turn before it.
