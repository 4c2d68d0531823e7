"""A pool in a real API server, with simulated engines as its pods and pickers started as the chart starts them."""

from tests.support import free_port
from tests.support.chart import installed_picker
from tests.support.command import serve

POOL, INDEX = "pool", "pool-kvpick"


class Site:
    """Model pods at loopback addresses. Each serves on `port` and publishes on `events`, plus its rank."""

    def __init__(self, rig, namespace):
        self.rig, self.namespace = rig, namespace
        self.port, self.events = free_port(2), free_port(2)

    async def engine(self, ip, rank=0, **config):
        (engine,) = await self.rig.engines(1, host=ip, port=self.port + rank, events_port=self.events + rank, **config)
        return engine

    async def pod(self, name, ip, **config):
        engine = await self.engine(ip, **config)
        await self.namespace.pod(name, ip)
        return engine

    async def picker(self, *flags, api_port=None):
        arguments, env, account = await installed_picker(self.namespace, POOL)
        env |= {"KUBECONFIG": await self.namespace.credentials(account, api_port)}
        env.pop("HF_HOME", None)  # A path inside the container.
        return await serve(self.rig, *arguments, f"--kv-events-port={self.events}", *flags, env=env)
