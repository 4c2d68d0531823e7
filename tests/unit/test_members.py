from extproc.cluster.members import Membership, Pod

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
