import json

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.compat.facts import assert_kept, types
from tests.support import program, until
from tests.support.command import KVPICK, run, serve
from tests.support.rig import CHAT, COMPLETIONS, Client, chat, completion, spec, text
from tests.support.scripted import ScriptedEngine

ROUTES = [("/metrics", None), ("/state", None), (f"/explain{COMPLETIONS}", completion([1]))]
HEALTH_NAMES = ["", "liveness", "readiness", "inference-extension", "envoy.service.ext_proc.v3.ExternalProcessor"]


def metric_facts(page):
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            yield f"{sample.name} is part of a {family.type}"
            # A further label would change what existing queries give, so the names are pinned as a whole.
            yield f"{sample.name} has the labels [{', '.join(sorted(sample.labels))}]"
            for label, value in sample.labels.items():
                if label not in ("endpoint", "le"):
                    yield f"{sample.name} has {label}={value}"


def doctor_facts(report):
    yield from types("doctor", report)
    yield from (f"doctor finds {check['name']} at level {check['level']}" for check in report["checks"])


async def route_facts(rig, picker):
    facts = []
    for port in ("admin_port", "metrics_port"):
        client = Client(rig.session, f"127.0.0.1:{picker.ports[port]}")
        for path, body in ROUTES:
            reply = await client.send(path, body)
            kind = reply.headers["content-type"].partition(";")[0]
            facts.append(f"{port} {'POST' if body else 'GET'} {path} gives {reply.status} {kind}")
    async with grpc.aio.insecure_channel(f"127.0.0.1:{picker.ports['grpc_health_port']}") as channel:
        for name in HEALTH_NAMES:
            reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
            facts.append(f"grpc_health_port {name!r} gives {reply.ServingStatus.Name(reply.status)}")
    return facts


async def test_routes_fields_checks_and_metrics(rig, redis, tmp_path):
    pair = ["-keyout", tmp_path / "tls.key", "-out", tmp_path / "tls.crt", "-subj", "/CN=localhost"]
    status, _, err = await run(program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *pair)
    assert status == 0, err
    engines = await rig.engines(2, adapters=("sql",))
    flags = [f"--endpoint={spec(each)},role={role}" for each, role in zip(engines, ("decode", "prefill"), strict=True)]
    picker = await serve(rig, *flags, f"--tokenizer={rig.model}", f"--cert-path={tmp_path}", env=redis.env)
    await picker.ready()
    await picker.listening(*engines)
    # Labelled counters must be there before any traffic.
    metrics = list(metric_facts((await picker.send("/metrics")).body.decode()))
    metrics = [fact for fact in metrics if not fact.startswith("kvpick_check_ok has check=")]
    assert_kept("metrics", metrics)
    assert_kept("routes", await route_facts(rig, picker))

    # Some checks and figures appear only once there has been traffic.
    front = await rig.front(picker)

    async def judged():
        assert (await front.send(CHAT, chat(text(40), max_tokens=1))).status == 200
        state = await picker.state()
        names = {check["name"] for check in state["checks"]}
        measured = any(each["hit_rate"] is not None for each in state["endpoints"])
        return measured and {"predictions", "snapshots", "block-size"} <= names and state

    state = await until(judged)
    facts = list(types("state", state))
    facts += [f"state has the check {check['name']}" for check in state["checks"]]
    assert await picker.metric('kvpick_check_ok{check="membership"}') == 1
    for body in (completion(list(range(600)), model="sql"), b"{"):
        facts += types("explain", await picker.explain(COMPLETIONS, body))
    facts += doctor_facts((await picker.send("/doctor", b"")).json)
    assert_kept("admin-json", facts)


async def test_what_doctor_reports_of_a_broken_set_up(rig, tmp_path):
    engine = await rig.enter_async_context(ScriptedEngine())
    status, out, _ = await run(*KVPICK, "doctor", "--json", f"--endpoint={engine.spec()}", f"--cert-path={tmp_path}")
    assert_kept("doctor", [f"doctor exits with {status}", *doctor_facts(json.loads(out))])
