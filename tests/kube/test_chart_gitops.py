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


async def apply_render(namespace, release, *how):
    namespace.cluster.install(CHART / "crds")
    await namespace.kubectl("apply", *how, "-f", "-", stdin=(await namespace.helm("template", release, CHART)).encode())


async def picker_may(namespace, question):
    account = f"--as=system:serviceaccount:{namespace.name}:m-kvpick"
    _, answer, _ = await namespace.call("kubectl", "auth", "can-i", *question.split(), account)
    return {"yes": True, "no": False}[answer.strip()]


def umbrella_of(folder, chart, *aliases):
    shutil.copytree(chart, folder / "charts/kvpick")
    needs = [{"name": "kvpick", "version": "*", "alias": each, "condition": f"{each}.enabled"} for each in aliases]
    umbrella = {"apiVersion": "v2", "name": "umbrella", "version": "1.0.0", "dependencies": needs}
    (folder / "Chart.yaml").write_text(json.dumps(umbrella))
    return folder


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


async def test_pods_that_start_together_agree_on_random_secrets(namespace):
    await apply_render(namespace, "m")
    first, *others = await asyncio.gather(*(secret_of(namespace, "m") for _ in range(3)))
    assert others == [first, first]
    assert {key: len(base64.b64decode(value)) for key, value in first.items()} == {"index-secret": 64, "password": 64}
    answers = [
        await picker_may(namespace, each) for each in ("get secret/m-kvpick", "get secret/other", "list secrets")
    ]
    assert answers == [True, False, False]


async def test_with_a_cluster_helm_generates_the_secrets_and_the_pods_cannot_touch_them(namespace):
    await install(namespace, "m")
    first = (await installed(namespace, "m", "secret"))["data"]
    assert "initContainers" not in await pod_of(namespace, "m")
    assert not await picker_may(namespace, "get secret/m-kvpick")
    assert not await picker_may(namespace, "patch secret/m-kvpick")

    await install(namespace, "m", "--set=replicas=3")
    assert await secret_of(namespace, "m") == first
    await namespace.helm("rollback", "m", "1")
    assert await secret_of(namespace, "m") == first

    await namespace.helm("uninstall", "m")
    await install(namespace, "m")
    assert len({*first.values(), *(await secret_of(namespace, "m")).values()}) == 4


async def test_the_secrets_survive_a_move_from_helm_to_renders(namespace):
    await install(namespace, "m")
    before = await secret_of(namespace, "m")
    for how in [], ["--server-side", "--force-conflicts"]:
        await apply_render(namespace, "m", *how)
        assert (await pod_of(namespace, "m"))["initContainers"][0]["name"] == "fill-secret"
        assert await secret_of(namespace, "m") == before


async def test_the_secrets_survive_a_move_from_renders_to_helm(namespace):
    await apply_render(namespace, "m")
    before = await secret_of(namespace, "m")
    for _ in range(2):
        await install(namespace, "m", "--take-ownership", "--force-conflicts")
        assert await secret_of(namespace, "m") == before
    assert not await picker_may(namespace, "patch secret/m-kvpick")

    removal = [{"op": "remove", "path": "/spec/template/spec/initContainers"}]
    await namespace.kubectl("patch", "deployment", "m-kvpick", "--type=json", "-p", json.dumps(removal))
    await install(namespace, "m")
    assert "initContainers" not in await pod_of(namespace, "m")
    assert not await picker_may(namespace, "get secret/m-kvpick")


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


async def test_an_alias_of_the_released_chart_keeps_its_objects_when_another_joins(namespace, released_chart, tmp_path):
    old = umbrella_of(tmp_path / "old", released_chart, "chat")
    await namespace.helm("install", "m", old)
    before = await objects(namespace, "m")
    one, two = umbrella_of(tmp_path / "one", CHART, "chat"), umbrella_of(tmp_path / "two", CHART, "batch", "chat")

    status, _, errors = await namespace.call("helm", "upgrade", "m", two)
    assert status != 0
    assert "set nameOverride of the one that is new" in errors

    for umbrella, copies in (one, 1), (two, 2), (two, 2):
        await namespace.helm("upgrade", "m", umbrella)
        after = await objects(namespace, "m")
        assert len(after) == copies * len(before)
        for key, each in before.items():
            assert after[key]["metadata"]["uid"] == each["metadata"]["uid"]
            assert after[key].get("data") == each.get("data")
            assert after[key].get("spec", {}).get("selector") == each.get("spec", {}).get("selector")
    assert after["Service", "m-kvpick"]["metadata"]["annotations"]["kvpick.dev/alias"] == "chat"
    assert after["InferencePool", "m-batch"]["spec"]["endpointPickerRef"]["name"] == "m-batch"


async def test_an_alias_does_not_take_the_names_of_a_dependency_without_one(namespace, tmp_path):
    await namespace.helm("install", "m", umbrella_of(tmp_path / "one", CHART, "kvpick"))
    await namespace.helm("upgrade", "m", umbrella_of(tmp_path / "two", CHART, "kvpick", "batch"))
    assert (await objects(namespace, "m", "inferencepools")).keys() == {("InferencePool", n) for n in ("m", "m-batch")}


async def test_two_aliases_in_an_umbrella_chart_share_no_name_and_no_pod(namespace, values, tmp_path):
    umbrella = umbrella_of(tmp_path / "umbrella", CHART, "chat", "Code_2", "named", "unused")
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
    assert [each["name"] for each in pod["initContainers"]] == ["fetch"]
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
