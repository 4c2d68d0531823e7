"""InferenceObjectives and InferenceModelRewrites, under either of their API groups, as routing policies. No I/O."""

from collections.abc import Iterable

from extproc.discovery.api import Json, Kind
from extproc.scheduling.policies import Rewrite

# Where both groups define a name, the later one here wins.
_GROUPS = ("inference.networking.x-k8s.io", "llm-d.ai")
OBJECTIVES = tuple(Kind(group, "v1alpha2", "inferenceobjectives") for group in _GROUPS)
REWRITES = tuple(Kind(group, "v1alpha2", "inferencemodelrewrites") for group in _GROUPS)


def priorities(objects: Iterable[Json], pool: str) -> dict[str, int]:
    return {each["metadata"]["name"]: each["spec"].get("priority") or 0 for each in objects if _is_for(each, pool)}


def rewrites(objects: Iterable[Json], pool: str) -> list[Rewrite]:
    """The oldest object first, and within one its first rule."""
    ours = [each for each in objects if _is_for(each, pool)]
    ours.sort(key=lambda each: (each["metadata"]["creationTimestamp"], each["metadata"]["name"]))
    return [
        Rewrite(
            frozenset(match["model"]["value"] for match in rule.get("matches") or ()),
            tuple(target["modelRewrite"] for target in rule["targets"]),
            tuple(target.get("weight") or 1 for target in rule["targets"]),
        )
        for each in ours
        for rule in each["spec"].get("rules") or ()
        if rule.get("targets")
    ]


def _is_for(body: Json, pool: str) -> bool:
    name = ((body.get("spec") or {}).get("poolRef") or {}).get("name")
    return name == pool and not body["metadata"].get("deletionTimestamp")
