"""A replica's start while some lists fail. A stand-in serves them, since a real API server does not fail on demand."""

import json
from collections import Counter

import pytest
from aiohttp import web

from tests.support import free_port, until
from tests.support.command import serve
from tests.support.rig import CHAT, chat

LABELS = {"app": "m"}


class StandInApi:
    """Lists one pool, one pod and one rewrite, and forbids all else. `errors` has the status for a failing plural."""

    def __init__(self, engine, errors):
        self.errors, self.lists, self.port = errors, Counter(), free_port()
        pool = {"selector": {"matchLabels": LABELS}, "targetPorts": [{"number": engine.port}]}
        running = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
        rewrite = {"poolRef": {"name": "m"}, "rules": [{"targets": [{"modelRewrite": "demo"}]}]}
        metadata = {"name": "m", "uid": "m", "resourceVersion": "1", "labels": LABELS, "creationTimestamp": "2026"}
        self.items = {
            "inferencepools": [{"metadata": metadata, "spec": pool}],
            "pods": [{"metadata": metadata, "status": running}],
            "inferenceobjectives": [],
            "inferencemodelrewrites": [{"metadata": metadata, "spec": rewrite}],
        }

    async def answer(self, request):
        plural = request.path.rpartition("/")[2]
        self.lists[plural] += 1
        if plural in self.errors or plural not in self.items:
            return web.json_response({}, status=self.errors.get(plural, 403))
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": self.items[plural]})

    async def picker(self, rig, folder):
        runner = web.ServerRunner(web.Server(self.answer), shutdown_timeout=0.1)
        await runner.setup()
        rig.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", self.port).start()
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.port}"}}],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        return await serve(rig, "--pool-name=m", "--resync-interval=100ms", env={"KUBECONFIG": f"{folder}/kubeconfig"})


@pytest.mark.parametrize(("plural", "status"), [("inferenceobjectives", 429), ("inferencemodelrewrites", 503)])
async def test_a_replica_is_not_ready_until_it_has_read_the_policies(rig, tmp_path, plural, status):
    (engine,) = await rig.engines(1)
    api = StandInApi(engine, {plural: status})
    picker = await api.picker(rig, tmp_path)
    await until(lambda: api.lists[plural] >= 3)
    assert not (await picker.state())["ready"]
    assert f"answered {status}" in (await picker.failing())["membership"]

    api.errors.clear()
    await picker.ready()
    assert (await picker.explain(CHAT, chat("Hi", model="alias")))["model"] == "demo"

    # Once it is ready, the same error costs it neither its readiness, nor its rewrites, nor changes to the pool.
    api.errors[plural] = status
    failed = api.lists[plural]
    await until(lambda: api.lists[plural] >= failed + 2)
    assert (await picker.explain(CHAT, chat("Hi", model="alias")))["model"] == "demo"
    api.items["pods"] = []

    async def emptied():
        return not await picker.endpoints()

    await until(emptied)
    assert (await picker.state())["ready"]


async def test_a_missing_permission_or_crd_does_not_hold_up_readiness(rig, tmp_path):
    (engine,) = await rig.engines(1)
    picker = await StandInApi(engine, {"inferenceobjectives": 403, "inferencemodelrewrites": 404}).picker(rig, tmp_path)
    await picker.ready()
    assert list(await picker.endpoints()) == [engine.address]
