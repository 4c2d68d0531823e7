"""The chart against a real API server. Nothing runs its pods, so their parts are started here."""

import asyncio
import json
import re
from pathlib import Path

import pytest
import yaml

from extproc.gateway.envoy_config import picking_config
from extproc.gateway.messages import DESTINATION
from tests.support import ROOT, free_port, program, until
from tests.support.certificates import engine_certificate
from tests.support.chart import (
    CHART,
    admit,
    install,
    installed,
    installed_picker,
    pod_of,
    rendered,
    settings_of,
    sidecar,
)
from tests.support.command import run
from tests.support.gateways import without
from tests.support.kube import Namespace, running_cluster
from tests.support.rig import CHAT, chat, text

ALWAYS = ["Deployment", "InferencePool", "NetworkPolicy", "PodDisruptionBudget", "PrefixIndex"]
ALWAYS += ["Deployment", "NetworkPolicy", "Service"]  # Of the bundled Redis.
ALWAYS += ["Role", "RoleBinding", "Service", "ServiceAccount"]
PROVIDERS = {
    "none": [],
    "envoy": [],
    "nginx": [],
    "gke": ["GCPBackendPolicy", "HealthCheckPolicy"],
    "istio": ["DestinationRule"],
    "standalone": ["ConfigMap", "Service"],
}
OPTIONAL = ["HTTPRoute", "HorizontalPodAutoscaler", "NetworkPolicy", "ServiceMonitor"]
PEERS = [{"namespaceSelector": {"matchLabels": {"team": "edge"}}}]
PATCHED = "responseBodies=false,gatewayPatch.route=r,httpRoute.parentRefs[0].name=g"
ROUTED = "httpRoute.create=true,httpRoute.parentRefs[0].name=g"
EVERYTHING = {
    "image": {"repository": "registry.example.com/kvpick", "tag": "1"},
    "imagePullSecrets": [{"name": "pull"}],
    "pool": {"matchLabels": {"model": "m"}, "targetPorts": [8001, 8002], "failureMode": "FailClose"},
    "httpRoute": {"create": True, "parentRefs": [{"name": "gateway"}], "hostnames": ["llm.example.com"]},
    "tokenizer": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}, "path": "qwen"},
    "engineApiKeySecret": {"name": "engine"},
    "engineTls": {"enabled": True, "caSecret": {"name": "authority", "key": "bundle.pem"}},
    "tls": {"secretName": "certificate"},
    "workers": 3,
    "replicas": 2,
    "autoscaling": {"enabled": True},
    "serviceMonitor": {"create": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"requestsFrom": PEERS, "metricsFrom": PEERS, "engineEventPorts": [5557, 5558]},
    "env": [{"name": "HF_HOME", "value": "/extra"}],
    "extraVolumes": [{"name": "extra", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    "podLabels": {"team": "ml", "app.kubernetes.io/component": "ignored"},
    "podAnnotations": {"note": "true"},
    "nodeSelector": {"disk": "ssd"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}},
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
    "priorityClassName": "system-cluster-critical",
}


async def kinds(namespace, *wanted):
    listing = await namespace.get(",".join(set(wanted)), "--selector=app.kubernetes.io/name=kvpick")
    return sorted(each["kind"] for each in listing["items"])


def test_the_chart_carries_our_crd_and_no_other():
    assert [path.name for path in (CHART / "crds").iterdir()] == ["prefixindex.yaml"]
    assert (CHART / "crds/prefixindex.yaml").read_text() == (ROOT / "crds/prefixindex.yaml").read_text()


def test_every_value_is_in_the_schema_and_the_manual():
    def names(defaults, schema, prefix=""):
        assert set(defaults) == set(schema["properties"]) - (set() if prefix else {"global", "enabled"})
        for name, value in defaults.items():
            inner = schema["properties"][name]
            inner = optional if inner.get("$ref", "").endswith("/optional") else inner
            yield from names(value, inner, f"{prefix}{name}.") if "properties" in inner else [prefix + name]

    defaults, schema = (yaml.safe_load((CHART / name).read_text()) for name in ("values.yaml", "values.schema.json"))
    manual, optional = (ROOT / "docs/install.md").read_text(), schema["definitions"]["optional"]
    assert [name for name in names(defaults, schema) if f"`{name}`" not in manual] == []


