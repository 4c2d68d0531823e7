"""What the chart renders for each entry of `pools`."""

import pytest

from tests.support.chart import install, installed, pod_of, rendered, settings_of

TWO = "pools[0].name=a,pools[0].models={x},pools[1].name=b,pools[1].models={y},pools[1].port=9100"
ROUTE = "httpRoute.create=true,httpRoute.parentRefs[0].name=gateway"


async def ports_of(*names, more=""):
    listed = [f"pools[{position}].name={name}" for position, name in enumerate(names)]
    pools = (await rendered(*listed, more))["InferencePool"]
    return {each["metadata"]["name"]: each["spec"]["endpointPickerRef"]["port"]["number"] for each in pools}


@pytest.mark.usefixtures("vendor_kinds")
async def test_each_pool_has_one_port_in_every_object_and_its_own_status(namespace, values):
    pools = [
        {"name": "a", "models": ["org/a", "a-sql"]},
        {"name": "b.1", "models": ["b"], "matchLabels": {"model": "b"}, "targetPorts": [8200], "engineEventPorts": [7]},
        {"name": "c", "port": 9100, "create": False},
    ]
    route = {"create": True, "parentRefs": [{"name": "gateway"}]}
    given = values(provider="istio", pools=pools, pool={"failureMode": "FailClose"}, httpRoute=route)
    notes = await install(namespace, "m", given)
    settings = await settings_of(namespace, "m")
    ports = dict(settings.pool)
    assert (list(ports), ports["a"], ports["c"]) == (["a", "b.1", "c"], 9002, 9100)
    assert '"port":{"number":9100}' in notes.partition("patch inferencepool c")[2]

    made = {each["metadata"]["name"]: each["spec"] for each in (await namespace.get("inferencepools"))["items"]}
    assert {name: spec["endpointPickerRef"]["port"]["number"] for name, spec in made.items()} | {"c": 9100} == ports
    assert [(spec["selector"]["matchLabels"], spec["targetPorts"]) for spec in made.values()] == [
        ({"app": "a"}, [{"number": 8000}]),
        ({"model": "b"}, [{"number": 8200}]),
    ]
    assert {spec["endpointPickerRef"]["failureMode"] for spec in made.values()} == {"FailClose"}

    service = (await installed(namespace, "m", "service"))["spec"]["ports"]
    container = (await pod_of(namespace, "m"))["containers"][0]["ports"]
    rule = (await installed(namespace, "m", "destinationrule"))["spec"]["trafficPolicy"]["portLevelSettings"]
    opened = (await namespace.get("networkpolicy", "m-kvpick"))["spec"]["ingress"][0]["ports"]
    wanted = list(ports.values())
    assert [(each["port"], each["targetPort"]) for each in service[:-1]] == [(port, port) for port in wanted]
    assert [each["containerPort"] for each in container[:-2]] == wanted
    assert [each["port"]["number"] for each in rule] == [each["port"] for each in opened] == wanted
    engines = (await namespace.get("networkpolicy", "m-kvpick-engines-b.1"))["spec"]
    assert engines["podSelector"] == made["b.1"]["selector"]
    assert [each["ports"][0]["port"] for each in engines["ingress"]] == [8200, 7]

    account = f"--as=system:serviceaccount:{namespace.name}:m-kvpick"
    for pool, (name, own) in zip(pools, settings.of_each_pool().items(), strict=True):
        assert (await namespace.get("prefixindex", own.prefix_index))["spec"] == {"poolRef": {"name": name}}
        await namespace.kubectl(
            "auth", "can-i", "update", f"prefixindex/{own.prefix_index}", "--subresource=status", account
        )
        (rule,) = (await namespace.get("httproute", f"m-kvpick-{name}"))["spec"]["rules"]
        headers = [[{"name": "X-Gateway-Base-Model-Name", "value": model}] for model in pool.get("models", [])]
        assert ([each["headers"] for each in rule.get("matches", [])], rule["backendRefs"][0]["name"]) == (
            headers,
            name,
        )


