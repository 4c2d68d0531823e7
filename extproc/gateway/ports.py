"""The ext-proc ports of one process: one for each pool, and perhaps a front port for all."""

import asyncio
from collections.abc import Collection, Mapping

from extproc.gateway.front import Front, PoolEntry
from extproc.gateway.server import Gateway
from extproc.gateway.tls import Certificate
from extproc.settings import Settings
from extproc.telemetry.checks import EveryPoolsChecks
from extproc.telemetry.traces import Traces
from extproc.types import FRONT


class ExtProcPorts:
    """Each port has a gRPC server, a buffer and a queue of its own, so a flood on one does not fill another's."""

    def __init__(
        self,
        listeners: Mapping[str, Settings],
        pools: Mapping[str, PoolEntry],
        traces: Traces | None,
        certificate: Certificate | None,
        shared: bool = False,
    ) -> None:
        """`listeners` has the settings of each pool's port, and of FRONT. With `shared`, other workers listen too."""
        self.gateways = {
            name: Gateway(listeners[name], Front({name: pool}), pool.metrics, pool.checks, traces, certificate, shared)
            for name, pool in pools.items()
        }
        if FRONT in listeners:
            metrics = {name: pool.metrics for name, pool in pools.items()}
            checks = EveryPoolsChecks([pool.checks for pool in pools.values()])
            first = next(iter(metrics.values()))
            self.gateways[FRONT] = Gateway(
                listeners[FRONT], Front(pools), first, checks, traces, certificate, shared, metrics
            )

    @property
    def ports(self) -> dict[str, int]:
        return {name: gateway.port for name, gateway in self.gateways.items()}

    @property
    def buffered_bytes(self) -> int:
        return sum(gateway.buffered_bytes for gateway in self.gateways.values())

    async def start(self) -> None:
        for gateway in self.gateways.values():
            await gateway.start()

    async def set_ready(self, ready_pools: Collection[str]) -> None:
        for name, gateway in self.gateways.items():
            await gateway.set_ready(bool(ready_pools) if name == FRONT else name in ready_pools)

    async def drain(self, seconds: float) -> None:
        await asyncio.gather(*(gateway.drain(seconds) for gateway in self.gateways.values()))

    async def stop(self) -> None:
        await asyncio.gather(*(gateway.stop() for gateway in self.gateways.values()))
