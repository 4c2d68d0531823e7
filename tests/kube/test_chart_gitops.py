"""The chart as platform teams use it: rendered by another tool, inside an umbrella chart, and upgraded for years."""

import asyncio
import base64
import dataclasses
import json
import shutil
import subprocess

import pytest

from benchmarks.released import RELEASE
from extproc.settings import Settings
from tests.support import ROOT, program
from tests.support.chart import CHART, fill_secret, install, installed, pod_of, rendered, settings_of
from tests.support.command import run

KINDS = "deployments,services,secrets,serviceaccounts,roles,rolebindings,networkpolicies,poddisruptionbudgets"
KINDS += ",inferencepools,prefixindexes"
ROUTE = {"create": True, "parentRefs": [{"name": "gateway"}]}


async def objects(namespace, release, kinds=KINDS):
    listing = await namespace.get(kinds, f"--selector=app.kubernetes.io/instance={release}")
    return {(each["kind"], each["metadata"]["name"]): each for each in listing["items"]}


async def secret_of(namespace, release):
    """The chart's Secret, once a pod of the release has started."""
    await fill_secret(namespace, await pod_of(namespace, release))
    return (await installed(namespace, release, "secret"))["data"]


@pytest.fixture
def released_chart(tmp_path):
    archive = subprocess.check_output(["git", "archive", RELEASE, "charts/kvpick"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    return tmp_path / "charts/kvpick"


def test_the_chart_knows_every_flag_and_no_other():
    flags = sorted(field.name.replace("_", "-") for field in dataclasses.fields(Settings))
    assert (CHART / "files/flags.txt").read_text().split() == flags


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Settings) if not field.repr])
async def test_no_secret_can_be_given_as_a_flag(name):
    flag = f"flags.{name.replace('_', '-')}"
    status, out, errors = await run(program("helm"), "template", "m", CHART, f"--set={flag}=hunter2")
    assert status != 0
    assert flag in errors
    assert "hunter2" not in out + errors


async def test_a_password_may_be_a_reference_to_the_environment():
    (deployment,) = (await rendered("redis.enabled=false,flags.redis-password=$(OWN)"))["Deployment"]
    assert "--redis-password=$(OWN)" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]


async def test_two_renders_are_the_same_and_applying_one_again_keeps_the_secret(namespace):
    first, second = [await namespace.helm("template", "m", CHART, "--include-crds") for _ in range(2)]
    assert first == second
    namespace.cluster.install(CHART / "crds")
    await namespace.kubectl("apply", "-f", "-", stdin=first.encode())
    before = await secret_of(namespace, "m")
    for how in [], ["--server-side", "--force-conflicts"]:
        await namespace.kubectl("apply", *how, "-f", "-", stdin=second.encode())
        assert (await installed(namespace, "m", "secret"))["data"] == before


async def test_pods_that_start_together_agree_on_random_secrets_that_helm_never_changes(namespace):
    await install(namespace, "m")
    first, *others = await asyncio.gather(*(secret_of(namespace, "m") for _ in range(3)))
    assert others == [first, first]
    assert {key: len(base64.b64decode(value)) for key, value in first.items()} == {"index-secret": 64, "password": 64}

    await install(namespace, "m", "--set=replicas=3")
    assert first["password"] not in await namespace.helm("get", "manifest", "m")
    await namespace.helm("rollback", "m", "1")
    assert (await installed(namespace, "m", "secret"))["data"] == first

    await namespace.helm("uninstall", "m")
    await install(namespace, "m")
    assert len({*first.values(), *(await secret_of(namespace, "m")).values()}) == 4


async def test_the_picker_may_read_no_other_secret(namespace):
    await install(namespace, "m")
    account = f"--as=system:serviceaccount:{namespace.name}:m-kvpick"
    for question, answer in ("get secret/m-kvpick", "yes"), ("get secret/other", "no"), ("list secrets", "no"):
        assert (await namespace.call("kubectl", "auth", "can-i", *question.split(), account))[1].strip() == answer


