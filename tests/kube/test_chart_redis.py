"""The chart's Redis and Secrets."""

import asyncio

import yaml

from tests.support import free_port, program, until
from tests.support.chart import CHART, install, installed_container, installed_picker
from tests.support.command import run, serve


async def test_two_replicas_meet_through_the_bundled_server_and_its_secrets_survive_an_upgrade(
    rig, namespace, tmp_path
):
    await install(namespace, "r")
    args, env, account = await installed_picker(namespace, "r")
    await install(namespace, "r", "--set=replicas=3")
    assert (await installed_picker(namespace, "r"))[1] == env
    assert (
        env["KVPICK_REDIS_URL"]
        == f"redis://{(await namespace.get('service', 'r-kvpick-redis'))['metadata']['name']}:6379"
    )

    port, (server_args, _, _) = free_port(), await installed_container(namespace, "r", "redis")
    command = [program("valkey-server"), *server_args, "--bind", "127.0.0.1", "--port", str(port)]
    server = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stdout=asyncio.subprocess.DEVNULL)
    rig.push_async_callback(server.wait)
    rig.callback(server.kill)
    env |= {"KVPICK_REDIS_URL": f"redis://127.0.0.1:{port}", "KUBECONFIG": await namespace.credentials(account)}
    wrong = env | {"KVPICK_REDIS_PASSWORD": "wrong"}
    first, _, outsider = await asyncio.gather(*(serve(rig, *args, env=each) for each in (env, env, wrong)))

    async def settled():
        refused = "password" in (await outsider.failing()).get("redis", "")
        return refused and (await first.state())["replicas"] == 2

    await until(settled)


async def test_existing_secrets_and_an_external_url_replace_what_is_bundled(namespace):
    await namespace.kubectl(
        "create", "secret", "generic", "own", "--from-literal=a=sixteen characters!", "--from-literal=b=pw"
    )
    secrets = "indexSecret.name=own,indexSecret.key=a,redis.passwordSecret.name=own,redis.passwordSecret.key=b"
    await install(namespace, "r", f"--set={secrets},redis.url=rediss://redis.example.com/2")
    _, env, _ = await installed_picker(namespace, "r")
    names = ("KVPICK_INDEX_SECRET", "KVPICK_REDIS_PASSWORD", "KVPICK_REDIS_URL")
    assert [env[name] for name in names] == ["sixteen characters!", "pw", "rediss://redis.example.com/2"]
    made = await namespace.get("secrets,deployments", "--selector=app.kubernetes.io/instance=r")
    assert [(each["kind"], each["metadata"]["name"]) for each in made["items"]] == [("Deployment", "r-kvpick")]

    await install(namespace, "r", "--set=redis.enabled=false")
    assert not set(names) & (await installed_picker(namespace, "r"))[1].keys()


async def test_by_default_only_the_pickers_may_reach_the_bundled_server():
    status, out, errors = await run(program("helm"), "template", "r", CHART)
    assert status == 0, errors
    specs = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in yaml.safe_load_all(out) if each}
    policy = specs["NetworkPolicy", "r-kvpick-redis"]
    picker, server = (specs["Deployment", name]["selector"] for name in ("r-kvpick", "r-kvpick-redis"))
    assert policy["podSelector"] == server != picker
    assert policy["ingress"] == [{"ports": [{"port": 6379}], "from": [{"podSelector": picker}]}]
