"""What operators declare about requests: the priorities of objectives, and rewrites of model names."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_OBJECTIVE = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
_TENANT = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_REWRITE = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")
HEADERS = (*_OBJECTIVE, *_TENANT, *_REWRITE)


@dataclass(frozen=True, slots=True)
class Rewrite:
    models: frozenset[str]  # Empty matches every model.
    targets: tuple[str, ...]
    weights: tuple[int, ...]


@dataclass(slots=True)
class Policies:
    objectives: Mapping[str, int] = field(default_factory=dict)
    rewrites: Sequence[Rewrite] = ()  # In order of precedence.

    def priority(self, headers: Mapping[str, str]) -> int:
        return self.objectives.get(_first(headers, _OBJECTIVE), 0)

    def may_rewrite(self, headers: Mapping[str, str]) -> bool:
        return bool(self.rewrites or _first(headers, _REWRITE))

    def rewritten(self, model: str, headers: Mapping[str, str], session: str | None) -> str:
        if named := _first(headers, _REWRITE):
            return named
        exact = (rule for rule in self.rewrites if model in rule.models)
        rule = next(exact, None) or next((rule for rule in self.rewrites if not rule.models), None)
        # A session keeps to one side of a canary, or it would lose its cache at each change.
        choose = random.Random(session).choices if session else random.choices
        return choose(rule.targets, rule.weights)[0] if rule else model


def tenant(headers: Mapping[str, str]) -> str:
    return _first(headers, _TENANT)


def _first(headers: Mapping[str, str], names: tuple[str, str]) -> str:
    return headers.get(names[0]) or headers.get(names[1]) or ""
