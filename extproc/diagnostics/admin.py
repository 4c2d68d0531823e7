"""The two HTTP listeners. The admin port is always on loopback, because its routes reveal what is cached."""

import json
import socket
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from extproc.diagnostics.doctor import Doctor
from extproc.diagnostics.explain import Explainer
from extproc.diagnostics.state import State
from extproc.settings import Settings, cannot_listen
from extproc.telemetry.metrics import Metrics
from extproc.types import Request


class Admin:
    """Serves /metrics on both ports, and /state, /explain and /doctor on the admin port."""

    def __init__(
        self, settings: Settings, state: State, explainer: Explainer, doctor: Doctor, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._state = state
        self._explainer = explainer
        self._doctor = doctor
        self._metrics = metrics
        self._runners: list[web.AppRunner] = []
        self.port = 0
        self.metrics_port = 0
        metrics.registry.register(state)

    async def start(self) -> None:
        settings = self._settings
        public = [web.get("/metrics", self._get_metrics)]
        private = [
            *public,
            web.get("/state", self._get_state),
            web.post("/explain/{path:.*}", self._post_explain),
            web.post("/doctor", self._post_doctor),
        ]
        flags = "--metrics-port or --bind-address"
        self.metrics_port = await self._serve(public, flags, settings.listen_host, settings.metrics_port)
        self.port = await self._serve(private, "--admin-port", "127.0.0.1", settings.admin_port)

    async def stop(self) -> None:
        for runner in self._runners:
            await runner.cleanup()

    async def _serve(self, routes: list[web.RouteDef], flags: str, host: str, port: int) -> int:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            raise cannot_listen(flags, host, port, error) from error
        application = web.Application(client_max_size=self._settings.max_body_bytes + 1)
        application.add_routes(routes)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        self._runners.append(runner)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return int(listener.getsockname()[1])

    async def _get_metrics(self, _: web.Request) -> web.Response:
        page = generate_latest(self._metrics.registry)
        return web.Response(body=page, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _get_state(self, _: web.Request) -> web.Response:
        return _json(self._state.json())

    async def _post_doctor(self, _: web.Request) -> web.Response:
        return _json(await self._doctor.run())

    async def _post_explain(self, http: web.Request) -> web.Response:
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(f"/{http.match_info['path']}", await http.read(), headers, dry_run=True)
        return _json(await self._explainer.explain(request))


def _json(value: Any) -> web.Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A client's model name may hold half of a surrogate pair, which msgspec refuses.
        body = json.dumps(value).encode()
    return web.Response(body=body, content_type="application/json")
