"""What the `pool-gateways` check makes of a pool's endpointPickerRef and status."""

import pytest

from extproc.discovery.gateways import judge

OURS = {"name": "ours", "kind": "Service", "port": {"number": 9002}}
OWN = "ours:9002"


def parent(name="edge", **condition):
    accepted = {"type": "Accepted", "status": "True", "observedGeneration": 2}
    return {"parentRef": {"name": name}, "conditions": [accepted | condition]}


@pytest.mark.parametrize(
    ("picker", "parents", "own", "level", "words"),
    [
        (OURS, [parent()], OWN, "ok", ""),
        (OURS, [parent(), parent(type="Exported", status="False")], OWN, "ok", ""),
        (OURS | {"name": "old"}, [parent(status="False")], "none", "ok", ""),
        (OURS | {"name": "old"}, [parent()], OWN, "failure", "names Service old:9002"),
        (OURS | {"name": "old"}, [], OWN, "failure", "Point it at Service ours:9002"),
        (OURS | {"port": {"number": 9003}}, [parent()], OWN, "failure", "names Service ours:9003"),
        ({"name": "ours", "kind": "Backend"}, [parent()], OWN, "failure", "names Backend ours"),
        (None, [parent()], OWN, "failure", "names no picker"),
        (OURS, [parent(), parent("b", status="False", reason="Why")], OWN, "failure", "b reports Accepted=False (Why)"),
        (OURS, [parent(type="ResolvedRefs", status="False")], None, "failure", "ResolvedRefs=False"),
        (OURS, [parent(status="False", observedGeneration=0)], OWN, "failure", "Accepted=False"),
        (OURS, [parent(status="False", observedGeneration=1)], OWN, "hint", "No gateway has reported"),
        (OURS, [parent(status="Unknown")], OWN, "hint", "No gateway has reported"),
        (OURS, None, OWN, "hint", "No gateway has reported"),
        (None, [], OWN, "hint", "names no picker"),
        (OURS | {"name": "old"}, [parent()], None, "hint", "names Service old:9002"),
        (OURS, [{"conditions": "none"}], OWN, "hint", "cannot be read"),
    ],
)
def test_only_a_known_fault_fails(picker, parents, own, level, words):
    pool = {"metadata": {"generation": 2}, "spec": {"endpointPickerRef": picker}, "status": {"parents": parents}}
    verdict = judge(pool, own)
    assert ("ok" if not verdict.problem else "hint" if verdict.hint else "failure") == level
    assert words in (verdict.problem or "")
