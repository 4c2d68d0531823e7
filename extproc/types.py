"""The types that cross package boundaries. Nothing here does I/O or makes a decision.

Requests, prompts, keys, reservations and response events are plain data. They hold no reference to a running part, so
they can be copied to another process.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint32]
Words = NDArray[np.uint64]
Floats = NDArray[np.float64]
Slots = NDArray[np.intp]
Clock = Callable[[], float]
TokenSource = Literal["given", "local", "engine", "approximate", "none"]

FRONT = "*"  # Among the names of pools, this stands for the ext-proc port that chooses a pool by the model.
TYPICAL_OUTPUT_TOKENS = 256
SILENCE_SECONDS = 0.25  # A stream that ends after a shorter pause than this was cut, and was not silent.


# Endpoints


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, slots=True)
class EndpointSpec:
    """A model server as discovery describes it. If any field changes, it counts as a new engine with an empty cache."""

    host: str
    port: int
    events_port: int | None = None
    replay_port: int | None = None
    uid: str = ""  # The UID of its pod.
    rank: int = 0  # Its data-parallel rank. With a port for each, that is the port's place in the pool's target ports.
    shares_port: bool = False  # Whether it is a further rank behind the port of another endpoint.
    role: str = ""  # The value of llm-d's role label. It is empty for an engine that both prefills and decodes.
    tls: bool = False  # Whether it serves HTTPS.
    pool: str = field(default="", compare=False)  # The pool= option of a static endpoint.
    name: str = field(default="", compare=False)  # Its pod's name, or the host name that it was listed under.

    @property
    def server_name(self) -> str:
        """The name that its certificate should have."""
        return self.host if self.uid else self.name or self.host


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What an engine lists at /v1/models. Empty fields are unknown. Only `EngineRecorder` replaces it."""

    models: frozenset[str] = frozenset()  # The names of the base model.
    adapters: frozenset[str] = frozenset()
    root: str | None = None  # The hub name or path that the engine loaded the base model from.
    context: int | None = None  # Its max_model_len.
    engine: str = ""  # The `owned_by` of its base model, such as "vllm".

    @property
    def names(self) -> frozenset[str]:
        """Every name that a request may give as its model."""
        return self.models | self.adapters

    @property
    def model_key(self) -> str:
        """This tells base models apart. Neither part does alone: pods mount models at one path, and reuse names."""
        return "\0".join([self.root, *sorted(self.models)]) if self.root else ""

    @property
    def label(self) -> str:
        """The base model, as messages name it."""
        name = min(self.models, default=self.root or "")
        return f"{name} ({self.root})" if self.root and self.root != name else name


@dataclass(slots=True)
class EngineMetrics:
    """What an engine's /metrics page has shown. None means unknown. Only `EngineRecorder` writes it."""

    prefix_caching: bool | None = None
    asleep: bool = False
    offloads: bool = False
    unreported_groups: bool = False  # Whether it has cache groups that its events leave out.
    max_adapters: int | None = None
    active_adapters: frozenset[str] = frozenset()
    hit_rate: float | None = None  # The prefix cache's hit rate over recent scrapes.
    # These count prompt tokens since our first scrape, and go on rising when the engine restarts.
    queried_tokens: float = 0
    hit_tokens: float = 0
    computed_tokens: float | None = None


@dataclass(frozen=True, slots=True)
class EventStatus:
    """The state of our subscription to an engine's KV events. Only `EventRecorder` replaces it."""

    address: str | None = None  # It is None if the engine publishes no events.
    connected: bool = False
    complete: bool = True  # Whether we have every event since the engine started.
    undecodable: int = 0  # The number of events and batches that could not be decoded.
    undecodable_at: float | None = None
    over_limit: bool = False  # Whether the last of those was a batch that is too large for us.
    lost_at: float | None = None  # When a gap last could not be filled.


@dataclass(frozen=True, slots=True)
class CacheTraits:
    """What the metrics, the model and the settings say of an engine's cache, beyond what its events show."""

    match_unit: int | None = None  # vLLM's --prefix-match-unit.
    chunk_tokens: int | None = None  # The model's attention_chunk_size.
    speculates: bool = False  # Whether its metrics show any kind of speculative decoding.
    drops_block: bool | None = None  # Whether a hit loses its last block, as with EAGLE. None is to be learned.
    offload_tokens: int = 0  # The size of its offload tiers.


