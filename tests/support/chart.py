"""The Helm chart, installed for real, and its picker as a kubelet would start it."""

import base64
import contextlib
import json
import re
import sys
from collections import defaultdict

import yaml

from extproc.cli import cli
from extproc.cli.serve import serve, to_settings
from extproc.gateway.envoy_config import picking_config
from tests.support import ROOT, free_port, program, until
from tests.support.command import run
from tests.support.rig import Client, processor_of

CHART = ROOT / "charts/kvpick"


async def rendered(*values):
    """The objects of the release qwen in the namespace models, as a list for each kind. Takes values as --set does."""
    flags = [f"--set={each}" for each in values]
    status, out, errors = await run(program("helm"), "template", "qwen", CHART, "--namespace=models", *flags)
    assert status == 0, errors
    objects = defaultdict(list)
    for each in filter(None, yaml.safe_load_all(out)):
        objects[each["kind"]].append(each)
    return objects


async def install(namespace, release, *helm_flags):
    """Install the release, or upgrade it. Returns Helm's output, which ends with the chart's notes."""
    return await namespace.helm("upgrade", "--install", release, CHART, *helm_flags)


async def installed(namespace, release, kind, component="picker"):
    """The release's one object of this kind."""
    labels = f"app.kubernetes.io/instance={release},app.kubernetes.io/component={component}"
    (found,) = (await namespace.get(kind, f"--selector={labels}"))["items"]
    return found


async def installed_picker(namespace, release):
    """The picker's arguments after `serve`, its environment and the name of its service account."""
    (command, *args), env, account = await installed_container(namespace, release, "picker")
    assert command == "serve"
    return args, env, account


async def settings_of(namespace, release):
    _, *args = (await installed_container(namespace, release, "picker", secrets=False))[0]
    # click keeps the help option of a command's first context, so this one has the settings of the real command.
    settings = to_settings(serve.make_context("serve", args, **cli.context_settings).params)
    settings.validate()
    return settings


async def pod_of(namespace, release):
    return (await installed(namespace, release, "deployment"))["spec"]["template"]["spec"]


async def fill_secret(namespace, pod):
    """Run the pod's init container that fills the chart's Secret, if it has one, with the pod's own permissions."""
    for container in pod.get("initContainers", []):
        if container["name"] == "fill-secret":
            arguments = [_expand(each, {}) for each in container["command"][1:] + container["args"]]
            env = {"KUBECONFIG": await namespace.credentials(pod["serviceAccountName"])}
            assert await run(sys.executable, *arguments, env=env) == (0, "", "")


async def installed_container(namespace, release, component, secrets=True):
    deployment = await installed(namespace, release, "deployment", component)
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    if secrets:
        await fill_secret(namespace, pod)
    fields = {
        "metadata.name": deployment["metadata"]["name"] + "-0",
        "metadata.namespace": namespace.name,
        "spec.serviceAccountName": pod.get("serviceAccountName"),
        "status.podIP": "127.0.0.1",
    }
    env = {}
    for variable in container.get("env", []):
        match variable.get("valueFrom"):
            case None:
                value = _expand(variable.get("value", ""), env)
            case {"fieldRef": {"fieldPath": path}}:
                value = fields[path]
            case {"secretKeyRef": _} if not secrets:
                continue
            case {"secretKeyRef": {"name": name, "key": key}}:
                value = base64.b64decode((await namespace.get("secret", name))["data"][key]).decode()
            case source:
                raise NotImplementedError(source)
        env[variable["name"]] = value
    return [_expand(each, env) for each in container["args"]], env, pod.get("serviceAccountName")


def _expand(text, env):
    """`$(NAME)` is replaced if NAME is defined, and `$$` is one dollar sign."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]), text)


async def admit(namespace, deployment):
    """Pod Security only warns about a Deployment. It is a Pod that gets refused."""
    template = deployment["spec"]["template"]
    pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "trial"}}
    await namespace.kubectl("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod).encode())


async def sidecar(namespace, rig, picker_port, *helm_flags, edit=None):
    """Runs the installed configuration, its addresses moved. Returns its front, the preStop command and its admin."""
    await install(namespace, "m", "--set=provider=standalone", *helm_flags)
    config = yaml.safe_load((await installed(namespace, "m", "configmap", "proxy"))["data"]["envoy.yaml"])
    moved = {8080: free_port(), 9901: free_port(), 9002: picker_port, 9004: picker_port}

    def move(part):
        if "port_value" in part:
            part |= {"address": "127.0.0.1", "port_value": moved[part["port_value"]]}
        return part

    config = json.loads(json.dumps(config), object_hook=move)
    assert processor_of(config)[1] == processor_of(picking_config("", 0, [], True))[1]
    if edit:
        edit(config)
    pod = await pod_of(namespace, "m")
    assert pod["initContainers"][-1]["restartPolicy"] == "Always"
    _, *script = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    hook = [sys.executable, *(each.replace("9901", str(moved[9901])) for each in script)]
    front, admin = await rig.envoy(config, moved[8080]), Client(rig.session, f"127.0.0.1:{moved[9901]}")

    async def listening():
        with contextlib.suppress(OSError):
            return (await admin.send("/ready")).status == 200

    await until(listening)
    return front, hook, admin
