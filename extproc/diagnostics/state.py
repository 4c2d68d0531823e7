"""One pool's present state, as JSON for /state and as gauges for /metrics."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from extproc.diagnostics.exactness import layout_json, why_approximate
from extproc.index.prefix_index import Index
from extproc.load.capacity import Capacity, PoolLoad
from extproc.load.outliers import OutlierDetector
from extproc.load.tracker import LoadTracker
from extproc.scheduling.pool import Pool
from extproc.scheduling.queue import RequestQueue
from extproc.scheduling.saturation import SaturationDetector
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.models import Model
from extproc.types import Endpoint


@dataclass(frozen=True, slots=True)
class ReplicaFacts:
    pools: list[str]  # The names of its pools. A static pool without --pool has none.
    ready_pools: Callable[[], Collection[str]]
    workers: Callable[[], int] = lambda: 0  # This gives the number of worker processes that are serving.
    buffered_bytes: Callable[[], int] = lambda: 0  # This gives the size of the request bodies that are being held.


@dataclass(eq=False)
class State(Collector):
    """Reads the parts each time that it is asked, so no gauge has to be kept up to date."""

    pool: Pool
    index: Index
    tracker: LoadTracker
    capacity: Capacity
    saturation: SaturationDetector
    queue: RequestQueue
    outliers: OutlierDetector
    checks: Checks
    metrics: Metrics
    replica: ReplicaFacts
    sequence: Callable[[Endpoint], int | None]  # This gives the last event batch that was applied for an endpoint.
    models: Iterable[Model] = ()
    name: str = ""
    replicas: Callable[[], int] = lambda: 1

    def json(self) -> dict[str, Any]:
        load = self.capacity.load()
        return {
            "pool": self.name or None,
            "pools": self.replica.pools,
            "ready": self.name in self.replica.ready_pools(),
            "replicas": self.replicas(),
            "workers": self.replica.workers(),
            "saturation": self.saturation.mean(),
            "held": len(self.queue),
            "buffered_bytes": self.replica.buffered_bytes(),
            "hit_rate": self.metrics.hit_rate.value,
            "endpoints": [self._endpoint(endpoint, load) for endpoint in self.pool],
            "models": [_model(model) for model in self.models if model.info.root],
            "checks": [asdict(check) for check in self.checks.all()],
        }

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily
        yield gauge("kvpick_ready", "1 while this replica is ready.", bool(self.replica.ready_pools()))
        yield gauge("kvpick_replicas", "Replicas that this one hears from, itself included.", self.replicas())
        yield gauge("kvpick_workers", "Worker processes that are serving the ext-proc port.", self.replica.workers())
        yield gauge("kvpick_endpoints", "Ready endpoints in the pool.", len(self.pool))
        yield gauge("kvpick_index_bytes", "Memory that the index's tables take.", self.index.nbytes)
        yield CounterMetricFamily("kvpick_index_evictions", "Index entries dropped to save memory.", self.index.dropped)
        saturation = self.saturation.mean()
        yield gauge(
            "kvpick_pool_saturation", "At 1 or more, the engines have more work than they can begin.", saturation
        )
        yield gauge("kvpick_held_requests", "Requests in this replica's flow-control queue.", len(self.queue))
        yield gauge("kvpick_held_bytes", "Size of the bodies in this replica's flow-control queue.", self.queue.bytes)
        blocks = gauge("kvpick_index_blocks", "Cached blocks that KV events report.", labels=["endpoint"])
        requests = gauge("kvpick_requests_in_flight", "Requests in flight, from all replicas.", labels=["endpoint"])
        ejected = gauge("kvpick_endpoint_ejected", "1 while the endpoint is ejected.", labels=["endpoint", "pod_name"])
        for endpoint in self.pool:
            ejected.add_metric([endpoint.id, endpoint.spec.name], self._is_ejected(endpoint))
            blocks.add_metric([endpoint.id], self.index[endpoint].known_blocks)
            requests.add_metric([endpoint.id], self.tracker[endpoint].requests)
        passing = gauge("kvpick_check_ok", "1 while a check passes.", labels=["check"])
        for check in self.checks.all():
            passing.add_metric([check.name], check.ok)
        yield from (blocks, requests, ejected, passing)

    def _is_ejected(self, endpoint: Endpoint) -> bool:
        return self.outliers.cause(endpoint) not in (None, "starting")

    def _endpoint(self, endpoint: Endpoint, load: PoolLoad) -> dict[str, Any]:
        cache = self.index[endpoint]
        slot = endpoint.slot
        approximate_because = why_approximate(endpoint, cache.layout, self.checks.failing_for(endpoint.id))
        return {
            "address": endpoint.address,
            "rank": endpoint.rank,
            "pod": endpoint.spec.name or None,
            "ejected": self._is_ejected(endpoint),
            "out_of_service": self.outliers.cause(endpoint),
            "sequence": self.sequence(endpoint),
            "blocks": cache.known_blocks,
            "in_flight": self.tracker[endpoint].requests,
            "queued_tokens": int(load.queued[slot]),
            "memory_share": float(load.memory[slot] / load.capacity[slot]) if load.capacity[slot] < math.inf else None,
            "hit_rate": endpoint.metrics.hit_rate,
            "failing": self.checks.failing_for(endpoint.id),
            "block_size": cache.block_size,
            "layout": layout_json(cache.layout),
            "exact": not approximate_because,
            "approximate_because": approximate_because,
            "history_blocks": len(cache.history),
            "orphan_blocks": cache.blocks.orphans,
            "event_errors": endpoint.events.undecodable,
            "asleep": endpoint.metrics.asleep,
            "events_connected": endpoint.events.connected,
            "models": sorted(endpoint.info.names),
        }


def _model(model: Model) -> dict[str, Any]:
    tokenizer = model.state.tokenizer
    return {"names": sorted(model.info.models), "root": model.info.root, "tokenizer": tokenizer and tokenizer.name}
