"""Turns InferenceObjectives and InferenceModelRewrites into routing policies. Nothing here does I/O."""

from collections.abc import Iterable

from extproc.discovery.api import POOLS, Json, Kind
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
            if (rewrite := _read_rule(rule)).targets:
                rules.append(rewrite)
    return rules


def wrong_group_hint(objects: Iterable[Json], pool_name: str) -> str | None:
    """Names the objects that are ignored only because of their `poolRef.group`, which is easy to overlook."""
    named = [body for body in objects if _pool_ref(body).get("name") == pool_name]
    ignored = [body["metadata"]["name"] for body in named if not _in_our_group(body)]
    if not ignored:
        return None
    return f"These are ignored, because their poolRef.group is not {POOLS.group}: {', '.join(ignored)}."


def _read_rule(rule: Json) -> Rewrite:
    models = frozenset(match["model"]["value"] for match in rule.get("matches") or ())
    named = [target for target in rule.get("targets") or () if target["modelRewrite"]]
    # As in llm-d, a target without a weight is chosen only if no target of its rule has one.
    targets = [target for target in named if target.get("weight")] or named
    names = tuple(target["modelRewrite"] for target in targets)
    weights = tuple(target.get("weight") or 1 for target in targets)
    return Rewrite(models, names, weights)


def _applies_to(body: Json, pool_name: str) -> bool:
    """Whether the object refers to this pool and is not being deleted."""
    ours = _pool_ref(body).get("name") == pool_name and _in_our_group(body)
    return ours and not body["metadata"].get("deletionTimestamp")


def _in_our_group(body: Json) -> bool:
    return bool(_pool_ref(body).get("group", POOLS.group) == POOLS.group)


def _pool_ref(body: Json) -> Json:
    spec = body.get("spec") or {}
    return spec.get("poolRef") or {}