@pytest.mark.usefixtures("vendor_kinds")
@pytest.mark.parametrize(("provider", "reuse"), [("istio", False), ("standalone", True), ("envoy", True)])
async def test_the_released_chart_upgrades_in_place(namespace, values, released_chart, provider, reuse):
    given = values(provider=provider, httpRoute=ROUTE, serviceMonitor={"create": True}, flags={"hold": True})
    kinds = f"{KINDS},configmaps,httproutes,destinationrules,servicemonitors"
    await namespace.helm("install", "qwen", released_chart, given)
    before = await objects(namespace, "qwen", kinds)
    for _ in range(2):
        await namespace.helm("upgrade", "qwen", CHART, "--reuse-values" if reuse else given)
        after = await objects(namespace, "qwen", kinds)
        assert {key: each["metadata"]["uid"] for key, each in after.items()} == {
            key: each["metadata"]["uid"] for key, each in before.items()
        }
        assert await secret_of(namespace, "qwen") == before["Secret", "qwen-kvpick"]["data"]
    for key in ("Service", "qwen-kvpick"), ("InferencePool", "qwen"), ("Deployment", "qwen-kvpick-redis"):
        assert after[key]["spec"] == before[key]["spec"]
    settings = await settings_of(namespace, "qwen")
    assert (settings.pool_name, settings.prefix_index, settings.hold) == ("qwen", "qwen-kvpick", True)

    await install(namespace, "qwen", given, "--set=pools[0].name=qwen,pools[1].name=phi,pools[1].models={phi}")
    pool, old = await namespace.get("inferencepool", "qwen"), before["InferencePool", "qwen"]
    assert (pool["metadata"]["uid"], pool["spec"]) == (old["metadata"]["uid"], old["spec"])
    assert await secret_of(namespace, "qwen") == before["Secret", "qwen-kvpick"]["data"]


async def test_two_aliases_in_an_umbrella_chart_share_no_name_and_no_pod(namespace, values, tmp_path):
    umbrella = tmp_path / "umbrella"
    shutil.copytree(CHART, umbrella / "charts/kvpick")
    aliases = "chat", "Code_2", "named", "unused"
    needs = [{"name": "kvpick", "version": "*", "alias": each, "condition": f"{each}.enabled"} for each in aliases]
    chart = {"apiVersion": "v2", "name": "umbrella", "version": "1.0.0", "dependencies": needs}
    (umbrella / "Chart.yaml").write_text(json.dumps(chart))
    given = {"global": {"team": "ml"}, "chat": {"enabled": True}, "unused": {"enabled": False}}
    given["named"] = {"nameOverride": "short", "fullnameOverride": "picker"}
    await namespace.helm("install", "chat", umbrella, values(**given))
    await install(namespace, "alone")

    made = await objects(namespace, "chat")
    assert len(made) == 3 * len(await objects(namespace, "alone"))
    assert {("Deployment", "chat-chat"), ("Deployment", "picker"), ("InferencePool", "chat-chat")} < made.keys()
    pods = [each["spec"]["template"]["metadata"]["labels"] for (kind, _), each in made.items() if kind == "Deployment"]
    selectors = [each["spec"]["selector"] for (kind, _), each in made.items() if kind == "Service"]
    assert [sum(selector.items() <= labels.items() for labels in pods) for selector in selectors] == [1] * 6


@pytest.mark.usefixtures("vendor_kinds")
async def test_the_usual_values_reach_their_objects(namespace, values):
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 900}}
    restricted = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    note = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "{{ .Release.Name }}-map"}}
    given = values(
        commonLabels={"team": "ml", "app.kubernetes.io/name": "ignored"},
        serviceAccount={"name": "router", "annotations": {"example.com/role": "reader"}},
        podSecurityContext={"fsGroup": 7},
        initContainers=[{"name": "fetch", "image": "fetcher", "securityContext": restricted}],
        extraObjects=[note, "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ .Release.Name }}-text}"],
        autoscaling={"enabled": True, "behavior": behavior},
        serviceMonitor={"create": True, "interval": "15s"},
        tokenizer={"hubName": "org/model", "revision": "v2"},
    )
    await install(namespace, "m", given)
    for (kind, _), each in (await objects(namespace, "m", f"{KINDS},hpa,servicemonitors")).items():
        labels = (each["spec"]["template"] if kind == "Deployment" else each)["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("ml", "kvpick")
    pod = await pod_of(namespace, "m")
    assert (pod["securityContext"]["fsGroup"], pod["securityContext"]["runAsNonRoot"]) == (7, True)
    assert [each["name"] for each in pod["initContainers"]] == ["fill-secret", "fetch"]
    account = await namespace.get("serviceaccount", pod["serviceAccountName"])
    assert (account["metadata"]["name"], account["metadata"]["annotations"]["example.com/role"]) == ("router", "reader")
    assert await secret_of(namespace, "m")
    await namespace.get("configmaps", "m-map", "m-text")
    scale_down = (await installed(namespace, "m", "hpa"))["spec"]["behavior"]["scaleDown"]
    assert scale_down["stabilizationWindowSeconds"] == 900
    assert (await installed(namespace, "m", "servicemonitor"))["spec"]["endpoints"][0]["interval"] == "15s"
    assert (await settings_of(namespace, "m")).tokenizer_revision == "v2"

    own = await rendered("serviceAccount.create=false,serviceAccount.name=own")
    assert (own["ServiceAccount"], own["RoleBinding"][0]["subjects"][0]["name"]) == ([], "own")
