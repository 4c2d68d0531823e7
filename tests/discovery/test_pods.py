"""How pods become endpoints, and how lists and watch events are combined. No API server is needed."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from extproc.discovery.api import POOLS, ApiError
from extproc.discovery.operator import Operator, SharedWatch
from extproc.discovery.pods import Pod, PodCache, find_pool
from extproc.scheduling.policies import Policies
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from tests.support import until

POOL_OBJECT = {"metadata": {}, "spec": {"selector": {"matchLabels": {"app": "m"}}, "targetPorts": [{"number": 8000}]}}
POOL = find_pool({"items": [POOL_OBJECT]})
READY = [{"type": "Ready", "status": "True"}]


def pod(uid, version, ip="127.0.0.2", created="2026"):
    metadata = {"uid": uid, "resourceVersion": str(version), "labels": {"app": "m"}, "creationTimestamp": created}
    return {"metadata": metadata, "status": {"podIP": ip, "conditions": READY}}


def pod_list(version, *pods):
    return {"metadata": {"resourceVersion": str(version)}, "items": pods}


def uids(endpoints):
    return [endpoint.uid for endpoint in endpoints]


@pytest.mark.parametrize(
    "status",
    [
        None,
        {},
        {"podIP": "127.0.0.2"},
        {"podIP": "127.0.0.2", "conditions": None},
        {"podIP": None, "conditions": READY},
    ],
)
def test_a_pod_with_an_incomplete_status_gets_no_traffic(status):
    assert Pod.read(pod("a", 1) | {"status": status}).ip is None


def test_a_pod_may_omit_its_optional_fields_or_set_them_to_null():
    required = {"uid": "a", "resourceVersion": "1"}
    nulls = dict.fromkeys(["labels", "annotations", "creationTimestamp", "deletionTimestamp"])
    expected = Pod("a", 1, created="", labels={}, ip=None, active_ports=None)
    assert Pod.read({"metadata": required}) == expected
    assert Pod.read({"metadata": required | nulls}) == expected


def test_a_pool_that_is_being_deleted_counts_as_absent():
    assert find_pool({"items": [POOL_OBJECT | {"metadata": {"deletionTimestamp": "2026"}}]}) is None


def test_a_list_does_not_undo_watch_events_that_are_newer():
    cache = PodCache()
    cache.begin_listing()
    cache.observe(Pod.read(pod("old", 11), deleted=True))
    cache.observe(Pod.read(pod("new", 12, "127.0.0.3")))
    cache.replace(POOL, pod_list(10, pod("old", 5)))
    assert uids(cache.endpoints()) == ["new"]


def test_a_late_event_does_not_revive_a_pod_that_a_list_showed_gone():
    cache = PodCache()
    cache.replace(POOL, pod_list(10))
    cache.observe(Pod.read(pod("gone", 9)))
    assert uids(cache.endpoints()) == []


def test_the_newer_of_two_pods_with_one_address_has_it():
    cache = PodCache()
    cache.replace(POOL, pod_list(10, pod("new", 1, created="2027"), pod("lost", 2)))
    assert uids(cache.endpoints()) == ["new"]


async def test_a_silent_watch_misses_nothing_a_dead_one_is_replaced_and_a_failed_list_fails_the_check(monkeypatch):
    checks = Checks()
    watches = []
    published = []
    api = AsyncMock()
    api.list.side_effect = lambda kind, *_: {"items": [POOL_OBJECT] if kind == POOLS else []}
    api.pods.return_value = pod_list(10, pod("a", 1))

    def watch(_, kinds, __):
        watches.append(Mock(kinds=kinds, running=True))
        return watches[-1]

    def healthy():
        return all(check.ok for check in checks.all())

    monkeypatch.setattr("extproc.discovery.operator.Api", lambda _: api)
    monkeypatch.setattr("extproc.discovery.operator.Watch", watch)
    operator = Operator(
        Settings(pool_name="pool", resync_interval=0.01), SharedWatch(None), checks, Policies(), published.append
    )
    running = asyncio.create_task(operator.run())
    try:
        await until(lambda: watches)
        api.pods.return_value = pod_list(11, pod("b", 11))
        await until(lambda: uids(published[-1]) == ["b"])
        assert (len(watches), healthy()) == (1, True)
        watches[0].running = False
        await until(lambda: len(watches) == 2)
        api.pods.side_effect = ApiError("The Kubernetes API answered 429.", 429)
        await until(lambda: not healthy())
        api.pods.side_effect = None
        await until(healthy)
    finally:
        running.cancel()
