from extproc.routing.queue import Queue, Waiter


def waiter(name, uncached=100, since=0.0, tenant=""):
    return Waiter(name, 0, tenant, 1, uncached, since)


def test_short_work_goes_first_until_a_long_wait_outweighs_it():
    queue = Queue(99, 99)
    queue.add(waiter("long", 10_000))
    queue.add(early := waiter("short", since=0.5))
    assert queue.front(1, 1)[0].item == "short"
    queue.remove(early, served=True)
    queue.add(waiter("short", since=199))
    assert queue.front(200, 1)[0].item == "long"


def test_a_flood_loses_its_own_newest_and_never_another_tenants():
    queue = Queue(3, 99)
    for name in "abc":
        queue.add(waiter(name, tenant="flood"))
    assert [each.item for each in queue.add(waiter("d", tenant="meek"))] == ["c"]
