"""Three InferencePools through one deployment of two replicas, with a real API server, Envoy and Redis."""

import json

from tests.support import RECORDINGS, SMOL, free_port, until
from tests.support.command import serve
from tests.support.redis import start_redis
from tests.support.rig import CHAT, chat, text


async def test_three_pools_with_different_tokenizers_are_each_routed_to_their_own_cache(rig, namespace, tmp_path):
    models = {"demo": rig.model, "smol": SMOL, "tiny": str(RECORDINGS / "tiny-bos")}
    engines = {}
    for number, (name, model) in enumerate(models.items(), 1):
        port = free_port()
        hosts = [f"127.0.{number}.{last}" for last in (2, 3)]
        engines[name] = [(await rig.engines(1, model=model, host=host, port=port))[0] for host in hosts]
        await namespace.pool(name, port, labels={"app": name})
        for host in hosts:
            await namespace.pod(f"{name}-{host[-1]}", host, labels={"app": name})
    redis = await start_redis(rig, tmp_path)
    flags = [f"--pool-namespace={namespace.name}", "--debug-header", *(f"--pool={n}=0" for n in (*models, "missing"))]
    env = redis.env | {"KUBECONFIG": namespace.cluster.admin}
    replicas = [await serve(rig, *flags, *more, env=env) for more in ([], ["--workers=1"])]

    for name, its_engines in engines.items():
        pickers = [replica.of(name) for replica in replicas]
        fronts = [await rig.front(picker) for picker in pickers]
        for picker, front in zip(pickers, fronts, strict=True):
            await picker.ready()
            await picker.listening(*its_engines)

            async def is_local(picker=picker, front=front):
                shared = (await picker.state())["replicas"] == 2
                return shared and "token_source=local" in (await front.send(CHAT, chat("Hi"))).headers["x-kvpick"]

            await until(is_local)
        for engine in its_engines:
            await engine.wait_for_subscribers(2)
        for _ in range(3):
            body = chat(text(400))
            first = await fronts[0].send(CHAT, body)
            await pickers[1].settled(*its_engines)
            again = await fronts[1].send(CHAT, body)
            assert first.engine == again.engine in {engine.address for engine in its_engines}
            assert again.cached > 300
            assert f"cached_tokens={again.cached};" in again.headers["x-kvpick"]
            assert "token_source=local" in again.headers["x-kvpick"]
        assert await pickers[0].failing() == {}

    missing = replicas[0].of("missing")
    assert ("membership" in await missing.failing(), (await missing.state())["ready"]) == (True, False)
    assert await missing.metric("kvpick_ready") == 1
    await namespace.pool("missing", 1, labels={"app": "none"})
    await missing.ready()
    assert {json.loads(line).get("pool") for line in replicas[0].log if "endpoint joined" in line} == set(models)
