from extproc.scheduling.queue import Queue, Waiter


def waiter(name, uncached=100, since=0.0, tenant=""):
    return Waiter(name, 0, tenant, 1, 10_000, uncached, since)


def test_short_work_goes_first_until_long_work_is_overdue():
    queue = Queue(99, 99, 30)
    queue.add(waiter("long", 10_000))
    queue.add(early := waiter("short", since=0.5))
    assert queue.front(1, 1)[0].item == "short"
    queue.remove(early, served=True)
    queue.add(waiter("short", since=28))
    assert [queue.front(now, 1)[0].item for now in (29, 31)] == ["short", "long"]


def test_a_tenant_gains_no_turns_by_having_its_prompts_cached():
    queue = Queue(99, 99, 30)
    for _ in range(3):
        queue.add(waiter("warm", 1, tenant="warm"))
        queue.add(waiter("cold", 10_000, tenant="cold"))
    assert [each.item for each in queue.front(1, 6)] == ["warm", "cold"] * 3


def test_a_flood_loses_its_own_newest_and_never_another_tenants():
    queue = Queue(3, 99, 30)
    for name in "abc":
        queue.add(waiter(name, tenant="flood"))
    assert [each.item for each in queue.add(waiter("d", tenant="meek"))] == ["c"]
