"""The two gRPC listeners: one for ext-proc, and a plaintext one for health probes that cannot use TLS.

Both serve the standard gRPC health service.
"""

import asyncio
import errno
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from extproc.gateway import tls
from extproc.gateway.exchange import BodyMode, Buffer, Rules
from extproc.gateway.preemption import note_overload
from extproc.gateway.processor import PicksEndpoints, Processor
from extproc.gateway.waits import AcceptQueue
from extproc.gateway.wire import SERVICE
from extproc.settings import Settings
from extproc.settings.resources import cannot_listen
from extproc.telemetry.backlog import Backlog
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

_LEAVING_SECONDS = 0.25  # At the end of a drain, the streams that we end with OK get this long to send that.

_OWN_PORT_OPTIONS = [
    # With SO_REUSEPORT, which is gRPC's default, a second picker could bind the port and take half of the connections.
    ("grpc.so_reuseport", 0),
    # Gateways never close a connection, so new replicas would get no traffic. Running streams are not cut, because no
    # grace period is set.
    ("grpc.max_connection_age_ms", 300_000),
]
_SHARED_PORT_OPTIONS = [
    ("grpc.so_reuseport", 1),
    # The kernel gives each connection to one worker, and a gateway may open only one. So it is told to open another
    # twice a second, while its running streams stay on the old one. A limit on streams for each connection would also
    # spread them, but some gRPC clients wait at that limit and never open a second connection.
    ("grpc.max_connection_age_ms", 500),
]
_EXT_PROC_OPTIONS = [
    # A buffered body is one message, and the gateway limits its size. If gRPC refused it, the client would get an empty
    # 500 instead of our 413.
    ("grpc.max_receive_message_length", -1),
    # By default gRPC disconnects a client that sends frequent keepalive pings.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default gRPC starts to cancel calls once 1,000 are waiting to be accepted.
    ("grpc.server.max_pending_requests", 40_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
    # It also cancels a call that has waited for 30 seconds. Whether a request is too late is for the gateway to say.
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # By default gRPC widens every stream's window to megabytes, and so takes in bodies that we are not reading yet.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 128 * 1024),
]
_PING_OPTIONS = [
    # A gateway on a lost node closes nothing, so only an unanswered ping can end its streams and release their load.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    # By default the pings stop while we send no data, which is the case for as long as a response takes.
    ("grpc.http2.max_pings_without_data", 0),
]


class _Server:
    """A gRPC server with the health service. It reports not ready until `set_ready(True)`."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._health = health.aio.HealthServicer()
        self.port = 0  # `start` sets this to the port that it bound.
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    async def set_ready(self, ready: bool) -> None:
        """Set the answer to readiness probes. Liveness probes always pass."""
        await self._health.set("liveness", _SERVING)
        for service in _READINESS_SERVICES:
            await self._health.set(service, _SERVING if ready else _NOT_SERVING)

    async def stop(self) -> None:
        """Cancel every stream and close the port."""
        await self._server.stop(None)

    async def _listen(self, flag: str, host: str, port: int, credentials: Any) -> None:
        await self.set_ready(False)
        address = join_address(host, port)
        try:
            if credentials:
                self.port = self._server.add_secure_port(address, credentials)
            else:
                self.port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            # The port was free a moment ago, so something else has just taken it.
            raise cannot_listen(f"{flag} or --bind-address", host, port, OSError(errno.EADDRINUSE, "")) from error
        await self._server.start()


class HealthServer(_Server):
    """The plaintext port that the kubelet probes. It stays open during a drain."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(grpc.aio.server(options=[("grpc.so_reuseport", 0)]))
        self._settings = settings

    async def start(self) -> None:
        settings = self._settings
        check_port_is_free("--grpc-health-port", settings.listen_host, settings.grpc_health_port)
        await self._listen("--grpc-health-port", settings.listen_host, settings.grpc_health_port, None)


class Gateway(_Server):
    """One ext-proc port."""

    def __init__(
        self,
        settings: Settings,
        picker: PicksEndpoints,
        metrics: Metrics,
        checks: Checks,
        traces: Traces | None,
        certificate: tls.Certificate | None,
        shared: bool = False,
        pool_metrics: Mapping[str, Metrics] | None = None,
    ) -> None:
        self._settings = settings
        self._certificate = certificate
        self._shared = shared
        self.buffer = Buffer(settings.max_buffered_bytes)
        self._accept_queue = AcceptQueue()
        backlog = Backlog(checks, "front port" if pool_metrics else "", on_report=partial(note_overload, self))
        self._processor = Processor(
            picker, _rules(settings), self.buffer, metrics, traces, backlog, self._accept_queue, pool_metrics or {}
        )
        options = _EXT_PROC_OPTIONS + _PING_OPTIONS + (_SHARED_PORT_OPTIONS if shared else _OWN_PORT_OPTIONS)
        super().__init__(grpc.aio.server(handlers=[self._processor.handler()], options=options))

    async def start(self) -> None:
        settings = self._settings
        if not self._shared:
            check_port_is_free(port_flag(settings), settings.listen_host, settings.grpc_port)
        self._accept_queue.watch(self._server)
        credentials = self._certificate.credentials() if self._certificate else None
        await self._listen(port_flag(settings), settings.listen_host, settings.grpc_port, credentials)

    @property
    def buffered_bytes(self) -> int:
        return self._settings.max_buffered_bytes - self.buffer.free

    async def drain(self, seconds: float) -> None:
        """Accept no new streams, and give the running ones this long to end."""
        await self._accept_queue.close()
        deadline = asyncio.get_running_loop().call_later(seconds, self._processor.leave_streams)
        try:
            await self._server.stop(seconds + _LEAVING_SECONDS)
        finally:
            deadline.cancel()

    async def stop(self) -> None:
        await self._accept_queue.close()
        await super().stop()


def port_flag(settings: Settings) -> str:
    return "--pool, --front-port" if settings.pool else "--grpc-port"


def check_port_is_free(flag: str, host: str, port: int) -> None:
    """When gRPC cannot bind, it logs at length and raises without the cause. A plain socket gives us the cause."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise cannot_listen(f"{flag} or --bind-address", host, port, error) from error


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
