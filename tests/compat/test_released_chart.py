import json
from functools import reduce
from operator import getitem

import pytest
import yaml

from tests.compat.facts import assert_kept, shown, values
from tests.support import ROOT, program
from tests.support.command import run

CHART = ROOT / "charts/kvpick"
EVERYTHING = [
    *(f"{name}.create=true" for name in ("httpRoute", "serviceMonitor", "prometheusRule", "dashboard")),
    "httpRoute.parentRefs[0].name=gateway",
    "autoscaling.enabled=true",
    "networkPolicy.engineEventPorts={5557}",
]


def schema_facts(path, schema, root):
    yield path
    if reference := schema.get("$ref"):
        yield from schema_facts(path, reduce(getitem, reference.split("/")[1:], root), root)
    for each in schema.get("allOf", ()):
        yield from schema_facts(path, each, root)
    kinds = schema.get("type", [])
    yield from (f"{path}: {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
    yield from (f"{path} accepts {shown(choice)}" for choice in schema.get("enum", ()))
    for name, each in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            yield f"{path}.{name} is optional"
        yield from schema_facts(f"{path}.{name}", each, root)
    if "items" in schema:
        yield from schema_facts(f"{path}[]", schema["items"], root)


async def helm(*arguments):
    status, out, err = await run(program("helm"), *arguments)
    assert status == 0, err
    return list(filter(None, yaml.safe_load_all(out)))


def test_values():
    schema = json.loads((CHART / "values.schema.json").read_text())
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert_kept("chart-values", [*schema_facts("values", schema, schema), *values("values", defaults)])


@pytest.mark.parametrize("provider", ["none", "gke", "istio", "envoy", "standalone"])
async def test_rendered_objects(provider):
    facts = []
    for case, settings in (("by default", []), ("with everything", EVERYTHING)):
        flags = [f"--set={each}" for each in (f"provider={provider}", *settings)]
        for each in await helm("template", "qwen", CHART, "--kube-version=1.34.0", *flags):
            name = f"{case}: {each['apiVersion']} {each['kind']} {each['metadata']['name']}"
            facts.append(name)
            if each["kind"] == "Deployment":
                # An upgrade fails if a selector differs at all.
                facts.append(f"{name} selects {shown(each['spec']['selector'])}")
                # The Secret is rendered empty, and this container gives it the keys.
                for container in each["spec"]["template"]["spec"].get("initContainers", []):
                    if container["name"] == "fill-secret":
                        _, secret, *keys = container["args"]
                        facts += [f"{case}: v1 Secret {secret} has {key}" for key in keys]
            elif each["kind"] == "Service":
                facts += [f"{name} has port {port.get('name')} at {port['port']}" for port in each["spec"]["ports"]]
    assert_kept(f"chart-{provider}", facts)


async def test_the_prefix_index_resource():
    facts = []
    for crd in await helm("show", "crds", CHART):
        spec = crd["spec"]
        facts += values(crd["metadata"]["name"], {name: spec[name] for name in ("group", "scope", "names")})
        for version in filter(lambda each: each["served"], spec["versions"]):
            name = f"{spec['names']['kind']}/{version['name']}"
            facts += schema_facts(name, version["schema"]["openAPIV3Schema"], {})
            facts += [f"{name} has the subresource {each}" for each in version["subresources"]]
            facts += [
                f"{name} shows {each['name']}: {each['jsonPath']}" for each in version["additionalPrinterColumns"]
            ]
    assert_kept("prefixindex", facts)
