"""Follows an InferencePool and its pods: by watching, to be quick, and by listing on a timer, to be right.

A watch alone is not enough: a pod that is deleted while the watch is down is never reported.
"""

import asyncio
import contextlib
from collections.abc import Callable

from extproc.discovery import policies
from extproc.discovery.api import PODS, POOLS, Api, ApiError, Json, Kind
from extproc.discovery.pods import Membership, Pod, selector
from extproc.discovery.watch import Watch
from extproc.scheduling.policies import Policies
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.types import EndpointSpec

_RETRY_SECONDS = 2.0


class Operator:
    def __init__(
        self, settings: Settings, checks: Checks, rules: Policies, on_members: Callable[[list[EndpointSpec]], None]
    ) -> None:
        assert settings.pool_name
        self.api = Api(settings.pool_namespace)
        self._name, self._interval = settings.pool_name, settings.resync_interval
        self._checks, self._on_members = checks, on_members
        self._rules, self._flagged = rules, dict(settings.objective)
        self._membership = Membership()
        self._members: list[EndpointSpec] | None = None
        self._watch: Watch | None = None
        self._due = asyncio.Event()

    async def run(self) -> None:
        try:
            while True:
                self._due.clear()
                try:
                    problem, pause = await self._reconcile(), self._interval
                    await self._keep_watching((POOLS, PODS, *await self._read_policies()))
                except ApiError as error:
                    kept = " The last known members stay in use." if self._members else ""
                    problem, pause = f"{error}{kept}", min(self._interval, _RETRY_SECONDS)
                self._checks.report("membership", problem)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._due.wait()
        finally:
            if self._watch:
                self._watch.stop()
                self._watch = None

    async def _reconcile(self) -> str | None:
        """Returns what is wrong with the pool, if anything."""
        pools = (await self.api.list(POOLS, self._name))["items"]
        pool = next((each for each in pools if not each["metadata"].get("deletionTimestamp")), None)
        self._membership.begin_listing()
        self._membership.replace(pool, await self.api.pods(selector(pool)) if pool else None)
        if pool is None:
            if self._members is not None:  # Before it has ever had a pool, a replica is not ready.
                self._publish()
            where = f"{self._name} in namespace {self.api.namespace}"
            return f"There is no InferencePool {where}. Create it, or mend --pool-name."
        self._publish()
        if not self._members:
            labels = ",".join(map("=".join, selector(pool).items()))
            return f"No ready pod has the labels {labels}. Start the model servers, or mend the pool's selector."
        return None

    async def _read_policies(self) -> list[Kind]:
        """Returns the optional kinds that the cluster has and that we may read."""
        found: dict[Kind, list[Json]] = {}
        for kind in (*policies.OBJECTIVES, *policies.REWRITES):
            hint = None
            try:
                found[kind] = (await self.api.list(kind))["items"]
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                if error.status == 403:
                    hint = f"{error} Only if you use them."
            self._checks.report("policies", hint, str(kind), only_a_hint=True)
        objectives, rewrites = (
            [each for kind in kinds for each in found.get(kind, ())]
            for kinds in (policies.OBJECTIVES, policies.REWRITES)
        )
        self._rules.objectives = self._flagged | policies.priorities(objectives, self._name)
        self._rules.rewrites = policies.rewrites(rewrites, self._name)
        return list(found)

    async def _keep_watching(self, kinds: tuple[Kind, ...]) -> None:
        """Only kinds that a list has found, since kopf looks for CRDs once, as it starts."""
        if self._watch and self._watch.running and self._watch.kinds == kinds:
            return
        for kind in kinds:
            await self.api.require("watch", kind)
        if self._watch:
            self._watch.stop()
        self._watch = Watch(self.api, kinds, self._on_event)

    def _on_event(self, kind: Kind, body: Json, deleted: bool) -> None:
        if kind == PODS:
            self._membership.observe(Pod.read(body, deleted))
            if (before := self._members) is not None:
                self._publish()
                if bool(before) != bool(self._members):
                    self._due.set()
        elif kind != POOLS or body["metadata"]["name"] == self._name:
            self._due.set()  # These change rarely, and a new selector may match pods that we have not kept.

    def _publish(self) -> None:
        if (members := self._membership.members()) != self._members:
            self._members = members
            self._on_members(members)
