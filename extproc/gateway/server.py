"""The two gRPC listeners: ext-proc, and plaintext health for probes that cannot speak TLS."""

import errno
import socket
from typing import Any

import grpc

from extproc.gateway import tls
from extproc.gateway.exchange import BodyMode, Buffer, Rules
from extproc.gateway.health import Health
from extproc.gateway.processor import Processor
from extproc.picker import Picker
from extproc.settings import Settings, cannot_listen
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.traces import Traces
from extproc.types import join_address

# Otherwise a second picker could bind the same port and quietly take half of the connections.
_EXCLUSIVE = ("grpc.so_reuseport", 0)
_OPTIONS = [
    _EXCLUSIVE,
    # A buffered body is one message, and its size is the gateway's to limit. Refusing it here would be an empty 500.
    ("grpc.max_receive_message_length", -1),
    # Gateways keep connections for ever, so new replicas would get no traffic. With no grace limit, no stream is cut.
    ("grpc.max_connection_age_ms", 300_000),
    # By default gRPC hangs up on a client that pings often, and cancels calls once 1,000 wait to be accepted.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.server.max_pending_requests", 40_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]


class Gateway:
    def __init__(
        self, settings: Settings, picker: Picker, metrics: Metrics, checks: Checks, traces: Traces | None
    ) -> None:
        self._settings, self._checks = settings, checks
        rules = Rules(
            settings.max_body_bytes,
            BodyMode[settings.request_body_mode],
            BodyMode[settings.response_body_mode],
            0.75 * settings.message_timeout,
            settings.conformance_headers,
            settings.debug_header,
            settings.body_timeout,
        )
        self.buffer = Buffer(settings.max_buffered_bytes)
        processor = Processor(picker, rules, self.buffer, metrics, traces)
        self.health = Health()
        self._main = grpc.aio.server(handlers=[processor.handler()], options=_OPTIONS)
        self._probes = grpc.aio.server(options=[_EXCLUSIVE])
        self.port = self.health_port = 0

    async def start(self) -> None:
        settings = self._settings
        credentials = tls.credentials(settings.cert_path, self._checks) if settings.secure_serving else None
        await self.health.set_ready(False)
        self.port = self._bind(self._main, "--grpc-port", settings.grpc_port, credentials)
        self.health_port = self._bind(self._probes, "--grpc-health-port", settings.grpc_health_port, None)
        for server in (self._main, self._probes):
            self.health.add_to(server)
            await server.start()

    async def drain(self, seconds: float) -> None:
        """Accept no new streams and wait for the running ones. Liveness is still answered."""
        await self._main.stop(seconds)

    async def stop(self) -> None:
        await self._main.stop(None)
        await self._probes.stop(None)

    def _bind(self, server: Any, flag: str, port: int, credentials: Any) -> int:
        host, flags = self._settings.listen_host, f"{flag} or --bind-address"
        try:
            # gRPC logs a failure at length and raises without the cause, so try the address first.
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
            address = join_address(host, port)
            return int(
                server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
            )
        except OSError as error:
            raise cannot_listen(flags, host, port, error) from error
        except RuntimeError as error:
            raise cannot_listen(flags, host, port, OSError(errno.EADDRINUSE, "")) from error
