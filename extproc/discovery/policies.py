"""Turns InferenceObjectives and InferenceModelRewrites into routing policies. Nothing here does I/O."""

from collections.abc import Iterable

from extproc.discovery.api import Json, Kind
from extproc.scheduling.policies import Rewrite

# Both resources exist in two API groups. If both groups have an objective of one name, the later group here wins.
_GROUPS = ("inference.networking.x-k8s.io", "llm-d.ai")
OBJECTIVES = tuple(Kind(group, "v1alpha2", "inferenceobjectives") for group in _GROUPS)
REWRITES = tuple(Kind(group, "v1alpha2", "inferencemodelrewrites") for group in _GROUPS)


def priorities(objects: Iterable[Json], pool_name: str) -> dict[str, int]:
    """The priority of each of the pool's InferenceObjectives, by name."""
    ours = [body for body in objects if _applies_to(body, pool_name)]
    return {body["metadata"]["name"]: body["spec"].get("priority") or 0 for body in ours}


def rewrites(objects: Iterable[Json], pool_name: str) -> list[Rewrite]:
    """The rules of the pool's InferenceModelRewrites, in order of precedence: by the object's age, then as written."""
    ours = [body for body in objects if _applies_to(body, pool_name)]
    ours.sort(key=lambda body: (body["metadata"]["creationTimestamp"], body["metadata"]["name"]))
    rules = []
    for body in ours:
        for rule in body["spec"].get("rules") or ():
            if rule.get("targets"):
                rules.append(_read_rule(rule))
    return rules


def _read_rule(rule: Json) -> Rewrite:
    models = frozenset(match["model"]["value"] for match in rule.get("matches") or ())
    targets = tuple(target["modelRewrite"] for target in rule["targets"])
    weights = tuple(target.get("weight") or 1 for target in rule["targets"])
    return Rewrite(models, targets, weights)


def _applies_to(body: Json, pool_name: str) -> bool:
    """Whether the object refers to this pool and is not being deleted."""
    spec = body.get("spec") or {}
    pool_ref = spec.get("poolRef") or {}
    return pool_ref.get("name") == pool_name and not body["metadata"].get("deletionTimestamp")
