"""The chart's patches for other projects' gateways. No controller runs, so the tests give them to Envoy themselves."""

import asyncio

import aiohttp
import pytest
import yaml

from tests.support import ROOT, program, until
from tests.support.chart import CHART, rendered
from tests.support.command import run, serve
from tests.support.gateways import by_metadata
from tests.support.rig import CHAT, chat, processor_of, text

OFF = "responseBodies=false,httpRoute.create=true,httpRoute.parentRefs[0].name=gateway"
LISTENER = "httpRoute.parentRefs[0].sectionName=http"
# The names that the two gateways give to the parts of their Envoys, for the release qwen in the namespace models.
ISTIO_FILTER = "envoy.filters.http.ext_proc"
ISTIO_CLUSTER = "outbound|9002||qwen-kvpick.models.svc.cluster.local"
AI_GATEWAY_FILTER = "envoy.filters.http.ext_proc/endpointpicker/qwen_models_ext_proc"


def patch_route(config, filter_name, per_filter):
    manager, _ = processor_of(config)
    manager["http_filters"][-2]["name"] = filter_name
    for route in manager["route_config"]["virtual_hosts"][0]["routes"]:
        route["typed_per_filter_config"] = per_filter


async def as_istio():
    (envoy_filter,) = (await rendered("provider=istio", OFF))["EnvoyFilter"]
    (patch,) = envoy_filter["spec"]["configPatches"]
    assert patch["match"]["routeConfiguration"]["vhost"]["route"] == {"name": "models.qwen-kvpick.0"}

    def edit(config):
        # Istio's filter does nothing until a route gives it a cluster and modes.
        _, processor = processor_of(config)
        processor["grpc_service"] = {"envoy_grpc": {"cluster_name": "dummy"}}
        processor["processing_mode"] = {"request_header_mode": "SKIP", "response_header_mode": "SKIP"}
        clusters = config["static_resources"]["clusters"]
        clusters[0]["name"] = ISTIO_CLUSTER
        clusters.append({"name": "dummy"})
        patch_route(config, ISTIO_FILTER, patch["patch"]["value"]["typed_per_filter_config"])

    return edit


async def as_ai_gateway():
    (policy,) = (await rendered("provider=envoy", OFF, LISTENER))["EnvoyPatchPolicy"]
    (patch,) = policy["spec"]["jsonPatches"]
    field, key = patch["operation"]["path"].split("/")
    assert field == "typed_per_filter_config"
    return lambda config: patch_route(config, AI_GATEWAY_FILTER, {key.replace("~1", "/"): patch["operation"]["value"]})


@pytest.mark.parametrize("gateway", [as_istio, as_ai_gateway])
async def test_the_patch_keeps_responses_from_the_picker_and_their_load_reserved(rig, gateway):
    engines = await rig.engines(3)
    picker = await rig.picker(engines)
    front = await rig.front(picker, edit=await gateway())
    for engine in engines:
        opening = text(300)
        await rig.direct(engine).send(CHAT, chat(opening))
        await picker.settled(*engines)
        engine.gate.clear()
        async with front.open(CHAT, chat(opening, "Yes.", text(20), stream=True)) as response:
            assert response.headers["x-sim-engine"] == engine.address
            assert (await picker.endpoints())[engine.address]["in_flight"] == 1
            engine.gate.set()
            assert (await response.read()).endswith(b"data: [DONE]\n\n")
    await picker.settled()
    assert await picker.metric('kvpick_responses_total{outcome="unseen"}') == len(engines)


async def test_behind_istio_a_refused_connection_goes_to_the_next_best_endpoint(rig):
    (deployment,) = (await rendered("provider=istio,redis.enabled=false"))["Deployment"]
    (flag,) = [each for each in deployment["spec"]["template"]["spec"]["containers"][0]["args"] if "fallback" in each]
    _, third, _, second, best = engines = await rig.engines(5)
    picker = await rig.picker(engines, fallback_endpoints=int(flag.removeprefix("--fallback-endpoints=")))

    def with_the_default_retries_of_istio(config):
        by_metadata(engines)(config)
        kind = "type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate"
        processor_of(config)[0]["route_config"]["virtual_hosts"][0]["routes"][-1]["route"]["retry_policy"] |= {
            "retry_host_predicate": [{"name": "previous", "typed_config": {"@type": kind}}],
            "host_selection_retry_max_attempts": 5,
        }

    front = await rig.front(picker, edit=with_the_default_retries_of_istio)
    turns = [text(200), "Yes.", text(200), "Yes.", text(200)]
    for engine, count in (third, 1), (second, 3), (best, 5):
        await rig.direct(engine).send(CHAT, chat(*turns[:count]))
    await picker.settled(*engines)
    await asyncio.gather(best.stop(), second.stop())
    reply = await front.send(CHAT, chat(*turns))
    assert (reply.status, reply.engine) == (200, third.address)