async def test_a_pool_keeps_its_port_when_others_come_and_go():
    before = await ports_of("a", "b", "c")
    after = await ports_of("a", "d", "c")
    assert (after["a"], after["c"]) == (9002, before["c"])
    assert len({*before.values(), after["d"]}) == 4
    assert await ports_of("c", "a", more="pools[1].port=9002") == {"c": before["c"], "a": 9002}


@pytest.mark.parametrize(
    ("given", "header"), [("provider=envoy", "x-ai-eg-model"), ("provider=envoy,httpRoute.modelHeader=Model", "Model")]
)
async def test_a_model_narrows_the_matches_of_the_route(given, header):
    routes = (await rendered(TWO, ROUTE, given, "httpRoute.matches[0].path.value=/v1"))["HTTPRoute"]
    assert [route["spec"]["rules"][0]["matches"] for route in routes] == [
        [{"path": {"value": "/v1"}, "headers": [{"name": header, "value": model}]}] for model in "xy"
    ]


async def test_gke_gets_policies_for_each_pool():
    objects = await rendered(TWO, "provider=gke,pools[1].targetPorts={8200}")
    for kind in "HealthCheckPolicy", "GCPBackendPolicy":
        targets = {each["metadata"]["name"]: each["spec"]["targetRef"]["name"] for each in objects[kind]}
        assert targets == {"qwen-kvpick-a": "a", "qwen-kvpick-b": "b"}
    checks = [each["spec"]["default"]["config"]["httpHealthCheck"] for each in objects["HealthCheckPolicy"]]
    assert [each["port"] for each in checks] == [8000, 8200]


@pytest.mark.usefixtures("vendor_kinds")
async def test_an_existing_pool_keeps_its_gke_policies_when_it_moves_into_the_list(namespace):
    await install(namespace, "m", "--set=provider=gke,pool.create=false,pool.name=a,pool.gkePolicies=true")
    await install(namespace, "m", f"--set=provider=gke,pool.create=false,{TWO}")
    assert (await installed(namespace, "m", "healthcheckpolicy"))["spec"]["targetRef"]["name"] == "a"


async def test_each_route_is_patched_with_the_picker_of_its_own_pool():
    off = TWO, ROUTE, "responseBodies=false,httpRoute.parentRefs[0].sectionName=http"
    (envoy_filter,) = (await rendered("provider=istio", *off))["EnvoyFilter"]
    clusters = {}
    for patch in envoy_filter["spec"]["configPatches"]:
        (entry,) = patch["patch"]["value"]["typed_per_filter_config"].values()
        route = patch["match"]["routeConfiguration"]["vhost"]["route"]["name"]
        clusters[route] = entry["overrides"]["grpc_service"]["envoy_grpc"]["cluster_name"].partition("||")[0]
    assert clusters == {"models.qwen-kvpick-a.0": "outbound|9002", "models.qwen-kvpick-b.0": "outbound|9100"}

    (policy,) = (await rendered("provider=envoy", *off))["EnvoyPatchPolicy"]
    for name, patch in zip("ab", policy["spec"]["jsonPatches"], strict=True):
        assert f"/qwen-kvpick-{name}/" in patch["operation"]["jsonPath"]
        assert patch["operation"]["path"].endswith(f"~1{name}_models_ext_proc")


async def test_each_model_gets_its_folder_of_the_tokenizer_volume(namespace, values):
    volume = {"persistentVolumeClaim": {"claimName": "tokenizers"}}
    await install(namespace, "m", values(tokenizer={"volume": volume, "models": {"org/a": "a", "b": "x/b"}}))
    settings = await settings_of(namespace, "m")
    assert dict(settings.model_tokenizer) == {"org/a": "/tokenizer/a", "b": "/tokenizer/x/b"}
    assert settings.tokenizer is None
