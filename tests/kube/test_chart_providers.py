"""What the chart does differently for each provider, against a real API server."""

import json

import pytest

from tests.support.chart import install, installed, installed_picker, pod_of, rendered, settings_of

pytestmark = pytest.mark.usefixtures("vendor_kinds")


@pytest.mark.parametrize(("tls", "kind"), [(False, "HTTP"), (True, "HTTPS")])
async def test_gke_checks_the_first_port_in_a_form_that_its_crd_takes(namespace, values, tls, kind):
    await install(
        namespace, "m", values(provider="gke", pool={"targetPorts": [8200, 8201]}, engineTls={"enabled": tls})
    )
    config = (await installed(namespace, "m", "healthcheckpolicy"))["spec"]["default"]["config"]
    field = f"{kind.lower()}HealthCheck"
    probe = {"portSpecification": "USE_FIXED_PORT", "port": 8200, "requestPath": "/health"}
    assert config == {"type": kind, field: probe}
    unspecified = json.dumps({"spec": {"default": {"config": {field: {"portSpecification": None}}}}})
    _, _, errors = await namespace.call(
        "kubectl", "patch", "healthcheckpolicy/m-kvpick", "--type=merge", "-p", unspecified
    )
    assert "portSpecification: Required value" in errors


async def test_an_existing_pool_gets_gke_policies_only_on_request_and_an_upgrade_keeps_them(namespace):
    for more, count in ("", 0), ("", 0), ("pool.gkePolicies=true", 2), ("", 2), ("pool.gkePolicies=false", 0):
        notes = await install(namespace, "m", f"--set=provider=gke,pool.create=false,{more}")
        assert len((await namespace.get("healthcheckpolicies,gcpbackendpolicies"))["items"]) == count
        assert ("pool.gkePolicies=true" in notes) == (count == 0)


@pytest.mark.parametrize(
    ("provider", "in_file", "flags", "delay"),
    [
        ("gke", {}, [], 30),
        ("gke", {"delaySeconds": 0}, [], 0),
        ("gke", {"delaySeconds": 10}, [], 10),
        ("gke", {"delaySeconds": "5"}, [], 5),
        ("gke", {}, ["--set=shutdown.delaySeconds=5"], 5),
        ("istio", {}, [], 5),
    ],
)
async def test_the_drain_delay_is_longer_on_gke_unless_it_is_set(namespace, values, provider, in_file, flags, delay):
    await install(namespace, "m", values(provider=provider, shutdown=in_file), *flags)
    assert (await settings_of(namespace, "m")).drain_delay == delay
    assert (await pod_of(namespace, "m"))["terminationGracePeriodSeconds"] == delay + 130


@pytest.mark.parametrize(
    ("given", "counts"),
    [
        ("provider=istio", ["2"]),
        ("provider=istio,flags.fallback-endpoints=0", ["0"]),
        ("provider=istio,flags.fallback-endpoints=4", ["4"]),
        ("provider=istio,env[0].name=KVPICK_FALLBACK_ENDPOINTS,env[0].value=1", []),
        ("provider=envoy", []),
        ("provider=envoy,flags.fallback-endpoints=0", ["0"]),
        ("provider=nginx", []),
        ("provider=gke", []),
        ("provider=gke,flags.fallback-endpoints=1", ["1"]),
        ("provider=none", []),
        ("provider=none,flags.fallback-endpoints=1", ["1"]),
    ],
)
async def test_only_istio_gets_fallback_endpoints_unasked(given, counts):
    (deployment,) = (await rendered(given, "redis.enabled=false"))["Deployment"]
    args = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
    assert [each.partition("=")[2] for each in args if each.startswith("--fallback-endpoints")] == counts


async def test_two_releases_share_a_hostname_by_model(namespace, values):
    for model in "a", "b":
        matches = [{"headers": [{"name": "X-Gateway-Base-Model-Name", "value": model}]}]
        route = {"create": True, "parentRefs": [{"name": "gateway"}], "matches": matches}
        pool = {"annotations": {"example.com/on": "true"}, "appProtocol": "kubernetes.io/h2c"}
        await install(namespace, model, values(httpRoute=route, pool=pool))
        (rule,) = (await installed(namespace, model, "httproute"))["spec"]["rules"]
        assert (rule["matches"], rule["backendRefs"][0]["name"]) == (matches, model)
        pool = await namespace.get("inferencepool", model)
        assert pool["metadata"]["annotations"]["example.com/on"] == "true"
        assert pool["spec"]["appProtocol"] == "kubernetes.io/h2c"


async def test_engines_may_serve_tls_without_a_ca_file(namespace):
    for given, expected in [
        ("", (False, True)),
        ("engineTls=null", (False, True)),  # As after an upgrade with --reuse-values from a chart that lacked it.
        ("engineTls.enabled=true", (True, True)),
        ("engineTls.enabled=true,engineTls.verify=false", (True, False)),
    ]:
        await install(namespace, "m", f"--set=provider=gke,{given}")
        settings = await settings_of(namespace, "m")
        assert (settings.engine_tls, settings.engine_tls_verify, settings.engine_ca_file) == (*expected, None)


async def test_the_picker_is_told_the_service_that_its_pool_names(namespace):
    await install(namespace, "m")
    named = (await namespace.get("inferencepool", "m"))["spec"]["endpointPickerRef"]
    assert (await installed_picker(namespace, "m"))[1]["KVPICK_OWN_SERVICE"] == f"{named['name']}:9002"
    await install(namespace, "m", "--set=provider=standalone")
    assert (await installed_picker(namespace, "m"))[1]["KVPICK_OWN_SERVICE"] == "none"
