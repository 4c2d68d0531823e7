"""gRPC health, under every name that gateways, charts and the conformance suite ask for."""

from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.gateway.wire import SERVICE

_READINESS = ("", "readiness", SERVICE, "inference-extension")
_Status = health_pb2.HealthCheckResponse


class Health:
    def __init__(self) -> None:
        self._servicer = health.aio.HealthServicer()

    def add_to(self, server: Any) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def set_ready(self, ready: bool) -> None:
        await self._servicer.set("liveness", _Status.SERVING)
        for name in _READINESS:
            await self._servicer.set(name, _Status.SERVING if ready else _Status.NOT_SERVING)