async def test_it_installs_with_no_values_where_only_the_pool_crd_exists(tmp_path):
    with running_cluster(tmp_path) as cluster:  # Other tests add CRDs to the shared one.
        namespace = await Namespace(cluster).create()
        await install(namespace, "bare", "--skip-crds", "--set=prefixIndex.create=false")
        assert (await settings_of(namespace, "bare")).prefix_index is None
        assert "kvpick.dev" not in json.dumps((await installed(namespace, "bare", "role"))["rules"])

        assert "make image" in await install(namespace, "qwen")
        settings = await settings_of(namespace, "qwen")
        assert (settings.pool_name, settings.pool_namespace, settings.secure_serving) == ("qwen", namespace.name, True)
        assert (await namespace.get("prefixindex", settings.prefix_index))["spec"] == {"poolRef": {"name": "qwen"}}
        pool = (await namespace.get("inferencepool", "qwen"))["spec"]
        assert pool["selector"] == {"matchLabels": {"app": "qwen"}}
        service = await namespace.get("service", pool["endpointPickerRef"]["name"])
        ports = {each["port"]: each["targetPort"] for each in service["spec"]["ports"]}
        assert ports[pool["endpointPickerRef"]["port"]["number"]] == settings.grpc_port
        grace = (await pod_of(namespace, "qwen"))["terminationGracePeriodSeconds"]
        assert grace > settings.drain_delay + settings.drain_timeout
        budget = (await installed(namespace, "qwen", "poddisruptionbudget"))["spec"]
        assert (budget["maxUnavailable"], budget["unhealthyPodEvictionPolicy"]) == (1, "AlwaysAllow")


@pytest.mark.usefixtures("vendor_kinds")
@pytest.mark.parametrize("provider", PROVIDERS)
async def test_install_upgrade_and_uninstall(namespace, values, provider):
    possible = [*ALWAYS, *OPTIONAL, *(kind for each in PROVIDERS.values() for kind in each)]
    for given, more in ({}, []), (EVERYTHING, OPTIONAL):
        await install(namespace, "m", values(provider=provider, **given))
        assert await kinds(namespace, *possible) == sorted(ALWAYS + PROVIDERS[provider] + more)
        await admit(namespace, await installed(namespace, "m", "deployment"))
    (rule,) = (await installed(namespace, "m", "httproute"))["spec"]["rules"]
    assert rule["backendRefs"] == [{"group": "inference.networking.k8s.io", "kind": "InferencePool", "name": "m"}]
    assert ("timeouts" in rule) == (provider not in ("gke", "nginx"))
    assert (await settings_of(namespace, "m")).workers == EVERYTHING["workers"]
    await namespace.helm("uninstall", "m")
    assert await kinds(namespace, *possible) == []


