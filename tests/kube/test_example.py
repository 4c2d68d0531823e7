"""examples/three-models.yaml, from `helm install` to routed requests. The test starts what a kubelet would."""

import dataclasses
import re
import sys

from extproc.sim import Engine
from extproc.sim.__main__ import parse_flags
from tests.support import ROOT, free_port, until
from tests.support.chart import admit, install, installed_picker, sidecar
from tests.support.command import serve
from tests.support.rig import CHAT, chat, text


async def start_engines(rig, namespace, pool, subnet, monkeypatch):
    deployment = await namespace.get("deployment", pool)
    await admit(namespace, deployment)
    template = deployment["spec"]["template"]
    monkeypatch.setattr(sys, "argv", ["sim", *template["spec"]["containers"][0]["args"]])
    config, _ = parse_flags()
    engines = []
    for number in range(deployment["spec"]["replicas"]):
        moved = dataclasses.replace(config, host=f"127.0.{subnet}.{number + 1}", events_port=0, replay_port=0)
        engines.append(await rig.enter_async_context(Engine(moved)))
        await namespace.pod(f"{pool}-{number}", moved.host, labels=template["metadata"]["labels"])
    return engines


async def test_three_models_are_each_routed_to_their_own_cache(rig, namespace, monkeypatch):
    port = free_port()
    given = f"--values={ROOT}/examples/three-models.yaml", f"--set=redis.enabled=false,pool.targetPorts={{{port}}}"
    await install(namespace, "m", *given)
    pools = {}
    for subnet, pool in enumerate(("smol", "olmo", "granite"), 1):
        pools[pool] = await start_engines(rig, namespace, pool, subnet, monkeypatch)

    arguments, env, account = await installed_picker(namespace, "m")
    front_port = free_port()
    arguments = [re.sub(r"^(--pool=.*=)\d+$", lambda found: f"{found[1]}{free_port()}", each) for each in arguments]
    arguments[arguments.index("--front-port=9004")] = f"--front-port={front_port}"
    del env["HF_HOME"]  # It is a path inside the container.
    picker = await serve(rig, *arguments, env=env | {"KUBECONFIG": await namespace.credentials(account)})
    await picker.ready()
    front, _, _ = await sidecar(namespace, rig, front_port, *given)

    async def tokenized_in_process(pool, model):
        await front.send(CHAT, chat(text(20), model=model))
        series = (await picker.send("/metrics")).body.decode().splitlines()
        own = [each for each in series if each.startswith("kvpick_requests_total") and f'pool="{pool}"' in each]
        return any('"local"' in each and float(each.split()[-1]) for each in own)

    for pool, engines in pools.items():
        model = engines[0].config.model
        await until(lambda pool=pool, model=model: tokenized_in_process(pool, model), 90)
        for engine in engines:
            await engine.wait_for_subscribers()
            opening = text(300)
            await rig.direct(engine).send(CHAT, chat(opening, model=model))
            await picker.of(pool).settled(engine)
            reply = await front.send(CHAT, chat(opening, "Yes.", text(20), model=model))
            assert (reply.status, reply.engine) == (200, engine.address)
            assert reply.cached > 250

    listed = {each["id"] for each in (await front.send("/v1/models")).json["data"]}
    assert listed == {engines[0].config.model for engines in pools.values()}

    async def reported():
        indexes = (await namespace.get("prefixindexes"))["items"]
        return {each["spec"]["poolRef"]["name"] for each in indexes if each.get("status")} == pools.keys()

    await until(reported, 60)
