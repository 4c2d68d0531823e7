"""The few value types that cross package boundaries. Nothing here does I/O or makes a decision."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint32]
Words = NDArray[np.uint64]
Floats = NDArray[np.float64]
Slots = NDArray[np.intp]
Clock = Callable[[], float]
TokenSource = Literal["given", "local", "engine", "approximate", "none"]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    """A model server as membership describes it. A different value means a different engine and an empty cache."""

    host: str
    port: int
    events_port: int | None = None
    replay_port: int | None = None
    uid: str = ""
    rank: int = 0
    role: str = ""  # As in llm-d's role label. Empty for an engine that does everything itself.


@dataclass(slots=True)
class EngineFacts:
    """What an engine has told us about itself. None and empty mean unknown."""

    models: frozenset[str] = frozenset()
    adapters: frozenset[str] = frozenset()
    root: str | None = None  # What it loaded the base model from.
    context: int | None = None
    prefix_caching: bool | None = None
    queried: float = 0  # Prompt tokens that it has looked up, and found, since the self-check last took them.
    hit: float = 0
    hit_rate: float | None = None  # Lately, by those counters.
    max_adapters: int | None = None
    active_adapters: frozenset[str] = frozenset()
    recent_adapters: tuple[str, ...] = ()
    asleep: bool = False

    events_address: str | None = None
    publishes: bool = False  # We are connected to that address.
    whole: bool = True  # We have every event of this run.
    heard_at: float | None = None
    computed: float | None = None  # Prompt tokens that it has computed since then, by its counters.
    garbled: int = 0  # Events and batches that could not be decoded.
    garbled_at: float | None = None
    lost_at: float | None = None

    @property
    def names(self) -> frozenset[str]:
        """What a request may give as its model."""
        return self.models | self.adapters


class Endpoint:
    """One stay of a member in the pool. It compares by identity, so a late release cannot touch a successor."""

    __slots__ = ("address", "facts", "slot", "spec")

    def __init__(self, member: EndpointSpec, slot: int) -> None:
        self.spec = member
        self.slot = slot  # Its position in every per-endpoint array.
        self.address = join_address(member.host, member.port)
        self.facts = EngineFacts()

    def __repr__(self) -> str:
        return f"Endpoint({self.address})"


@dataclass(slots=True)
class Request:
    path: str
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    subset: frozenset[str] | None = None
    timeout: float | None = None  # Seconds until the gateway gives up on our answer, where it has a limit.
    skip_reason: str | None = None  # Why the body, or the part of it that has come, is not to be tokenized.
    dry_run: bool = False  # Only to be explained, so it is not counted.


@dataclass(slots=True)
class Route:
    """What the gateway is told."""

    addresses: list[str]  # The destination, then any to fall back on.
    headers: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    cached_tokens: int = 0
    expected_tokens: int = 0
    tokens: int = 0
    token_source: TokenSource = "none"

    def summary(self) -> dict[str, str | int]:
        """For the debug header, logs and traces. Nothing in it is a client's text."""
        names = ("cached_tokens", "expected_tokens", "tokens", "token_source")
        return {"endpoint": self.addresses[0]} | {name: getattr(self, name) for name in names}


@dataclass(slots=True)
class Prompt:
    """The token ids of a request: one sequence for each prompt of a batch, and none when they are unknown."""

    source: TokenSource
    sequences: Sequence[Tokens]
    length: int
    model: str | None = None
    salt: str | None = None
    reads_cache: bool = True
    exact: bool = True  # Whether these are the engine's own ids from end to end.
    output: int = 0  # The most tokens that it asks for, if it says.
    fallback: str | None = None  # Why the source is approximate or none.


class BlockKeys:
    """The keyed hash chain of one prompt. Equal keys at a position mean equal prompts up to there."""

    __slots__ = ("block_size", "keys", "packed", "reusable", "states", "tokens")

    def __init__(self, states: Words, block_size: int, tokens: int) -> None:
        self.states = states
        self.block_size = block_size
        self.tokens = tokens
        self.packed = keys_of(states).tobytes()
        self.keys = memoryview(self.packed).cast("Q")
        # An engine always computes the last token, so a block that ends the prompt is never a hit.
        self.reusable = min(len(states), max(tokens - 1, 0) // block_size)

    def array(self) -> Words:
        return np.frombuffer(self.packed, np.uint64)

    def shared(self, other: "BlockKeys") -> int:
        """Tokens in the leading blocks that both prompts have."""
        ours, theirs = self.keys, other.keys
        blocks = range(min(len(ours), len(theirs)))
        return self.block_size * bisect_left(blocks, True, key=lambda i: ours[i] != theirs[i])


def keys_of(states: Words) -> Words:
    """Half of each 128-bit chain state. The low bit is set because zero marks an empty place in a table."""
    return states[:, 0] | np.uint64(1)


class RequestKeys:
    """A request's chains, made on first use for each block size in the pool."""

    __slots__ = ("_chains", "_make", "count", "exact", "length", "reads_cache")

    def __init__(self, prompt: Prompt, make: Callable[[int], list[BlockKeys]]) -> None:
        self.count = len(prompt.sequences)
        self.length = prompt.length
        self.exact = prompt.exact
        self.reads_cache = prompt.reads_cache
        self._make = make
        self._chains: dict[int, list[BlockKeys]] = {}

    def at(self, block_size: int) -> list[BlockKeys]:
        if block_size not in self._chains:
            self._chains[block_size] = self._make(block_size)
        return self._chains[block_size]


@dataclass(slots=True)
class Overlap:
    """Prompt tokens that endpoints need not compute: a row for each prompt, a column for each endpoint slot."""

    cached: Floats  # From events alone.
    expected: Floats  # With history, offload tiers at their worth, and prompts in flight.


class RefusedError(Exception):
    """The picker answers this request itself."""

    def __init__(self, status: int, reason: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.retry_after = retry_after


class Outcome(Enum):
    DONE = "done"
    UNSEEN = "unseen"  # A stream began well, and the gateway does not show us whether it ended or was cut.
    ABORTED = "aborted"
    REJECTED = "rejected"  # The request's fault.
    FAILED = "failed"  # The endpoint's fault.


@dataclass(frozen=True, slots=True)
class ResponseStarted:
    status: int
    served_by: str | None


@dataclass(frozen=True, slots=True)
class FirstToken:
    pass


@dataclass(frozen=True, slots=True)
class Usage:
    cached_tokens: int


ResponseEvent = ResponseStarted | FirstToken | Usage
