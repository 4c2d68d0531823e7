import math

from extproc.scheduling.queue import QueuedRequest, RequestQueue
from extproc.scheduling.request import TokenizedRequest
from extproc.types import Prompt, Request


def queued(path, uncached=100, since=0.0, tenant=""):
    """Each request is known by its path."""
    request = TokenizedRequest(Request(path), Prompt("none", (), 10_000), keys=None, tenant=tenant)
    request.uncached = uncached
    return QueuedRequest(request, resolve=None, size=1, queued_at=since, deadline=math.inf)


def test_short_work_goes_first_until_long_work_is_overdue():
    queue = RequestQueue(99, 99, 30)
    queue.add(queued("long", 10_000))
    queue.add(early := queued("short", since=0.5))
    assert queue.front(1, 1)[0].request.http.path == "short"
    queue.remove(early, served=True)
    queue.add(queued("short", since=28))
    assert [queue.front(now, 1)[0].request.http.path for now in (29, 31)] == ["short", "long"]


def test_a_tenant_gains_no_turns_by_having_its_prompts_cached():
    queue = RequestQueue(99, 99, 30)
    for _ in range(3):
        queue.add(queued("warm", 1, tenant="warm"))
        queue.add(queued("cold", 10_000, tenant="cold"))
    assert [each.request.http.path for each in queue.front(1, 6)] == ["warm", "cold"] * 3


def test_a_flood_loses_its_own_newest_and_never_another_tenants():
    queue = RequestQueue(3, 99, 30)
    for name in "abc":
        queue.add(queued(name, tenant="flood"))
    assert [each.request.http.path for each in queue.add(queued("d", tenant="meek"))] == ["c"]
