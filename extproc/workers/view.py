"""Collects what workers need of one pool into a `PoolView`."""

from extproc.load.outliers import OutlierDetector
from extproc.scheduling.policies import Policies
from extproc.scheduling.pool import Pool
from extproc.tokenization.models import Model, Models
from extproc.types import EndpointSpec, EngineInfo
from extproc.workers.messages import ModelView, PoolView


class ViewSource:
    """It is asked many times a second, so the list of endpoints is built again only when the pool has changed."""

    def __init__(self, pool: Pool, policies: Policies, outliers: OutlierDetector, models: Models) -> None:
        self._pool = pool
        self._policies = policies
        self._outliers = outliers
        self._models = models
        self._revision = -1
        self._endpoints: dict[EndpointSpec, EngineInfo] = {}

    def current(self) -> PoolView:
        if self._revision != self._pool.revision:
            self._revision = self._pool.revision
            self._endpoints = {endpoint.spec: endpoint.info for endpoint in self._pool}
        return PoolView(
            rewrites=self._policies.rewrites,
            models={model.info.model_key: _view_of(model) for model in self._models},
            endpoints=self._endpoints,
            ejected=frozenset(self._pool[slot].spec for slot in self._outliers.out_of_service()),
        )


def _view_of(model: Model) -> ModelView:
    return ModelView(model.state.source, model.state.unavailable_reason, frozenset(model.sources.mismatched_apis))
