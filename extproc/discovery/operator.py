"""Follows InferencePools in Kubernetes: their pods, InferenceObjectives and InferenceModelRewrites."""

import asyncio
import os
from collections.abc import Callable

from extproc.discovery import gateways, policies
from extproc.discovery.api import PODS, POOLS, Api, ApiError, Json, Kind, label_selector
from extproc.discovery.pods import Pod, PodCache, find_pool
from extproc.discovery.watch import Watch
from extproc.scheduling.policies import Policies
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.telemetry.tasks import at_most
from extproc.types import EndpointSpec

_RETRY_SECONDS = 2.0


class SharedWatch:
    """One API client and one run of kopf, for all pools."""

    def __init__(self, namespace: str | None) -> None:
        self.api = Api(namespace)
        self.listeners: list[Callable[[Kind, Json, bool], None]] = []
        self._watch: Watch | None = None
        self._starting = asyncio.Lock()

    async def keep_watching(self, kinds: tuple[Kind, ...]) -> None:
        """Start a new watch if the last one has ended, or if the kinds have changed.

        kopf looks for CRDs only as it starts, so a CRD that is installed later needs a new watch.
        """
        async with self._starting:
            if self._watch and self._watch.running and self._watch.kinds == kinds:
                return
            # kopf's own errors are not shown, so a missing permission is found here, where it can fail the check.
            for kind in kinds:
                await self.api.require("watch", kind)
            self.stop()
            self._watch = Watch(self.api, kinds, self._on_event)

    def stop(self) -> None:
        if self._watch:
            self._watch.stop()
            self._watch = None

    def _on_event(self, kind: Kind, body: Json, deleted: bool) -> None:
        for listener in self.listeners:
            listener(kind, body, deleted)


class Operator:
    """Calls `on_endpoints` whenever the pool's endpoints change, and keeps `rules` up to date.

    It both watches and lists. The watch makes changes take effect at once. It is not enough alone, because a pod that
    is deleted while the watch is down is never reported. So a resync also lists everything, every `--resync-interval`.

    A watch event for a pod is applied directly. An event for the pool or for a policy only triggers an early resync.
    While the API is unavailable, the last known endpoints stay in use and the `membership` check fails.

    The first call of `on_endpoints` makes the replica ready. It comes only once the pool and its policies are known.
    """

    def __init__(
        self,
        settings: Settings,
        watch: SharedWatch,
        checks: Checks,
        rules: Policies,
        on_endpoints: Callable[[list[EndpointSpec]], None],
    ) -> None:
        assert settings.pool_name
        self.api = watch.api
        self._pool_name = settings.pool_name
        self._resync_interval = settings.resync_interval
        self._objectives_from_flags = dict(settings.objective)
        self._own_service = _own_service(settings)
        self._checks = checks
        self._rules = rules
        self._on_endpoints = on_endpoints
        self._pods = PodCache()
        self._endpoints: list[EndpointSpec] | None = None  # The last list published. It is None until a pool is found.
        self._watch = watch
        watch.listeners.append(self._on_event)
        self._resync_wanted = asyncio.Event()
        self.tried = asyncio.Event()  # It is set once the first resync has worked or failed.

    async def run(self) -> None:
        while True:
            self._resync_wanted.clear()
            await at_most(await self._resync(), self._resync_wanted.wait())

    async def _resync(self) -> float:
        """List everything, and report the result in the `membership` check. Returns the delay until the next resync."""
        try:
            if self._endpoints is None:
                # A replica that is ready without the rewrites would send engines model names that they do not know.
                await self._read_policies()
            # The pool is read before the policies from then on, so that their errors cannot hold up its changes.
            problem = await self._read_pool()
            policy_kinds = await self._read_policies()
            await self._watch.keep_watching((POOLS, PODS, *policy_kinds))
            delay = self._resync_interval
        except ApiError as error:
            problem = str(error)
            if self._endpoints:
                problem += " The last known endpoints stay in use."
            delay = min(self._resync_interval, _RETRY_SECONDS)
        self._checks.report("membership", problem)
        self.tried.set()
        return delay

    async def _read_pool(self) -> str | None:
        """List the pool and its pods, and publish the endpoints. Returns what is wrong with the pool, if anything."""
        listing = await self.api.list(POOLS, self._pool_name)
        pool = find_pool(listing)
        verdict = gateways.judge(listing["items"][0], self._own_service) if pool else gateways.Verdict()
        self._checks.report("pool-gateways", verdict.problem, hint=verdict.hint)
        self._pods.begin_listing()
        if pool is None:
            self._pods.replace(None, None)
            # The first list that is published makes the replica ready, so none is published until a pool has existed.
            if self._endpoints is not None:
                self._publish()
            cause = f"There is no InferencePool {self._pool_name} in namespace {self.api.namespace}."
            return f"{cause} Create it, or fix --pool-name or --pool."

        labels = pool.selector.match_labels
        self._pods.replace(pool, await self.api.pods(labels))
        self._publish()
        if not self._endpoints:
            cause = f"No ready pod has the labels {label_selector(labels)}."
            return f"{cause} Start the model servers, or fix the pool's selector."
        return None

    async def _read_policies(self) -> list[Kind]:
        """List the objectives and rewrites, and update the rules. Returns the kinds that could be listed."""
        found: dict[Kind, list[Json]] = {}
        for kind in (*policies.OBJECTIVES, *policies.REWRITES):
            hint = None
            try:
                listing = await self.api.list(kind)
                found[kind] = listing["items"]
                hint = policies.wrong_group_hint(found[kind], self._pool_name)
            except ApiError as error:
                # These resources are optional, so a missing permission (403) or CRD (404) is not a failure.
                if error.status not in (403, 404):
                    raise
                if error.status == 403:
                    hint = f"{error} This matters only if you use that resource."
            self._checks.report("policies", hint, str(kind), hint=True)
        objectives = [body for kind in policies.OBJECTIVES for body in found.get(kind, ())]
        rewrites = [body for kind in policies.REWRITES for body in found.get(kind, ())]
        self._rules.objectives = self._objectives_from_flags | policies.priorities(objectives, self._pool_name)
        self._rules.rewrites = policies.rewrites(rewrites, self._pool_name)
        return list(found)

    def _on_event(self, kind: Kind, body: Json, deleted: bool) -> None:
        if kind == PODS:
            self._on_pod(Pod.read(body, deleted))
        elif kind != POOLS or body["metadata"]["name"] == self._pool_name:
            # The pool and its policies rarely change, and a new selector may match pods that are not in the cache.
            self._resync_wanted.set()

    def _on_pod(self, pod: Pod) -> None:
        self._pods.observe(pod)
        if self._endpoints is None:
            return
        was_empty = not self._endpoints
        self._publish()
        is_empty = not self._endpoints
        if was_empty != is_empty:
            self._resync_wanted.set()  # Only a resync updates the `membership` check.

    def _publish(self) -> None:
        endpoints = self._pods.endpoints()
        if endpoints != self._endpoints:
            self._endpoints = endpoints
            self._on_endpoints(endpoints)


def _own_service(settings: Settings) -> str | None:
    """With --pool, the Service has each pool's own port."""
    service = os.environ.get(gateways.OWN_SERVICE)
    if settings.proxy_port or (settings.shadow_port is not None and not service):
        return gateways.NO_SERVICE
    if settings.pool and service and service != gateways.NO_SERVICE:
        return f"{service.partition(':')[0]}:{settings.grpc_port}"
    return service