class Endpoint:
    """An engine, from when it joins the pool until it leaves.

    Endpoints compare by identity, so a request that ends late cannot change the load of a new pod at the same address.
    """

    __slots__ = ("address", "events", "header_rank", "id", "info", "metrics", "slot", "spec")

    def __init__(self, spec: EndpointSpec, slot: int) -> None:
        self.spec = spec
        self.slot = slot  # Its position in every per-endpoint array.
        self.address = join_address(spec.host, spec.port)
        self.id = f"{self.address}/{spec.rank}" if spec.shares_port else self.address  # No other endpoint has it.
        # With several ranks behind its port, this is the one that a request must name in a header.
        self.header_rank = spec.rank if spec.shares_port else None
        self.info = EngineInfo()
        self.metrics = EngineMetrics()
        self.events = EventStatus()

    @property
    def rank(self) -> int:
        return self.spec.rank if self.header_rank is None else self.header_rank

    def __repr__(self) -> str:
        return f"Endpoint({self.id})"


class EngineError(Exception):
    """An HTTP call to an engine failed. `status` is None if it did not answer, and `refused` if its port is closed."""

    def __init__(self, message: str, status: int | None = None, refused: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.refused = refused


# Requests and prompts


@dataclass(slots=True)
class Request:
    """An HTTP request as the gateway showed it to us."""

    path: str
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)
    subset: frozenset[str] | None = None  # The gateway's subset hint: the only endpoints that may be picked.
    timeout: float | None = None  # Seconds until the gateway stops waiting for our answer, if it has such a limit.
    skip_reason: str | None = None  # If set, the body is not tokenized, and this fall-back reason is counted.
    dry_run: bool = False  # The request is only being explained, so no metric counts it.
    waited: float = 0.0  # Seconds that it has waited in this process. They count towards the deadline for tokenizing.
    overloaded: bool = False  # Picks have fallen behind, so the body is not tokenized.
    declared_bytes: int = 0  # Its content-length, which is all that we know of the size of a body that we did not see.
    fingerprint: int = 0  # A checksum of the body's size and its two ends, by which a retry is recognized.
    tokenized_at: float | None = None  # When the tokenizer service was done with it, by `time.monotonic`.
    pool: str = ""  # The pool that the front port chose for it.
    client_model: str | None = None  # The model that the client named, if a rewrite has changed it.
    # For the Responses API: the stored response that it needs, and the id of the one that it creates. That id is empty
    # if the client has left it open.
    needs_response: str | None = None
    creates_response: str | None = None


@dataclass(slots=True)
class Prompt:
    """The token ids of a request: one sequence for each prompt of a batch, and none if the ids are unknown."""

    source: TokenSource
    sequences: Sequence[Tokens]
    length: int  # The tokens of all sequences, or an estimate from the body's size.
    model: str | None = None
    salt: str | None = None
    reads_cache: bool = True  # It is False if the engine skips its prefix cache, as it does for prompt_logprobs.
    exact: bool = True  # Whether every id is the one that the engine will compute.
    output: int = 0  # The request's max_tokens, or 0 if it gives none.
    fallback: str | None = None  # The reason why the source is "approximate" or "none".
    media: Sequence[tuple[int, str]] = ()  # The position of each image or other item, and the engine's hash of it.
    lora_path: str | None = None  # These two are SGLang's request fields.
    extra_key: str | None = None
    # During a rollout, models with different tokenizers may serve one name. These ids then hold only for the models
    # with these keys, and `variants` has the ids for the others.
    model_keys: tuple[str, ...] = ()
    variants: Sequence["Prompt"] = ()


