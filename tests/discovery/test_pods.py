import asyncio
from unittest.mock import AsyncMock, Mock

from extproc.discovery.api import POOLS, ApiError
from extproc.discovery.operator import Operator
from extproc.discovery.pods import Membership, Pod
from extproc.scheduling.policies import Policies
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from tests.support import until

POOL = {"spec": {"selector": {"matchLabels": {"app": "m"}}, "targetPorts": [{"number": 8000}]}}


def pod(uid, version, ip="127.0.0.2", created="2026"):
    metadata = {"uid": uid, "resourceVersion": str(version), "labels": {"app": "m"}, "creationTimestamp": created}
    return {"metadata": metadata, "status": {"podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]}}


def listing(version, *pods):
    return {"metadata": {"resourceVersion": str(version)}, "items": pods}


def uids(membership):
    return [member.uid for member in membership.members()]


def test_a_list_does_not_undo_what_the_watch_said_while_it_was_on_its_way():
    membership = Membership()
    membership.begin_listing()
    membership.observe(Pod.read(pod("old", 11), deleted=True))
    membership.observe(Pod.read(pod("new", 12, "127.0.0.3")))
    membership.replace(POOL, listing(10, pod("old", 5)))
    assert uids(membership) == ["new"]


def test_a_late_event_does_not_revive_a_pod_that_a_list_showed_gone():
    membership = Membership()
    membership.replace(POOL, listing(10))
    membership.observe(Pod.read(pod("gone", 9)))
    assert uids(membership) == []


def test_the_newer_of_two_pods_with_one_address_has_it():
    membership = Membership()
    membership.replace(POOL, listing(10, pod("new", 1, created="2027"), pod("lost", 2)))
    assert uids(membership) == ["new"]


async def test_a_silent_watch_misses_nothing_a_dead_one_is_replaced_and_a_failed_list_fails_the_check(monkeypatch):
    api, checks, watches, members = AsyncMock(), Checks(), [], []
    api.list.side_effect = lambda kind, *_: {"items": [POOL | {"metadata": {}}] if kind == POOLS else []}
    api.pods.return_value = listing(10, pod("a", 1))

    def watch(_, kinds, __):
        watches.append(Mock(kinds=kinds, running=True))
        return watches[-1]

    def healthy():
        return all(check.ok for check in checks.all())

    monkeypatch.setattr("extproc.discovery.operator.Api", lambda _: api)
    monkeypatch.setattr("extproc.discovery.operator.Watch", watch)
    operator = Operator(Settings(pool_name="pool", resync_interval=0.01), checks, Policies(), members.append)
    running = asyncio.create_task(operator.run())
    try:
        await until(lambda: watches)
        api.pods.return_value = listing(11, pod("b", 11))
        await until(lambda: [member.uid for member in members[-1]] == ["b"])
        assert (len(watches), healthy()) == (1, True)
        watches[0].running = False
        await until(lambda: len(watches) == 2)
        api.pods.side_effect = ApiError("The Kubernetes API answered 429.", 429)
        await until(lambda: not healthy())
        api.pods.side_effect = None
        await until(healthy)
    finally:
        running.cancel()
