"""Joins the metrics of several pools into one page, with a `pool` label."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

# These describe the whole replica. The first pool's registry has their values.
_OF_THE_REPLICA = (
    "process_",
    "kvpick_ready",
    "kvpick_worker",
    "kvpick_event_loop_lag",
    "kvpick_shadow",
    "kvpick_trace",
)


class LabelledByPool(Collector):
    def __init__(self, registries: Mapping[str, Collector]) -> None:
        self._registries = registries

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for pool, registry in self._registries.items():
            for family in registry.collect():
                if not family.name.startswith(_OF_THE_REPLICA):
                    family.samples = [each._replace(labels={**each.labels, "pool": pool}) for each in family.samples]
                    if family.name in families:
                        families[family.name].samples += family.samples
                families.setdefault(family.name, family)
        yield from families.values()