class BlockKeys:
    """The key of each whole block of one prompt. Two prompts with the same key at a position are equal up to there."""

    __slots__ = ("block_size", "keys", "packed", "reusable", "states", "tokens")

    def __init__(self, states: Words, block_size: int, tokens: int) -> None:
        self.states = states  # The 128-bit state of the hash chain after each block.
        self.block_size = block_size
        self.tokens = tokens
        self.packed = keys_of(states).tobytes()  # Sorting by these bytes puts prompts with a common prefix together.
        self.keys = memoryview(self.packed).cast("Q")
        # An engine always computes the last token, so a block that ends the prompt is never a hit.
        self.reusable = min(len(states), max(tokens - 1, 0) // block_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockKeys, (self.states, self.block_size, self.tokens)

    def array(self) -> Words:
        return np.frombuffer(self.packed, np.uint64)

    def shared(self, other: "BlockKeys") -> int:
        """The tokens in the leading blocks that both prompts have."""
        ours = self.keys
        theirs = other.keys
        blocks = range(min(len(ours), len(theirs)))
        return self.block_size * bisect_left(blocks, True, key=lambda i: ours[i] != theirs[i])


def keys_of(states: Words) -> Words:
    """A block's key is half of its chain state, with the low bit set because zero marks an empty place in a table."""
    return states[:, 0] | np.uint64(1)


@dataclass(slots=True)
class RequestKeys:
    """What is needed to make a request's block keys, and the keys made so far.

    Engines in one pool may differ in block size, so `Index.block_keys` fills `by_block_size` as each size is needed.
    """

    root: bytes  # The first state of the hash chain, which comes from the adapter and the cache salt.
    sequences: Sequence[Tokens]
    length: int
    exact: bool
    reads_cache: bool
    by_block_size: dict[int, list[BlockKeys]] = field(default_factory=dict)


@dataclass(slots=True)
class Overlap:
    """Prompt tokens that endpoints need not compute: a row for each prompt, and a column for each endpoint slot."""

    cached: Floats  # The tokens that KV events place on the GPU.
    expected: Floats  # The same plus prompts in flight, routing history, and a share of offloaded blocks.
    # Only for engines that compute a shared prefix twice before it hits: the tokens that they have computed once. It is
    # infinite for other endpoints, and None if the pool has no such engine.
    computed_once: Floats | None = None


# The picker's answer, and the response


# Our own Envoy marks each request with the first header. It is then told in the others where to retry a refused
# connection, and which name to expect in the certificate of an engine that serves TLS.
OWN_PROXY_HEADER = "x-kvpick-proxy"
RETRY_HEADERS = ("x-kvpick-retry-1", "x-kvpick-retry-2")
TLS_NAME_HEADER = "x-kvpick-tls-name"
RANK_HEADER = "x-data-parallel-rank"


@dataclass(slots=True)
class Route:
    """What the gateway is told."""

    addresses: list[str]  # The destination comes first, and then any fallback endpoints.
    headers: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    cached_tokens: int = 0
    expected_tokens: int = 0
    tokens: int = 0
    token_source: TokenSource = "none"
    retries: list[str] = field(default_factory=list)  # The fallback endpoints that our own Envoy is told in headers.
    held_seconds: float = 0.0  # How long flow control queued the request.
    response_id: str | None = None  # The id that the engine must give the response, which goes into the body.

    def summary(self) -> dict[str, str | int]:
        """The fields for the debug header, logs and traces. None of them holds a client's text."""
        return {
            "endpoint": self.addresses[0],
            "cached_tokens": self.cached_tokens,
            "expected_tokens": self.expected_tokens,
            "tokens": self.tokens,
            "token_source": self.token_source,
        }


@dataclass(frozen=True, slots=True)
class Reservation:
    """A routed request. It counts as load on its endpoint until it is passed to `Picker.release`."""

    id: int
    route: Route
    pool: str = ""  # Only the front port sets this.


class RefusedError(Exception):
    """The picker answers this request itself, with this HTTP status."""

    def __init__(self, status: int, reason: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        return RefusedError, (self.status, self.reason, str(self), self.retry_after)


class AnsweredError(Exception):
    """The picker answers this request itself, with status 200 and this JSON."""

    def __init__(self, body: bytes) -> None:
        super().__init__("answered")
        self.body = body


@dataclass(frozen=True, slots=True)
class ResponseStarted:
    """The response has this status, by its headers or by an error event in its stream."""

    status: int
    served_by: str | None  # The endpoint that the gateway really used, if it says.


@dataclass(frozen=True, slots=True)
class FirstToken:
    """The first token of a streamed response has come. Its headers are no such sign, as engines send them at once."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The response says how many prompt tokens the engine found in its cache, or how many it generated."""

    cached_tokens: int | None
    output_tokens: int | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Stalled:
    """The stream is ending early, and its tokens had stopped coming some time before."""


@dataclass(frozen=True, slots=True)
class ResponseHidden:
    """The gateway has its destination, and will tell us nothing of the response, not even when it ends."""


ResponseEvent = ResponseStarted | FirstToken | Usage | Stalled | ResponseHidden


class Outcome(Enum):
    """How a routed request ended."""

    DONE = "done"
    UNSEEN = "unseen"  # A stream began well, and the gateway does not show us whether it ended or was cut.
    ABORTED = "aborted"  # The client or the gateway left first.
    REJECTED = "rejected"  # It got an error that is the request's fault.
    FAILED = "failed"  # It got an error that is the endpoint's fault.
