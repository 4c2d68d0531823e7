"""The two HTTP listeners. The admin port is always on loopback, because its routes reveal what is cached."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from extproc.diagnostics.doctor import Doctor
from extproc.diagnostics.explain import Explainer
from extproc.diagnostics.pool_labels import LabelledByPool
from extproc.diagnostics.savings import savings_report
from extproc.diagnostics.state import State
from extproc.scheduling.journal import MAX_RECORDS, Journal
from extproc.settings import Settings
from extproc.settings.resources import listen
from extproc.shadow.estimate import ShadowEstimate
from extproc.types import Request


@dataclass(frozen=True, slots=True)
class PoolAdmin:
    state: State
    explainer: Explainer
    doctor: Doctor
    journal: Journal
    shadow: ShadowEstimate | None


class Admin:
    """Serves /metrics on both ports, and the other routes on the admin port.

    `?pool=NAME` says which pool. Without it, /state and /report give the first, /explain goes by the model, and the
    rest cover all.
    """

    def __init__(
        self, settings: Settings, pools: Mapping[str, PoolAdmin], choose_pool: Callable[[Request], Awaitable[str]]
    ) -> None:
        self._settings = settings
        self._pools = pools
        self._choose_pool = choose_pool
        self._runners: list[web.AppRunner] = []
        self.port = 0
        self.metrics_port = 0
        for pool in pools.values():
            pool.state.metrics.registry.register(pool.state)

    async def start(self) -> None:
        settings = self._settings
        public = [web.get("/metrics", self._get_metrics)]
        private = [
            *public,
            web.get("/state", self._get_state),
            web.get("/report", self._get_report),
            web.get("/requests/{id:.+}", self._get_request),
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
        listener = listen(flags, host, port)
        application = web.Application(client_max_size=self._settings.max_body_bytes + 1)
        application.add_routes(routes)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        self._runners.append(runner)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        return int(listener.getsockname()[1])

    def _asked_for(self, http: web.Request) -> Mapping[str, PoolAdmin]:
        name = http.query.get("pool", "").strip().lower()
        if name and name not in self._pools:
            known = ", ".join(filter(None, self._pools)) or "one, with no name"
            raise _not_found(f"there is no pool {name!r}; this picker has {known}")
        return {name: self._pools[name]} if name else self._pools

    async def _get_metrics(self, http: web.Request) -> web.Response:
        registries = {name: pool.state.metrics.registry for name, pool in self._asked_for(http).items()}
        page = generate_latest(LabelledByPool(registries) if self._settings.pool else next(iter(registries.values())))
        return web.Response(body=page, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _get_state(self, http: web.Request) -> web.Response:
        return _json(next(iter(self._asked_for(http).values())).state.json())

    async def _get_report(self, http: web.Request) -> web.Response:
        name, pool = next(iter(self._asked_for(http).items()))
        names = {"pool": name or None, "pools": pool.state.replica.pools}
        return _json(names | savings_report(pool.journal, pool.shadow))

    async def _get_request(self, http: web.Request) -> web.Response:
        for name, pool in self._asked_for(http).items():
            if record := pool.journal.find(http.match_info["id"]):
                return _json({"pool": name or None, **record.json()})
        raise _not_found(f"there is no such request among this replica's last {MAX_RECORDS:,}; ask the other replicas")

    async def _post_doctor(self, http: web.Request) -> web.Response:
        return _json(await run_doctors(self._asked_for(http), bool(self._settings.pool)))

    async def _post_explain(self, http: web.Request) -> web.Response:
        pools = self._asked_for(http)
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(f"/{http.match_info['path']}", await http.read(), headers, dry_run=True)
        name = await self._choose_pool(request) if len(pools) > 1 else next(iter(pools))
        return _json({"pool": name or None, **await pools[name].explainer.explain(request)})


async def run_doctors(pools: Mapping[str, PoolAdmin], name_pools: bool) -> dict[str, Any]:
    """One report for all of these pools. With `name_pools`, each finding says which it is about."""
    reports = await asyncio.gather(*(pool.doctor.run() for pool in pools.values()))
    checks = [
        check | ({"pool": name} if name_pools else {})
        for name, report in zip(pools, reports, strict=True)
        for check in report["checks"]
    ]
    return {"ok": all(report["ok"] for report in reports), "checks": checks}


def _not_found(message: str) -> web.HTTPNotFound:
    return web.HTTPNotFound(text=json.dumps({"error": message}), content_type="application/json")


def _json(value: Any) -> web.Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A client's model name may hold half of a surrogate pair, which msgspec refuses.
        body = json.dumps(value).encode()
    return web.Response(body=body, content_type="application/json")
