"""Simulated engines, real pickers and a real Envoy, started for one test and stopped after it."""

import contextlib
import copy
import itertools
import json
import random
from dataclasses import dataclass, replace

import aiohttp

from extproc.app import App
from extproc.gateway.envoy_config import picking_config
from extproc.gateway.proxy import Envoy
from extproc.settings import Settings
from extproc.sim import Engine, EngineConfig, sample_text
from tests.support import free_port, until

MODEL = "demo"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DUPLEX = "FULL_DUPLEX_STREAMED"
ANY_PORTS = {"grpc_port": 0, "grpc_health_port": 0, "metrics_port": 0, "admin_port": 0}
_seeds = itertools.count()


def text(words):
    return sample_text(random.Random(next(_seeds)), words)


def chat(*turns, **more):
    roles = itertools.cycle(["user", "assistant"])
    return {"model": MODEL, "messages": [{"role": next(roles), "content": turn} for turn in turns], **more}


def completion(prompt, **more):
    return {"model": MODEL, "prompt": prompt, "max_tokens": 2, **more}


def spec(engine):
    """The engine as `--endpoint` names it. One with no events gets a closed port, not the default one."""
    replay = f",replay={engine.replay_port}" if engine.replay_port else ""
    return f"{engine.address},events={engine.events_port or 1}{replay}"


def processor_of(config):
    manager = config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    return manager, manager["http_filters"][-2]["typed_config"]


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def engine(self):
        return self.headers.get("x-sim-engine")

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def cached(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


class Client:
    def __init__(self, session, address, pid=None):
        self.session, self.url, self.pid = session, f"http://{address}", pid

    def open(self, path, body=None, **options):
        data = aiohttp.JsonPayload(body) if isinstance(body, dict) else body
        return self.session.request("GET" if body is None else "POST", self.url + path, data=data, **options)

    async def send(self, path, body=None, **options):
        async with self.open(path, body, **options) as response:
            return Reply(response.status, response.headers, await response.read())


class Replica(Client):
    """A picker as an operator sees it, through its admin port."""

    def __init__(self, session, admin_port, grpc_port, app=None):
        super().__init__(session, f"127.0.0.1:{admin_port}")
        self.grpc_port, self.app = grpc_port, app
        self.served = app and app.pools[0]
        self._query = {}

    def of(self, pool):
        """The same replica, as one of its pools."""
        other = copy.copy(self)
        other._query = {"pool": pool}
        other.grpc_port = (self.app.gateway.ports if self.app else self.ports["pools"])[pool]
        other.served = self.app and next(each for each in self.app.pools if each.name == pool)
        return other

    def open(self, path, body=None, **options):
        return super().open(path, body, params=self._query, **options)

    async def state(self):
        return (await self.send("/state")).json

    async def endpoints(self):
        return {each["address"]: each for each in (await self.state())["endpoints"]}

    async def failing(self):
        # Whether the loop lags depends on how busy the test machine is.
        checks = [check for check in (await self.state())["checks"] if check["name"] != "event-loop"]
        return {check["name"]: check["detail"] for check in checks if not check["ok"]}

    async def failing_after_next_check(self):
        rounds = await self.metric("kvpick_event_loop_lag_seconds_count")

        async def ran():
            return await self.metric("kvpick_event_loop_lag_seconds_count") > rounds

        await until(ran)
        return await self.failing()

    async def explain(self, path, body, **options):
        return (await self.send(f"/explain{path}", body, **options)).json

    async def holds(self, path, body, field="cached_tokens"):
        return {each["address"]: each[field] for each in (await self.explain(path, body))["endpoints"]}

    async def metric(self, series):
        lines = (await self.send("/metrics")).body.decode().splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(series)]
        assert values, f"there is no series {series}"
        return sum(values)

    async def reaches(self, series, value):
        """Wait for a metric, since a worker's counts reach the router a moment after what they count."""

        async def check():
            return await self.metric(series) >= value

        await until(check)
        assert await self.metric(series) == value

    async def ready(self):
        async def check():
            return (await self.state())["ready"]

        await until(check)

    async def settled(self, *engines):
        """Wait until nothing is in flight and every event of these engines has been handled."""

        async def check():
            seen = await self.endpoints()
            idle = not any(each["in_flight"] for each in seen.values())
            if engines and self.app:
                # A scrape may have caught a request that went straight to an engine, and a short prompt would avoid it.
                idle = idle and not self.served.parts.capacity.load().requests.any()
            return idle and all(seen[engine.address]["sequence"] == engine.sequence for engine in engines)

        await until(check)

    async def listening(self, *engines):
        async def check():
            seen = await self.endpoints()
            rows = [(engine, seen.get(engine.address)) for engine in engines]
            return all(row and row["models"] and row["events_connected"] == bool(e.events_port) for e, row in rows)

        await until(check)
        for engine in engines:
            if engine.events_port:
                await engine.wait_for_subscribers()


class Rig(contextlib.AsyncExitStack):
    def __init__(self, model, workers=0):
        super().__init__()
        self.model = model
        self.workers = workers
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.push_async_callback(self.session.close)

    async def engines(self, count, **config):
        config = replace(EngineConfig(self.model, served_names=(MODEL,)), **config)
        return [await self.enter_async_context(Engine(replace(config))) for _ in range(count)]

    def direct(self, engine):
        return Client(self.session, engine.address)

    async def picker(self, engines, wait=True, **settings):
        defaults = {"endpoint": tuple(map(spec, engines)), "tokenizer": self.model, "message_timeout": 30}
        defaults |= {"bind_address": "127.0.0.1", "workers": self.workers, **ANY_PORTS}
        app = await self.enter_async_context(App(Settings(**defaults | settings)))
        replica = Replica(self.session, app.admin.port, app.gateway.ports[app.pools[0].name], app)
        await replica.ready()
        if wait:
            await replica.listening(*engines)
        return replica

    async def front(self, *replicas, request=DUPLEX, response=DUPLEX, tls=True, edit=None):
        port = free_port()
        config = picking_config("127.0.0.1", port, [("127.0.0.1", each.grpc_port) for each in replicas], tls)
        config["static_resources"]["listeners"][0]["per_connection_buffer_limit_bytes"] = 32 * 2**20
        processor_of(config)[1]["processing_mode"].update(request_body_mode=request, response_body_mode=response)
        if edit:
            edit(config)
        return await self.envoy(config, port)

    async def envoy(self, config, port):
        envoy = Envoy(config)
        await envoy.start()
        self.push_async_callback(envoy.stop)
        return Client(self.session, f"127.0.0.1:{port}", envoy.process.pid)

    async def pool(self, count=2, request=DUPLEX, response=DUPLEX, settings=None, **config):
        engines = await self.engines(count, **config)
        replica = await self.picker(engines, **settings or {})
        return engines, replica, await self.front(replica, request=request, response=response)