@pytest.mark.usefixtures("vendor_kinds")
async def test_values_reach_the_real_parser_unchanged(namespace, values):
    await namespace.kubectl("create", "secret", "generic", "hub", "--from-literal=token=t0ken")
    variables = {"enable_thinking": False, "budget": 20_000_000, "note": "<a> \"b\": 'c', é\n"}
    flags = {"max-index-memory": 8_000_000_000, "message-timeout": 0.25, "chat-template-kwargs": variables}
    flags |= {"conformance-headers": False, "admin-port": 0, "kv-events-port": None, "bind-address": "$(POD_IP)"}
    given = values(
        provider="istio",
        flags=flags,
        tls={"enabled": False},
        shutdown={"delaySeconds": 0, "timeoutSeconds": 600},
        tokenizer={"hubName": "org/model", "hubTokenSecret": {"name": "hub"}},
        env=[{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    )
    await install(namespace, "m", given)
    settings = await settings_of(namespace, "m")
    assert (settings.secure_serving, settings.conformance_headers) == (False, False)
    assert (settings.max_index_memory, settings.message_timeout, settings.admin_port) == (8_000_000_000, 0.25, 0)
    assert (settings.chat_template_kwargs, settings.kv_events_port) == (variables, None)
    assert (settings.drain_delay, settings.drain_timeout) == (0, 600)
    assert (settings.tokenizer, settings.bind_address) == ("org/model", "127.0.0.1")
    assert (await installed_picker(namespace, "m"))[1]["HF_TOKEN"] == "t0ken"
    assert await kinds(namespace, "DestinationRule") == []


@pytest.mark.usefixtures("vendor_kinds")
async def test_the_paths_in_the_arguments_are_mounted(namespace, values):
    await install(namespace, "m", values(**EVERYTHING))
    settings, pod = await settings_of(namespace, "m"), await pod_of(namespace, "m")
    volumes = {each["name"]: each for each in pod["volumes"]}
    at = {Path(each["mountPath"]): volumes[each["name"]] for each in pod["containers"][0]["volumeMounts"]}
    assert at[settings.cert_path]["secret"]["secretName"] == "certificate"
    assert at[Path(settings.tokenizer).parent]["persistentVolumeClaim"]["claimName"] == "models"
    key = settings.engine_api_key_file
    assert at[key.parent]["secret"]["items"] == [{"key": "api-key", "path": key.name}]
    authority = settings.engine_ca_file
    assert (str(authority), settings.engine_tls) == ("/etc/kvpick/engine-ca/ca.crt", True)
    assert at[authority.parent]["name"] == "engine-ca"
    assert at[authority.parent]["secret"]["secretName"] == "authority"
    assert at[authority.parent]["secret"]["items"] == [{"key": "bundle.pem", "path": authority.name}]


async def test_an_existing_pool_is_left_alone(namespace):
    await namespace.pool("mine", 8000)
    before = await namespace.get("inferencepool", "mine")
    release = "3.1-" + "long" * 12  # No Service may be named like this.
    notes = await install(namespace, release, "--set=provider=standalone,pool.create=false,pool.name=mine")
    assert "endpointPickerRef" not in notes  # Its network policy lets no gateway in.
    notes = await install(namespace, release, "--set=pool.create=false,pool.name=mine")
    assert "uninstalling that release deletes the pool" in notes
    assert notes.index("provider=istio") < notes.index("endpointPickerRef")
    assert (await settings_of(namespace, release)).pool_name == "mine"
    assert await namespace.get("inferencepool", "mine") == before
    await namespace.patch("inferencepool", "mine", json.loads(re.search(r"-p '(.*)'", notes)[1]))
    await namespace.get("service", (await namespace.get("inferencepool", "mine"))["spec"]["endpointPickerRef"]["name"])
    await namespace.helm("uninstall", release)
    await namespace.get("inferencepool", "mine")


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("replicas=two", "replicas"),
        ("replicaCount=2", "replicaCount"),
        ("tls.enabled=no", "enabled"),
        ("pool.targetPort=8000", "targetPort"),
        ("pool.targetPorts={70000}", "targetPorts"),
        ("provider=gce", "provider"),
        ("flags.--tokenizer=x", "--tokenizer"),
        ("flags.secure-serving=false", "tls.enabled"),
        ("flags.grpc-port=1", "flags.grpc-port"),
        ("flags.proxy-port=8080", "provider=standalone"),
        ("flags.redis-url=redis://a", "redis.url"),
        ("flags.index-secret=a", "indexSecret"),
        ("flags.redis-password=x", "redis.passwordSecret"),
        ("flags.hodl=true", "flags.hodl is not a flag"),
        ("flags.pool=a=1", "use pools"),
        ("enabled=false", "condition: kvpick.enabled"),
        ("serviceAccount.create=false", "serviceAccount.name"),
        ("tokenizer.revision=v2", "tokenizer.hubName"),
        ("pools[0].port=9100", "name"),
        ("pools[0].name=a,pools[0].model=x", "model"),
        ("pools[0].name=a,pools[0].failureMode=Open", "failureMode"),
        ("pools[0].name=a,pools[1].name=a", "the name a twice"),
        ("pools[0].name=a,pools[0].port=9100,pools[1].name=b,pools[1].port=9100", "taken by the pool a"),
        ("pools[0].name=a,pools[0].port=9090", "taken by metrics"),
        ("pools[0].name=a,pools[0].port=9100,flags.admin-port=9100", "taken by the admin API"),
        ("pools[0].name=a,pools[0].port=9004,provider=standalone", "taken by the standalone Envoy"),
        ("pools[0].name=a,pool.name=b", "move them into an entry"),
        (f"{ROUTED},pools[0].name=a,pools[1].name=b", "match the same requests"),
        (f"{ROUTED},pools[0].name=a,pools[0].models={{x}},pools[1].name=b,pools[1].models={{y,x}}", "a and b match"),
        (f"{PATCHED},provider=istio,pools[0].name=a,pools[1].name=b", "for two pools"),
        ("provider=standalone,flags.fallback-endpoints=1", "one address"),
        ("provider=envoy,flags.fallback-endpoints=2", "one address"),
        ("provider=envoy,flags.fallback-endpoints={2}", "one address"),
        ("provider=envoy,env[0].name=KVPICK_FALLBACK_ENDPOINTS,env[0].value=2", "one address"),
        ("provider=nginx,flags.fallback-endpoints=1", "one address"),
        ("engineTls.caSecret.name=x", "engineTls.enabled"),
        ("engineTls.enabled=true,engineTls.verify=false,engineTls.caSecret.name=x", "only one"),
        ("flags.engine-tls=true", "engineTls.enabled"),
        ("pool.appProtocol=https", "appProtocol"),
        ("shutdown.delaySeconds=5s", "delaySeconds"),
        ("provider=envoy,tls.enabled=false", "always use TLS"),
        ("tls.enabled=false,tls.secretName=x", "tls.secretName"),
        ("httpRoute.create=true", "httpRoute.parentRefs"),
        ("tokenizer.hubName=x,tokenizer.volume.configMap.name=x", "not both"),
        ("tokenizer.path=x", "tokenizer.volume"),
        ("pool.create=false,networkPolicy.engineEventPorts={5557}", "pool.matchLabels"),
        ("autoscaling.enabled=true,replicas=5", "autoscaling.maxReplicas"),
        ("autoscaling.enabled=true,autoscaling.wait.source=keda", "autoscaling.wait.prometheusAddress"),
        ("workers=-1", "workers"),
        ("workers=65", "workers"),
        ("workers=many", "workers"),
        ("workers=auto", "resources.limits.cpu"),
        ("workers=2,resources.limits.memory=4GB", "4GB"),
        ("flags.workers=2", "the value workers"),
        ("responseBodies=false", "provider=istio or provider=envoy"),
        ("responseBodies=false,provider=gke", "GKE's gateway has no setting"),
        ("responseBodies=false,provider=istio", "httpRoute.create"),
        ("responseBodies=false,provider=istio,gatewayPatch.route=r", "httpRoute.parentRefs"),
        (f"{PATCHED},provider=istio,httpRoute.create=true", "patches one route"),
        (f"{PATCHED},provider=istio,httpRoute.parentRefs[0].kind=Service", "only a Gateway"),
        (f"{PATCHED},provider=envoy", "sectionName"),
    ],
)
async def test_a_mistake_is_refused_by_name(mistake, named):
    status, _, errors = await run(program("helm"), "template", "m", CHART, f"--set={mistake}")
    assert status != 0
    assert named in errors


