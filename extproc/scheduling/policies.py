"""What operators declare about requests: the priorities of InferenceObjectives, and rewrites of model names."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from extproc.prompts.apis import find_api
from extproc.prompts.errors import MAX_NAME_CHARACTERS
from extproc.prompts.rename import rename
from extproc.types import Endpoint, RefusedError, Request

# Each header has llm-d's name and an older one.
_OBJECTIVE = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
_TENANT = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_REWRITE = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")
HEADERS = (*_OBJECTIVE, *_TENANT, *_REWRITE)


@dataclass(frozen=True, slots=True)
class Rewrite:
    """One rule of an InferenceModelRewrite."""

    models: frozenset[str]  # If this is empty, the rule matches every model.
    targets: tuple[str, ...]
    weights: tuple[int, ...]


@dataclass(slots=True)
class Policies:
    """The pool's objectives and rewrites, which the operator replaces as they change in the cluster."""

    objectives: Mapping[str, int] = field(default_factory=dict)
    rewrites: Sequence[Rewrite] = ()  # An earlier rule wins over a later one.

    @property
    def rewritten_names(self) -> list[str]:
        """The names that a rule accepts from clients."""
        return sorted({name for rule in self.rewrites for name in rule.models})

    def priority(self, headers: Mapping[str, str]) -> int:
        return self.objectives.get(_header(headers, _OBJECTIVE), 0)

    def rewrite_model(self, request: Request, session: str | None, storing: Endpoint | None = None) -> None:
        """Change the `model` in the request's body if a header or a rule says so. Raises RefusedError.

        `storing` has a stored response that the request needs, so a target that it serves is preferred.
        """
        named = named_rewrite(request.headers)
        if not named and not self.rewrites:
            return

        def new_name(model: str) -> str:
            target = named or self._target(model, session, storing)
            request.client_model = model if target != model and len(model) <= MAX_NAME_CHARACTERS else None
            return target

        try:
            request.body = rename(request.body, new_name)
        except LookupError:
            if request.skip_reason and find_api(request.path):
                # The model is in the part of the body still to come, and engines may not know the client's name for it.
                message = "The body came too slowly, or the picker is short of memory, to rewrite its model."
                raise RefusedError(503, "rejected-unread", message, retry_after=1) from None

    def _target(self, model: str, session: str | None, storing: Endpoint | None) -> str:
        exact = (rule for rule in self.rewrites if model in rule.models)
        catch_all = (rule for rule in self.rewrites if not rule.models)
        rule = next(exact, None) or next(catch_all, None)
        if rule is None:
            return model
        # A session always gets the same target of a canary, because each change of model would cost it its cache.
        choose = random.Random(session).choices if session else random.choices
        served = storing.info.names if storing else ()
        weights = [weight * (target in served) for target, weight in zip(rule.targets, rule.weights, strict=True)]
        return choose(rule.targets, weights if any(weights) else rule.weights)[0]


def named_rewrite(headers: Mapping[str, str]) -> str:
    return _header(headers, _REWRITE)


def tenant(headers: Mapping[str, str]) -> str:
    return _header(headers, _TENANT)


def _header(headers: Mapping[str, str], names: tuple[str, str]) -> str:
    return headers.get(names[0]) or headers.get(names[1]) or ""
