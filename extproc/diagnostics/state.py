"""The picker's present state, as JSON for /state and as gauges for /metrics."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from extproc.fleet import Fleet
from extproc.load.capacity import Load
from extproc.picker import Picker
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import Endpoint


@dataclass(eq=False)
class State(Collector):
    fleet: Fleet
    picker: Picker
    checks: Checks
    metrics: Metrics
    ready: Callable[[], bool]
    sequence: Callable[[Endpoint], int | None]
    replicas: Callable[[], int] = lambda: 1

    def json(self) -> dict[str, Any]:
        load = self.picker.placement.load()
        return {
            "ready": self.ready(),
            "replicas": self.replicas(),
            "saturation": self.picker.placement.saturation(),
            "held": len(self.picker.admission.queue),
            "hit_rate": self.metrics.hit_rate.value,
            "endpoints": [self._endpoint(endpoint, load) for endpoint in self.fleet.pool],
            "checks": [asdict(check) for check in self.checks.all()],
        }

    def collect(self) -> Iterator[Metric]:
        fleet = self.fleet
        yield GaugeMetricFamily("kvpick_ready", "1 while this replica is ready.", self.ready())
        yield GaugeMetricFamily("kvpick_replicas", "Replicas that this one hears, itself included.", self.replicas())
        yield GaugeMetricFamily("kvpick_endpoints", "Ready endpoints in the pool.", len(fleet.pool))
        yield GaugeMetricFamily("kvpick_index_bytes", "Memory of the index's tables.", fleet.index.nbytes)
        yield CounterMetricFamily("kvpick_index_evictions", "Entries dropped to save memory.", fleet.index.dropped)
        queue, saturation = self.picker.admission.queue, self.picker.placement.saturation()
        yield GaugeMetricFamily(
            "kvpick_pool_saturation", "From 1 up, engines have more than they can begin.", saturation
        )
        yield GaugeMetricFamily("kvpick_held_requests", "Requests waiting at this replica.", len(queue))
        yield GaugeMetricFamily("kvpick_held_bytes", "The size of their bodies.", queue.bytes)
        blocks = GaugeMetricFamily("kvpick_index_blocks", "Blocks that events report.", labels=["endpoint"])
        requests = GaugeMetricFamily("kvpick_requests_in_flight", "Requests in flight.", labels=["endpoint"])
        for endpoint in fleet.pool:
            blocks.add_metric([endpoint.address], len(fleet.index[endpoint].blocks))
            requests.add_metric([endpoint.address], fleet.ledger[endpoint].requests)
        passing = GaugeMetricFamily("kvpick_check_ok", "1 while a self-check passes.", labels=["check"])
        for check in self.checks.all():
            passing.add_metric([check.name], check.ok)
        yield from (blocks, requests, passing)

    def _endpoint(self, endpoint: Endpoint, load: Load) -> dict[str, Any]:
        cache, slot = self.fleet.index[endpoint], endpoint.slot
        return {
            "address": endpoint.address,
            "sequence": self.sequence(endpoint),
            "blocks": len(cache.blocks),
            "in_flight": self.fleet.ledger[endpoint].requests,
            "queued_tokens": int(load.queued[slot]),
            "memory_share": float(load.memory[slot] / load.capacity[slot]) if load.capacity[slot] < math.inf else None,
            "hit_rate": endpoint.facts.hit_rate,
            "failing": self.checks.failing_for(endpoint.address),
            "block_size": cache.block_size,
            "history_blocks": len(cache.history),
            "orphan_blocks": cache.blocks.orphans,
            "event_errors": endpoint.facts.garbled,
            "asleep": endpoint.facts.asleep,
            "events_connected": endpoint.facts.publishes,
            "models": sorted(endpoint.facts.names),
        }
