"""Under Kubernetes, names in Redis carry the pool and the pod, and there are two more checks."""

import json

from aiohttp import web

from tests.compat.facts import assert_kept
from tests.compat.sealing import SECRET, unseal
from tests.support import free_port, until
from tests.support.command import serve
from tests.support.rig import COMPLETIONS, completion
from tests.support.scripted import ScriptedEngine


async def start_api(rig, folder, engine):
    """A stand-in that lists one pool with one pod and forbids all else, since a real server is slow to start."""
    labels = {"app": "qwen"}
    pool = {
        "metadata": {"name": "qwen"},
        "spec": {"selector": {"matchLabels": labels}, "targetPorts": [{"number": engine.port}]},
    }
    pod = {
        "metadata": {"name": "qwen-0", "uid": "the-pod-uid", "resourceVersion": "1", "labels": labels},
        "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
    }

    async def answer(request):
        item = {"inferencepools": pool, "pods": pod}.get(request.path.rpartition("/")[2])
        if not item or "watch" in request.query:
            return web.json_response({}, status=403)
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": [item]})

    port = free_port()
    runner = web.ServerRunner(web.Server(answer), shutdown_timeout=0.1)
    await runner.setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", port).start()
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "test", "user": {}}],
    }
    path = folder / "kubeconfig"
    path.write_text(json.dumps(config))
    return str(path)


async def test_names_under_kubernetes(rig, redis, tmp_path):
    engine = await rig.enter_async_context(ScriptedEngine())
    subscription = redis.client.pubsub(ignore_subscribe_messages=True)
    rig.push_async_callback(subscription.aclose)
    await subscription.psubscribe("*")
    flags = ["--pool-name=qwen", "--pool-namespace=team", "--prefix-index=qwen", f"--index-secret={SECRET}"]
    flags.append(f"--kv-events-port={engine.spec().rpartition('=')[2]}")
    picker = await serve(rig, *flags, env=redis.env | {"KUBECONFIG": await start_api(rig, tmp_path, engine)})
    await picker.ready()

    async def sharing():
        return any(check["name"] == "redis" and check["ok"] for check in (await picker.state())["checks"])

    await until(sharing)
    await (await rig.front(picker)).send(COMPLETIONS, completion([1]))

    async def booking():
        if message := await subscription.get_message(timeout=0.1):
            channel = message["channel"].decode()
            began = unseal(message["data"], channel).get("began")
            return began and [f"the channel is {channel}", f"a booking has the uid {began[0]['uid']}"]
        return None

    async def checked():
        return {"status", "policies"} <= {check["name"] for check in (await picker.state())["checks"]}

    facts = await until(booking)
    facts += [f"the key is {key.decode().replace(engine.address, 'ADDRESS')}" for key in await until(redis.client.keys)]
    assert_kept("redis-kubernetes", facts)
    await until(checked)