async def test_fail_open_saves_a_request_with_a_body_only_once_no_picker_is_listed(rig):
    (engine,) = await rig.engines(1)
    picker = await serve(rig, f"--endpoint={engine.address}")
    await picker.ready()

    def fail_open(config):
        by_metadata([engine])(config)
        processor_of(config)[1]["failure_mode_allow"] = True

    def unlisted(config):
        fail_open(config)
        config["static_resources"]["clusters"][0]["load_assignment"]["endpoints"] = []

    front = await rig.front(picker, edit=fail_open)
    engine.gate.clear()
    async with front.open(CHAT, chat(text(20), stream=True)) as response:
        picker.process.kill()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    engine.gate.set()
    assert (await front.send(CHAT, chat(text(20)))).status == 500
    assert (await front.send("/v1/models")).status == 200
    front = await rig.front(picker, edit=unlisted)
    assert (await front.send(CHAT, chat(text(20)))).status == 200


@pytest.mark.parametrize(("provider", "bodies"), [("istio", "null"), ("standalone", "false"), ("nginx", "false")])
async def test_no_patch_where_none_is_needed(provider, bodies):
    assert not {"EnvoyFilter", "EnvoyPatchPolicy"} & set(await rendered(f"provider={provider},responseBodies={bodies}"))


async def test_each_gateway_of_an_existing_route_is_patched_in_its_own_namespace():
    parents = [("a", "edge", "http"), ("a", "edge", "https"), ("b", "", "web")]
    values = ["responseBodies=false,gatewayPatch.route=my.route"]
    for position, parent in enumerate(parents):
        fields = zip(("name", "namespace", "sectionName"), parent, strict=True)
        values += [f"httpRoute.parentRefs[{position}].{field}={value}" for field, value in fields if value]

    policies = (await rendered("provider=envoy", *values))["EnvoyPatchPolicy"]
    targets = [(each["metadata"]["namespace"], each["spec"]["targetRef"]["name"]) for each in policies]
    assert targets == [("edge", "a"), ("models", "b")]
    patches = [patch for each in policies for patch in each["spec"]["jsonPatches"]]
    assert [each["name"] for each in patches] == ["edge/a/http", "edge/a/https", "models/b/web"]
    assert "'httproute/models/my[.]route/.*'" in patches[0]["operation"]["jsonPath"]
    policies = (await rendered("provider=envoy,gatewayPatch.routeConfigurations={http-80}", *values))[
        "EnvoyPatchPolicy"
    ]
    assert [patch["name"] for patch in policies[0]["spec"]["jsonPatches"]] == ["http-80"]

    istio = "provider=istio,pool.failureMode=FailClose,gatewayPatch.rules={2,chat},gatewayPatch.clusterDomain=corp"
    filters = (await rendered(istio, *values))["EnvoyFilter"]
    assert [(each["metadata"]["namespace"], each["spec"]["targetRefs"][0]["name"]) for each in filters] == targets
    patches = filters[0]["spec"]["configPatches"]
    routes = [each["match"]["routeConfiguration"]["vhost"]["route"]["name"] for each in patches]
    assert routes == ["models.my.route.2", "chat"]
    overrides = patches[0]["patch"]["value"]["typed_per_filter_config"][ISTIO_FILTER]["overrides"]
    assert overrides["failure_mode_allow"] is False
    assert overrides["grpc_service"]["envoy_grpc"]["cluster_name"].endswith(".models.svc.corp")


async def test_a_cluster_without_envoy_gateway_is_refused():
    command = program("helm"), "template", "qwen", CHART, f"--set=provider=envoy,{OFF},{LISTENER}"
    gateway_api = "--api-versions=gateway.networking.k8s.io/v1"
    status, _, errors = await run(*command, gateway_api)
    assert status != 0
    assert "agentgateway always sends response bodies" in errors
    assert (await run(*command, gateway_api, "--api-versions=gateway.envoyproxy.io/v1alpha1"))[0] == 0


async def test_the_example_lifts_the_limit_on_streams_to_the_picker(rig):
    proxy, _ = yaml.safe_load_all((ROOT / "examples/envoy-ai-gateway.yaml").read_text())
    name = "envoy.clusters.endpointpicker_qwen_default_ext_proc"

    def limited(config):
        """One stream stands for Envoy's default of 1,024."""
        processor_of(config)[1]["grpc_service"]["envoy_grpc"]["cluster_name"] = name
        thresholds = [{"max_requests": 1, "max_pending_requests": 1}]
        config["static_resources"]["clusters"][0] |= {"name": name, "circuit_breakers": {"thresholds": thresholds}}

    def lifted(config):
        limited(config)
        config |= yaml.safe_load(proxy["spec"]["bootstrap"]["value"])

    (engine,) = await rig.engines(1)
    picker = await rig.picker([engine])
    for edit, status in (limited, 500), (lifted, 200):
        front = await rig.front(picker, edit=edit)
        engine.gate.clear()
        first = asyncio.create_task(front.send(CHAT, chat(text(20))))
        await until(lambda: engine.running == 1)
        assert (await front.send("/v1/models")).status == status
        engine.gate.set()
        assert (await first).status == 200
