"""The two gRPC listeners: one for ext-proc, and a plaintext one for health probes that cannot use TLS.

Both serve the standard gRPC health service.
"""

import errno
import socket
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.gateway import tls
from extproc.gateway.exchange import BodyMode, Buffer, Rules
from extproc.gateway.processor import Processor
from extproc.gateway.wire import SERVICE
from extproc.picker import Picker
from extproc.settings import Settings, cannot_listen
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.traces import Traces
from extproc.types import join_address

# Gateways, Helm charts and the conformance suite ask for readiness under different service names.
_READINESS_SERVICES = ("", "readiness", SERVICE, "inference-extension")
_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING

# A pick may use this much of the gateway's message timeout. The rest is left for our reply to reach the gateway.
_PICK_SHARE_OF_TIMEOUT = 0.75

# With SO_REUSEPORT, which is gRPC's default, a second picker could bind the same port and take half of the connections.
_NO_PORT_REUSE = ("grpc.so_reuseport", 0)
_EXT_PROC_OPTIONS = [
    _NO_PORT_REUSE,
    # A buffered body is one message, and the gateway limits its size. If gRPC refused it, the client would get an empty
    # 500 instead of our 413.
    ("grpc.max_receive_message_length", -1),
    # Gateways never close a connection, so new replicas would get no traffic. Running streams are not cut, because no
    # grace period is set.
    ("grpc.max_connection_age_ms", 300_000),
    # By default gRPC disconnects a client that sends frequent keepalive pings.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default gRPC starts to cancel calls once 1,000 are waiting to be accepted.
    ("grpc.server.max_pending_requests", 40_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]


class Gateway:
    """The servers that the gateway and the kubelet connect to. They report not ready until `set_ready(True)`."""

    def __init__(
        self, settings: Settings, picker: Picker, metrics: Metrics, checks: Checks, traces: Traces | None
    ) -> None:
        self._settings = settings
        self._checks = checks
        self.buffer = Buffer(settings.max_buffered_bytes)
        processor = Processor(picker, _rules(settings), self.buffer, metrics, traces)
        self._health = health.aio.HealthServicer()
        self._ext_proc_server = grpc.aio.server(handlers=[processor.handler()], options=_EXT_PROC_OPTIONS)
        self._health_server = grpc.aio.server(options=[_NO_PORT_REUSE])
        # `start` sets these to the ports that it bound.
        self.port = 0
        self.health_port = 0

    async def start(self) -> None:
        settings = self._settings
        credentials = tls.credentials(settings.cert_path, self._checks) if settings.secure_serving else None
        await self.set_ready(False)
        self.port = self._bind(self._ext_proc_server, "--grpc-port", settings.grpc_port, credentials)
        self.health_port = self._bind(self._health_server, "--grpc-health-port", settings.grpc_health_port, None)
        for server in (self._ext_proc_server, self._health_server):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()

    async def set_ready(self, ready: bool) -> None:
        """Set the answer to readiness probes. Liveness probes always pass."""
        await self._health.set("liveness", _SERVING)
        for service in _READINESS_SERVICES:
            await self._health.set(service, _SERVING if ready else _NOT_SERVING)

    async def drain(self, seconds: float) -> None:
        """Accept no new streams, and give the running ones this long to end. The health port stays open."""
        await self._ext_proc_server.stop(seconds)

    async def stop(self) -> None:
        """Cancel every stream and close both ports."""
        await self._ext_proc_server.stop(None)
        await self._health_server.stop(None)

    def _bind(self, server: Any, flag: str, port: int, credentials: Any) -> int:
        """Return the port that was bound, which the kernel chooses if `port` is 0."""
        host = self._settings.listen_host
        flags = f"{flag} or --bind-address"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = join_address(host, port)
        try:
            # When gRPC cannot bind, it logs at length and raises without the cause. A plain socket gives us the cause.
            socket.create_server((host, port), family=family).close()
            if credentials:
                return int(server.add_secure_port(address, credentials))
            return int(server.add_insecure_port(address))
        except OSError as error:
            raise cannot_listen(flags, host, port, error) from error
        except RuntimeError as error:
            # The plain socket could bind and gRPC could not, so something else took the port in between.
            raise cannot_listen(flags, host, port, OSError(errno.EADDRINUSE, "")) from error


def _rules(settings: Settings) -> Rules:
    return Rules(
        max_body_bytes=settings.max_body_bytes,
        request_mode=BodyMode[settings.request_body_mode],
        response_mode=BodyMode[settings.response_body_mode],
        pick_timeout=_PICK_SHARE_OF_TIMEOUT * settings.message_timeout,
        conformance=settings.conformance_headers,
        debug_header=settings.debug_header,
        body_timeout=settings.body_timeout,
    )
