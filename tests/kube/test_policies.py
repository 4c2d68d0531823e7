"""Objectives, rewrites and role labels, against a real API server."""

import json
from collections import Counter

import pytest

from tests.support import ROOT, until
from tests.support.kube import LABELS
from tests.support.rig import CHAT, COMPLETIONS, chat, completion, text
from tests.support.site import POOL

OLD_GROUP = "inference.networking.x-k8s.io"


async def install_crds(namespace, group):
    for name in ("inferenceobjective", "inferencemodelrewrite"):
        crd = (ROOT / f"crds/{name}.yaml").read_text().replace("llm-d.ai", group)
        crd = crd.replace("metadata:\n", "metadata:\n  annotations: {api-approved.kubernetes.io: unapproved}\n", 1)
        await namespace.kubectl("apply", "-f", "-", stdin=crd.encode())
    await namespace.kubectl("wait", "--for=condition=Established", "crd", "--all")


@pytest.mark.parametrize("group", ["llm-d.ai", OLD_GROUP])
async def test_objectives_and_rewrites_are_followed_even_when_their_crds_come_later(rig, namespace, site, group):
    def resource(kind, name, pool=POOL, **spec):
        spec["poolRef"] = {"name": pool}
        return {"apiVersion": f"{group}/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec}

    def rule(*targets, model=None):
        matches = {"matches": [{"model": {"value": model}}]} if model else {}
        return {**matches, "targets": [{"modelRewrite": name, "weight": weight} for name, weight in targets]}

    engine = await site.pod("a", "127.0.0.2", adapters=("v1", "v2"), num_blocks=128)
    picker = await site.picker("--resync-interval=1s")
    front = await rig.front(picker)
    await picker.listening(engine)
    await install_crds(namespace, group)
    await namespace.apply(
        resource("InferenceObjective", "batch", priority=-5),
        resource("InferenceObjective", "foreign", pool="other", priority=-5),
        resource("InferenceModelRewrite", "a-catch-all", rules=[rule(("demo", 1))]),
        resource("InferenceModelRewrite", "canary", rules=[rule(("v1", 3), ("v2", 1), model="poet")]),
    )

    async def seen(objective, model):
        reply = await picker.explain(
            CHAT, chat("Hi", model=model), headers={"x-gateway-inference-objective": objective}
        )
        return reply["priority"], reply["model"]

    async def followed():
        return await seen("batch", "poet") in [(-5, "v1"), (-5, "v2")]

    await until(followed)
    assert await seen("foreign", "anything") == (0, "demo")
    for _ in range(200):
        assert (await front.send(CHAT, chat("Hi", model="poet", max_tokens=1))).json["model"] == "poet"
    served = Counter(json.loads(request.body)["model"] for request in engine.requests)
    assert served.keys() == {"v1", "v2"}
    assert 20 < served["v2"] < 85

    engine.gate.clear()
    async with front.open(COMPLETIONS, completion([9] * 2000, stream=True)):
        assert (await front.send(CHAT, chat("Hi"), headers={"x-llm-d-inference-objective": "batch"})).status == 429
    await namespace.kubectl("delete", f"inferenceobjectives.{group},inferencemodelrewrites.{group}", "--all")

    async def gone():
        return await seen("batch", "poet") == (0, "poet")

    await until(gone)
    assert "membership" not in await picker.failing()


async def test_mixed_weights_and_the_pools_group_mean_what_they_do_in_llm_d(namespace, site):
    def rewrite(name, *targets, **pool_ref):
        rule = {"matches": [{"model": {"value": name}}]} | ({"targets": targets} if targets else {})
        return resource("InferenceModelRewrite", name, poolRef={"name": POOL, **pool_ref}, rules=[rule])

    def resource(kind, name, **spec):
        return {"apiVersion": "llm-d.ai/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec}

    a, b, c = ({"modelRewrite": name} for name in "abc")
    await install_crds(namespace, "llm-d.ai")
    await namespace.apply(
        rewrite("mixed", a, b | {"weight": 1}, c),
        rewrite("even", a, b),
        rewrite("no-targets"),
        rewrite("no-name", {"modelRewrite": ""}),
        rewrite("foreign", a, group=OLD_GROUP),
        resource("InferenceObjective", "batch", priority=-5, poolRef={"name": POOL, "group": OLD_GROUP}),
    )
    await site.pod("a", "127.0.0.2", adapters=("a", "b", "c", "no-targets", "no-name", "foreign"))
    picker = await site.picker()
    await picker.ready()

    async def targets(model):
        return {(await picker.explain(CHAT, chat("Hi", model=model)))["model"] for _ in range(40)}

    assert await targets("mixed") == {"b"}
    assert await targets("even") == {"a", "b"}
    for unchanged in "no-targets", "no-name", "foreign":
        assert await targets(unchanged) == {unchanged}
    assert (await picker.explain(CHAT, chat("Hi"), headers={"x-llm-d-inference-objective": "batch"}))["priority"] == 0
    (check,) = [each for each in (await picker.state())["checks"] if each["name"] == "policies"]
    assert check["ok"]
    assert "poolRef.group is not inference.networking.k8s.io: foreign" in check["detail"]


async def test_role_labels_split_prefill_from_decode(rig, namespace, site):
    engines = {}
    for number, role in enumerate(["prefill", "decode", "encode"], 2):
        engines[role] = await site.engine(f"127.0.0.{number}")
        await namespace.pod(role, f"127.0.0.{number}", LABELS | {"llm-d.ai/role": role})
    picker = await site.picker(f"--tokenizer={rig.model}")
    await picker.listening(*engines.values())
    front = await rig.front(picker)
    for _ in range(3):
        assert (await front.send(CHAT, chat(text(600)))).engine == engines["decode"].address
        assert engines["decode"].requests[-1].headers["x-prefiller-host-port"] == engines["prefill"].address
