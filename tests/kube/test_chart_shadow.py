"""The chart beside another router, and with a volume for traces."""

import re
from pathlib import PurePosixPath

import pytest
import yaml

from tests.support import ROOT, program
from tests.support.chart import CHART, admit, install, installed, installed_picker, pod_of, settings_of
from tests.support.command import run

pytestmark = pytest.mark.usefixtures("vendor_kinds")

MIRROR = {"type": "RequestMirror", "requestMirror": {"backendRef": {"name": "qwen-kvpick", "port": 8090}}}
OWN_POOL = "shadow.httpRoute.backendRefs[0].kind=InferencePool,shadow.httpRoute.backendRefs[0].name=qwen"


def filters_in(text):
    return yaml.safe_load(re.search(r"filters:\n((?: +.*\n)+)", text)[1])


async def test_a_shadow_opens_its_port_and_leaves_an_existing_pool_alone(namespace, values):
    await namespace.pool("qwen", 8000)
    before = await namespace.get("inferencepool", "qwen")
    peers = [{"podSelector": {"matchLabels": {"app": "gateway"}}}]
    given = values(shadow={"enabled": True}, pool={"create": False}, networkPolicy={"requestsFrom": peers})
    notes = await install(namespace, "qwen", given)

    assert filters_in(notes) == filters_in((ROOT / "docs/install.md").read_text()) == [MIRROR]
    assert "endpointPickerRef" not in notes
    assert await namespace.get("inferencepool", "qwen") == before
    assert not (await namespace.get("httproutes,destinationrules,healthcheckpolicies,configmaps"))["items"]
    args, env, _ = await installed_picker(namespace, "qwen")
    assert "--shadow-port=8090" in args
    assert env["KVPICK_OWN_SERVICE"] == "none"
    (container,) = (await pod_of(namespace, "qwen"))["containers"]
    assert 8090 in [each["containerPort"] for each in container["ports"]]
    ports = (await installed(namespace, "qwen", "service"))["spec"]["ports"]
    assert (8090, 8090) in [(each["port"], each["targetPort"]) for each in ports]
    rules = (await installed(namespace, "qwen", "networkpolicy"))["spec"]["ingress"]
    assert [rule["from"] for rule in rules if any(each["port"] == 8090 for each in rule["ports"])] == [peers]


async def test_the_shadows_route_leads_to_the_given_backends(namespace, values):
    rule = {"backendRefs": [{"name": "router", "port": 80}], "timeouts": {"request": "600s"}}
    shadow = {"enabled": True, "httpRoute": {"parentRefs": [{"name": "gateway"}], **rule}}
    await install(namespace, "qwen", values(shadow=shadow, pools=[{"name": "qwen"}, {"name": "phi"}]))
    route = await installed(namespace, "qwen", "httproute")
    assert route["spec"] == {"parentRefs": [{"name": "gateway"}], "rules": [rule | {"filters": [MIRROR]}]}


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("provider=istio", "leave provider at none"),
        ("provider=standalone", "leave provider at none"),
        ("httpRoute.create=true,httpRoute.parentRefs[0].name=g", "use shadow.httpRoute"),
        ("responseBodies=false", "with shadow.enabled, remove it"),
        ("networkPolicy.engineEventPorts={5557}", "your present router"),
        ("shadow.httpRoute.parentRefs[0].name=g", "both parentRefs and backendRefs"),
        (f"shadow.httpRoute.parentRefs[0].name=g,{OWN_POOL}", "name your present backend"),
        ("shadow.port=9002", "taken by ext-proc"),
        ("shadow.port=9090", "taken by metrics"),
        ("pools[0].name=a,pools[0].port=8090", "taken by shadow.port"),
        ("flags.shadow-port=1234", "use shadow.enabled"),
        ("flags.record-trace=/tmp/t", "use recordTrace.enabled"),
        ("recordTrace.maxBytes=lots", "maxBytes"),
    ],
)
async def test_mistakes_are_refused(given, advice):
    status, _, errors = await run(program("helm"), "template", "qwen", CHART, f"--set=shadow.enabled=true,{given}")
    assert status != 0
    assert advice in errors


@pytest.mark.parametrize(
    ("given", "size", "source"),
    [
        ({}, 2**30, {"emptyDir": {"sizeLimit": "1088Mi"}}),
        ({"maxBytes": 2**33}, 2**33, {"emptyDir": {"sizeLimit": "8256Mi"}}),
        ({"maxBytes": "5MiB", "volume": {"emptyDir": {}}}, 5 * 2**20, {"emptyDir": {}}),
    ],
)
async def test_each_pod_has_a_writable_file_for_its_trace(namespace, values, given, size, source):
    await install(namespace, "m", values(recordTrace={"enabled": True, **given}))
    await admit(namespace, await installed(namespace, "m", "deployment"))
    flags = dict(each.split("=", 1) for each in (await installed_picker(namespace, "m"))[0])
    file, pod = PurePosixPath(flags["--record-trace"]), await pod_of(namespace, "m")
    assert (file.name, flags["--record-trace-max-bytes"]) == ("m-kvpick-0.jsonl", str(size))
    assert {"name": "traces", "mountPath": str(file.parent)} in pod["containers"][0]["volumeMounts"]
    assert {"name": "traces", **source} in pod["volumes"]


async def test_kvpick_accepts_the_arguments(namespace):
    await install(namespace, "m", "--set=shadow.enabled=true,recordTrace.enabled=true,flags.access-log=true")
    settings = await settings_of(namespace, "m")
    assert (settings.shadow_port, settings.record_trace_max_bytes, settings.access_log) == (8090, 2**30, True)
