"""What the router tells a worker: its configuration at the start, and its view of the pool whenever that changes."""

from collections.abc import Sequence
from dataclasses import dataclass

from extproc.gateway.tls import KeyPair
from extproc.scheduling.policies import Rewrite
from extproc.settings import Settings
from extproc.types import EndpointSpec, EngineInfo


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    settings: Settings  # Its limits on memory are this worker's share of the replica's.
    port: int  # The ext-proc port.
    key_pair: KeyPair | None
    chat_template: str | None  # The text of --chat-template, which the router has read.
    threads: int  # How many threads may tokenize.


@dataclass(frozen=True, slots=True)
class TokenizerChoice:
    """The tokenizer that the router has loaded and verified. Each worker loads its own copy."""

    name: str
    differs_from_file: bool  # It is False if tokenizer.json is used as written.


@dataclass(frozen=True, slots=True)
class RouterView:
    """What a worker needs of the router's state to accept, rewrite and tokenize a request without asking."""

    key_pair: KeyPair | None  # The last good certificate.
    rewrites: Sequence[Rewrite]
    tokenizer: TokenizerChoice | None
    tokenizer_unavailable_reason: str
    mismatched_apis: frozenset[str]
    # A worker may ask any engine to tokenize, so it knows them all, and not only those that it reads.
    endpoints: dict[EndpointSpec, EngineInfo]
    ejected: frozenset[EndpointSpec]
