"""The dashboard's, the alerts' and the autoscalers' queries, in a Prometheus that scrapes two replicas."""

import asyncio
import contextlib
import json
import math
import re
from types import SimpleNamespace

import aiohttp
import yaml

from tests.support import ROOT, free_port, program, until
from tests.support.chart import CHART, rendered
from tests.support.command import run
from tests.support.redis import start_redis
from tests.support.rig import CHAT, COMPLETIONS, Client, chat, completion, spec, text

LABELS = {"namespace": "models", "service": "qwen-kvpick", "pod": "qwen-kvpick-0"}


async def dashboard_and_rules():
    flags = ["--namespace=models", "--set=dashboard.create=true,prometheusRule.create=true"]
    status, out, err = await run(program("helm"), "template", "qwen", CHART, "-s", "templates/monitoring.yaml", *flags)
    assert status == 0, err
    dashboard, rules = yaml.safe_load_all(out)
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    return json.loads(dashboard["data"]["kvpick.json"]), rules["spec"]


async def wait_queries():
    """What KEDA and prometheus-adapter ask when they scale the picker."""
    keda = "autoscaling.wait.source=keda,autoscaling.wait.prometheusAddress=http://prometheus"
    (scaled,) = (await rendered("autoscaling.enabled=true", keda))["ScaledObject"]
    (rule,) = yaml.safe_load((ROOT / "examples/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    of_pods = rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'namespace="models"')
    return [scaled["spec"]["triggers"][1]["metadata"]["query"], rule["seriesQuery"], of_pods]


class Prometheus(Client):
    async def api(self, path, **params):
        with contextlib.suppress(aiohttp.ClientError):
            if (reply := await self.send(f"/api/v1/{path}", params=params)).status != 503:
                assert reply.status == 200, (params, reply.body)
                return reply.json["data"]
        return None

    async def values(self, query):
        found = await self.api("query", query=query) or {"result": []}
        return [value for each in found["result"] if not math.isnan(value := float(each["value"][1]))]

    async def alerts(self):
        return {each["labels"]["alertname"] for each in (await self.api("alerts"))["alerts"]}


async def start_prometheus(rig, folder, replicas, rules):
    targets = [f"127.0.0.1:{each.app.admin.metrics_port}" for each in replicas]
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "qwen-kvpick", "static_configs": [{"targets": targets, "labels": LABELS}]}],
    }
    (folder / "rules.json").write_text(json.dumps(rules))
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    process = await asyncio.create_subprocess_exec(program("prometheus"), f"--web.listen-address={address}", cwd=folder)
    rig.push_async_callback(process.wait)
    rig.callback(process.kill)
    prometheus = Prometheus(rig.session, address)
    await until(lambda: prometheus.values("kvpick_ready"), 60)
    return prometheus


async def test_every_query_gives_data_and_the_alerts_follow_the_trouble(rig, tmp_path):
    dashboard, rules = await dashboard_and_rules()
    redis, engines = (
        await start_redis(rig, tmp_path),
        await rig.engines(2, num_blocks=200, render=False, tokenize=False),
    )
    replicas = [await rig.picker(engines, hold=True, **redis.settings) for _ in range(2)]
    front, prometheus = await rig.front(*replicas), await start_prometheus(rig, tmp_path, replicas, rules)
    alerts = rules["groups"][0]["rules"]

    async def traffic():
        """More than the engines have room for, so that some of it is held."""
        bodies = [completion([10 + n] * 2000, max_tokens=40) for n in range(4)] + [chat(text(50))]
        await asyncio.gather(*(front.send(CHAT if "messages" in body else COMPLETIONS, body) for body in bodies))

    variables = {"$namespace": "models", "$job": "qwen-kvpick", "$pool": ".*", "$__rate_interval": "1m"}
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [
        each["metadata"]["query"]
        for each in yaml.safe_load((ROOT / "examples/keda.yaml").read_text())["spec"]["triggers"]
    ]
    queries += await wait_queries()
    # Without its threshold an alert must give data, or it could never fire.
    queries += [re.sub(r"^absent|\s[<>] [\d.]+$", "", alert["expr"]) for alert in alerts]
    silent = {re.sub(r"\$\w+", lambda name: variables[name[0]], query) for query in queries}
    assert len(silent) > 30

    async def all_answered():
        await traffic()
        silent.difference_update([query for query in silent if await prometheus.values(query)])
        print(silent)
        return not silent

    await until(all_answered, 60)
    loaded = (await prometheus.api("rules"))["groups"][0]["rules"]
    assert [(rule["name"], rule["health"]) for rule in loaded] == [(alert["alert"], "ok") for alert in alerts]
    quiet = {"KvpickDown", "KvpickNoEndpoints", "KvpickResponsesFailing", "KvpickOverloaded", "KvpickWorkerRestarted"}
    assert not await prometheus.alerts() & quiet

    for engine in engines:
        engine.fail_status = 500
    await redis.kill()

    async def raised(*names, request=None):
        if request:
            await front.send(CHAT, request)
        return set(names) <= await prometheus.alerts()

    trouble = "KvpickResponsesFailing", "KvpickFallingBack", "KvpickCheckFailing"
    await until(lambda: raised(*trouble, request=chat("Hi", chat_template="")))

    async def overload_raised():
        """Real overload would take the whole machine, so this records what it leaves in the metrics."""
        metrics = replicas[0].served.metrics
        metrics.pick_wait_seconds.observe(2)
        metrics.fallbacks.labels("overload").inc()
        metrics.worker_restarts.inc()
        return await raised("KvpickRequestsWaiting", "KvpickOverloaded", "KvpickWorkerRestarted")

    await until(overload_raised)
    for replica in replicas:
        await replica.app.admin.stop()
    await until(lambda: raised("KvpickDown"))


async def test_with_several_pools_the_alerts_and_the_panels_say_which(rig, tmp_path):
    dashboard, rules = await dashboard_and_rules()
    sick, healthy = await rig.engines(2)
    sick.fail_status = 500
    ports = {"a": free_port(), "b": free_port()}
    endpoints = f"{spec(sick)},pool=a", f"{spec(healthy)},pool=b"
    replica = await rig.picker([], wait=False, endpoint=endpoints, pool=tuple(ports.items()))
    fronts = [await rig.front(SimpleNamespace(grpc_port=port)) for port in ports.values()]
    prometheus = await start_prometheus(rig, tmp_path, [replica], rules)

    async def failing():
        await asyncio.gather(*(front.send(CHAT, chat(text(20))) for front in fronts))
        alerts = (await prometheus.api("alerts"))["alerts"]
        return [each for each in alerts if each["labels"]["alertname"] == "KvpickResponsesFailing"]

    (alert,) = await until(failing)
    assert alert["annotations"]["summary"].startswith("Pool a: Engines fail")

    variables = {"$namespace": "models", "$job": "qwen-kvpick", "$pool": "b", "$__rate_interval": "1m"}
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = re.sub(r"\$\w+", lambda name: variables[name[0]], target["expr"])
        series = [each["metric"] for each in (await prometheus.api("query", query=query))["result"]]
        assert series, query
        assert {each.get("pool", "b") for each in series} == {"b"}, query
        assert "{{pool}}" in target["legendFormat"] or not any("pool" in each for each in series), query
