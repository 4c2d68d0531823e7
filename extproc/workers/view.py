"""Collects the router's state that workers need into a `RouterView`."""

from extproc.gateway.tls import Certificate
from extproc.load.outliers import OutlierDetector
from extproc.scheduling.policies import Policies
from extproc.scheduling.pool import Pool
from extproc.tokenization.sources import TokenizerState, TokenSources
from extproc.types import EndpointSpec, EngineInfo
from extproc.workers.messages import RouterView, TokenizerChoice


class ViewSource:
    """It is asked many times a second, so the list of endpoints is built again only when the pool has changed."""

    def __init__(
        self,
        pool: Pool,
        policies: Policies,
        outliers: OutlierDetector,
        state: TokenizerState,
        sources: TokenSources,
        certificate: Certificate | None,
    ) -> None:
        self._pool = pool
        self._policies = policies
        self._outliers = outliers
        self._state = state
        self._sources = sources
        self._certificate = certificate
        self._revision = -1
        self._endpoints: dict[EndpointSpec, EngineInfo] = {}

    def current(self) -> RouterView:
        if self._revision != self._pool.revision:
            self._revision = self._pool.revision
            self._endpoints = {endpoint.spec: endpoint.info for endpoint in self._pool}
        tokenizer = self._state.tokenizer
        return RouterView(
            key_pair=self._certificate.current() if self._certificate else None,
            rewrites=self._policies.rewrites,
            tokenizer=TokenizerChoice(tokenizer.name, tokenizer.differs_from_file) if tokenizer else None,
            tokenizer_unavailable_reason=self._state.unavailable_reason,
            mismatched_apis=frozenset(self._sources.mismatched_apis),
            endpoints=self._endpoints,
            ejected=frozenset(self._pool[slot].spec for slot in self._outliers.out_of_service()),
        )