async def test_the_examples_are_valid_and_agree(namespace):
    await namespace.kubectl("apply", "--validate=strict", "-f", ROOT / "examples/vllm.yaml")
    await install(namespace, "qwen", f"--values={ROOT}/examples/values.yaml")
    engines = await namespace.get("deployment", "qwen")
    await admit(namespace, engines)
    template, settings = engines["spec"]["template"], await settings_of(namespace, "qwen")
    args = template["spec"]["containers"][0]["args"]
    events = json.loads(args[args.index("--kv-events-config") + 1])
    ports = [int(events[name].removeprefix("tcp://*:")) for name in ("endpoint", "replay_endpoint")]
    assert (settings.tokenizer, settings.kv_replay_port) == (args[0], ports[1])

    policy = (await namespace.get("networkpolicy", "qwen-kvpick-engines"))["spec"]
    pool = (await namespace.get("inferencepool", "qwen"))["spec"]
    assert policy["podSelector"] == pool["selector"] == {"matchLabels": template["metadata"]["labels"]}
    picker = (await installed(namespace, "qwen", "deployment"))["spec"]["selector"]
    rules = [(rule.get("from"), [each["port"] for each in rule["ports"]]) for rule in policy["ingress"]]
    assert rules == [(None, [8000]), ([{"podSelector": picker}], ports)]


