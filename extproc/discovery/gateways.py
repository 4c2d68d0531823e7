"""Judges from an InferencePool whether gateways send its requests to this picker. Nothing here does I/O.

The pool's `endpointPickerRef` names the Service that gateways call, and each gateway's controller says in
`status.parents` whether it accepts the pool. Either can be unknown: a picker knows its own Service only if it is told,
and no status is written without a controller. What is unknown gives a hint, and only a known fault fails the check.
"""

from dataclasses import dataclass

import msgspec

from extproc.discovery.api import Json

# The chart sets this environment variable to the NAME:PORT of the picker's Service, or to NO_SERVICE.
OWN_SERVICE = "KVPICK_OWN_SERVICE"
NO_SERVICE = "none"  # The picker has an Envoy of its own, which does not read the pool.

_MAX_REFUSALS_SHOWN = 4
_MAX_MESSAGE_CHARACTERS = 300


@dataclass(frozen=True, slots=True)
class Verdict:
    problem: str | None = None
    hint: bool = False


class _Port(msgspec.Struct):
    number: int


class _PickerRef(msgspec.Struct):
    name: str
    kind: str = "Service"
    port: _Port | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}:{self.port.number}" if self.port else f"{self.kind} {self.name}"


class _Condition(msgspec.Struct, rename="camel"):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    observed_generation: int = 0


class _ParentRef(msgspec.Struct):
    name: str = ""
    kind: str = "Gateway"
    namespace: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"


class _Parent(msgspec.Struct, rename="camel"):
    parent_ref: _ParentRef = msgspec.field(default_factory=_ParentRef)
    conditions: list[_Condition] = []


def judge(pool: Json, own_service: str | None) -> Verdict:
    """What is wrong between this pool and its gateways. `own_service` is the value of OWN_SERVICE, if it is set."""
    if own_service == NO_SERVICE:
        return Verdict()
    try:
        picker = msgspec.convert(pool["spec"].get("endpointPickerRef"), _PickerRef | None)
        parents = msgspec.convert((pool.get("status") or {}).get("parents") or [], list[_Parent])
    except msgspec.ValidationError as error:
        return Verdict(f"The pool's endpointPickerRef or status cannot be read: {error}.", hint=True)
    reports = _current_reports(parents, pool["metadata"].get("generation", 0))
    refusals = [_describe(gateway, condition) for gateway, condition in reports if condition.status == "False"]

    names = f"The pool's endpointPickerRef names {picker or 'no picker'}"
    faults = refusals[:_MAX_REFUSALS_SHOWN]
    # A pool with neither a picker nor a gateway is not wrong, because an Envoy can be configured without either.
    if own_service and (picker or reports) and str(picker) != f"Service {own_service}":
        faults.insert(0, f"{names}, so no gateway calls this picker. Point it at Service {own_service}.")
    elif faults:
        faults.append(f"{names}. Check that, and the pool's HTTPRoutes.")
    if faults:
        return Verdict(" ".join(faults))
    if not reports:
        return Verdict(f"{names}. No gateway has reported on the pool yet. If you use one, check its HTTPRoute.", True)
    if not own_service:
        return Verdict(f"{names}. To have that checked, set {OWN_SERVICE} to this picker's NAME:PORT.", hint=True)
    return Verdict()


def _current_reports(parents: list[_Parent], generation: int) -> list[tuple[_ParentRef, _Condition]]:
    """The conditions that gateways have decided, without those about an older spec of the pool."""
    reports = []
    for parent in parents:
        for condition in parent.conditions:
            decided = condition.type in ("Accepted", "ResolvedRefs") and condition.status in ("True", "False")
            outdated = 0 < condition.observed_generation < generation
            if decided and not outdated:
                reports.append((parent.parent_ref, condition))
    return reports


def _describe(gateway: _ParentRef, condition: _Condition) -> str:
    message = " ".join(condition.message.split())[:_MAX_MESSAGE_CHARACTERS].rstrip(".")
    cause = ": ".join(filter(None, (condition.reason, message))) or "no reason given"
    return f"{gateway} reports {condition.type}=False ({cause})."
