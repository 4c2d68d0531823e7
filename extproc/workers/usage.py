"""The `process_*` metrics of a replica with workers."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_ADDED_UP = ("process_cpu_seconds", "process_resident_memory_bytes", "process_virtual_memory_bytes")


class ReplicaUsage(Collector):
    """Gives the router's process metrics, with the CPU time and memory of its workers added."""

    def __init__(self, worker_pids: Callable[[], list[int]]) -> None:
        self._worker_pids = worker_pids
        self._router = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        # Workers that have died count as our children's time, so the CPU counter never falls.
        times = os.times()
        totals: dict[str, float] = dict.fromkeys(_ADDED_UP, 0.0)
        totals["process_cpu_seconds"] = times.children_user + times.children_system
        for pid in self._worker_pids():
            for family in ProcessCollector(pid=partial(str, pid), registry=None).collect():
                if family.name in totals:
                    totals[family.name] += family.samples[0].value
        for family in self._router.collect():
            sample = family.samples[0]
            family.samples = [sample._replace(value=sample.value + totals.get(family.name, 0))]
            yield family