@pytest.mark.parametrize("tls", [True, False])
async def test_the_standalone_envoy_carries_traffic(namespace, rig, tls):
    engines = await rig.engines(3)
    picker = await rig.picker(engines, secure_serving=tls)
    front, _, _ = await sidecar(namespace, rig, picker.grpc_port, f"--set=tls.enabled={json.dumps(tls)}")
    for engine, other in zip(engines, engines[1:] + engines[:1], strict=True):
        opening = text(300)
        await rig.direct(engine).send(CHAT, chat(opening))
        await picker.settled(*engines)
        reply = await front.send(CHAT, chat(opening, "Yes.", text(20)), headers={DESTINATION: other.address})
        assert reply.engine == engine.address
        assert reply.cached > 250
    assert (await front.send(CHAT, chat(text(20), stream=True))).body.endswith(b"data: [DONE]\n\n")
    assert (await front.send("/v1/models")).status == 200


@pytest.mark.parametrize("workers", [0, 2])
async def test_the_standalone_envoy_has_the_limits_of_the_local_one(workers):
    def limits(config):
        clusters = config["static_resources"]["clusters"]
        return [(each["circuit_breakers"], each["typed_extension_protocol_options"]) for each in clusters]

    (files,) = (await rendered(f"provider=standalone,workers={workers}"))["ConfigMap"]
    local = picking_config("", 0, [], True, workers=bool(workers))
    assert limits(yaml.safe_load(files["data"]["envoy.yaml"])) == limits(local)


@pytest.mark.parametrize("image", ["envoyproxy/envoy:v1.40.2", "envoyproxy/envoy:distroless-v1.36-latest"])
async def test_the_standalone_envoy_takes_websockets_and_retries_if_it_is_new_enough(namespace, rig, image):
    engines = await rig.engines(2)
    picker = await rig.picker(engines)
    front, _, _ = await sidecar(namespace, rig, picker.grpc_port, f"--set=standalone.image={image}")
    async with rig.session.ws_connect(f"{front.url}/v1/realtime") as socket:
        await socket.send_str("hello")
        assert await socket.receive_str() == "hello"
    await engines[0].stop()
    replies = await asyncio.gather(*(front.send(CHAT, chat(text(20))) for _ in range(4)))
    assert {reply.status for reply in replies} == ({200} if "1.40" in image else {200, 503})


@pytest.mark.parametrize(("values", "status"), [("caSecret.name=ca", 200), ("verify=false", 200), ("verify=true", 503)])
async def test_the_standalone_envoy_reaches_engines_that_serve_tls(namespace, rig, tmp_path, values, status):
    certificate = engine_certificate(tmp_path, "model.example")
    (engine,) = await rig.engines(1, ssl_certfile=str(certificate))
    picker = await rig.picker([engine], engine_tls=True, engine_tls_verify=False)

    def trust_the_certificate(config):
        # Without a CA of its own, Envoy must also check the name, which is not this engine's address.
        config |= json.loads(re.sub(r"/etc/[\w/-]+\.crt", str(certificate), json.dumps(config)))

    flag = f"--set=engineTls.enabled=true,engineTls.{values}"
    front, _, _ = await sidecar(namespace, rig, picker.grpc_port, flag, edit=trust_the_certificate)
    assert (await front.send(CHAT, chat("Hi"))).status == status


async def test_a_client_cannot_name_the_destination_even_past_the_picker(namespace, rig):
    (engine,) = await rig.engines(1)
    front, _, _ = await sidecar(namespace, rig, free_port(), edit=without("ext_proc"))
    reply = await front.send("/v1/models", headers={DESTINATION: engine.address})
    assert (reply.status, reply.engine) == (503, None)


async def test_a_leaving_pod_waits_until_its_clients_have_moved(namespace, rig):
    (engine,) = await rig.engines(1)
    picker = await rig.picker([engine])
    front, hook, admin = await sidecar(namespace, rig, picker.grpc_port)
    engine.gate.clear()
    request = asyncio.create_task(front.send(CHAT, chat(text(20), stream=True)))
    await until(lambda: engine.running == 1)
    stopping = asyncio.create_task(run(*hook))

    async def has_looked_twice():
        stats = (await admin.send("/stats?filter=http.admin.downstream_cx_total")).body
        return int(stats.split()[-1]) >= 4  # Ours, the hook's request to drain, and its two looks.

    await until(has_looked_twice)
    assert not stopping.done()
    engine.gate.set()
    assert (await request).body.endswith(b"data: [DONE]\n\n")
    reply = await front.send("/v1/models")  # On the same connection, if its response began before the hook did.
    assert (reply.status, reply.headers["connection"]) == (200, "close")
    assert (await stopping)[0] == 0
