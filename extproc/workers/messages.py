"""What the router tells a worker: its configuration at the start, and its view of the pools whenever that changes."""

from collections.abc import Sequence
from dataclasses import dataclass

from extproc.gateway.tls import KeyPair
from extproc.scheduling.policies import Rewrite
from extproc.settings import Settings
from extproc.tokenization.store import TokenizerSource
from extproc.types import EndpointSpec, EngineInfo


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    # The settings of each pool's port and of FRONT. Their limits on memory are this worker's share of the replica's.
    listeners: dict[str, Settings]
    key_pair: KeyPair | None
    threads: int  # How many threads may tokenize for each pool.

    @property
    def settings(self) -> Settings:
        """For what does not depend on the pool."""
        return next(iter(self.listeners.values()))


@dataclass(frozen=True, slots=True)
class ModelView:
    source: TokenizerSource | None  # The tokenizer that the router has loaded. Each worker loads its own copy.
    unavailable_reason: str
    mismatched_apis: frozenset[str]


@dataclass(frozen=True, slots=True)
class PoolView:
    """What a worker needs of one pool to rewrite and tokenize a request without asking."""

    rewrites: Sequence[Rewrite]
    models: dict[str, ModelView]  # The keys are `EngineInfo.model_key`.
    # A worker may ask any engine to tokenize, so it knows them all, and not only those that it reads.
    endpoints: dict[EndpointSpec, EngineInfo]
    ejected: frozenset[EndpointSpec]


@dataclass(frozen=True, slots=True)
class RouterView:
    key_pair: KeyPair | None  # The last good certificate.
    pools: dict[str, PoolView]
