"""Turns an InferencePool and its pods into endpoints. Nothing here does I/O.

The structs declare the few fields of each Kubernetes object that the picker reads, and msgspec ignores the others.
"""

import ipaddress
from dataclasses import dataclass

import msgspec

from extproc.discovery.api import Json
from extproc.types import EndpointSpec

# A pod can list which of the pool's target ports it serves. The first of these annotations that it has is used.
_ACTIVE_PORTS_ANNOTATIONS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")
_ROLE_LABEL = "llm-d.ai/role"


class _Selector(msgspec.Struct, rename="camel"):
    match_labels: dict[str, str]


class _TargetPort(msgspec.Struct):
    number: int


class PoolSpec(msgspec.Struct, rename="camel"):
    """The `spec` of an InferencePool. The CRD requires all of these fields."""

    selector: _Selector
    target_ports: list[_TargetPort]  # There is one for each data-parallel rank.


class _PoolMetadata(msgspec.Struct, rename="camel"):
    deletion_timestamp: str | None = None


class _InferencePool(msgspec.Struct):
    metadata: _PoolMetadata
    spec: PoolSpec


def find_pool(pool_list: Json) -> PoolSpec | None:
    """The spec of the first InferencePool in a list that is not being deleted."""
    for pool in msgspec.convert(pool_list["items"], list[_InferencePool]):
        if not pool.metadata.deletion_timestamp:
            return pool.spec
    return None


class _PodMetadata(msgspec.Struct, rename="camel"):
    uid: str
    resource_version: str
    name: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _PodCondition(msgspec.Struct):
    type: str | None = None
    status: str | None = None


class _PodStatus(msgspec.Struct):
    conditions: list[_PodCondition] | None = None
    pod_ip: str | None = msgspec.field(default=None, name="podIP")


class _PodObject(msgspec.Struct):
    metadata: _PodMetadata
    status: _PodStatus | None = None


@dataclass(frozen=True, slots=True)
class Pod:
    """What the picker keeps of one version of a pod."""

    uid: str
    resource_version: int
    created: str  # An RFC 3339 time, so sorting the strings sorts the times.
    labels: dict[str, str]
    ip: str | None  # None unless the pod may receive traffic.
    active_ports: frozenset[str] | None  # None if the pod serves all of the pool's target ports.
    name: str = ""

    @classmethod
    def read(cls, body: Json, deleted: bool = False) -> "Pod":
        """Read a pod from a list or from a watch event. `deleted` says that the event reports its deletion."""
        pod = msgspec.convert(body, _PodObject)
        return cls(
            uid=pod.metadata.uid,
            resource_version=int(pod.metadata.resource_version),
            created=pod.metadata.creation_timestamp or "",
            labels=pod.metadata.labels or {},
            ip=None if deleted else _serving_ip(pod),
            active_ports=_active_ports(pod.metadata.annotations or {}),
            name=pod.metadata.name,
        )


def _serving_ip(pod: _PodObject) -> str | None:
    # A terminating pod stays Ready for a while, but it is about to stop.
    if pod.metadata.deletion_timestamp:
        return None
    if pod.status is None or not pod.status.pod_ip:
        return None
    for condition in pod.status.conditions or ():
        if condition.type == "Ready" and condition.status == "True":
            return str(ipaddress.ip_address(pod.status.pod_ip))
    return None


def _active_ports(annotations: dict[str, str]) -> frozenset[str] | None:
    for name in _ACTIVE_PORTS_ANNOTATIONS:
        if name in annotations:
            return frozenset(port.strip() for port in annotations[name].split(","))
    return None


class PodCache:
    """The newest known version of each pod, and the endpoints that follow from them.

    Pods arrive in two ways, which race. Watch events are prompt, but can miss a deletion. A full list is complete, but
    is already old when it arrives. Where the two disagree, the higher resource version wins. A deleted pod stays in the
    cache without an IP until a newer list replaces it, so that an older list cannot bring it back.
    """

    def __init__(self) -> None:
        self._pool: PoolSpec | None = None
        self._pods: dict[str, Pod] = {}  # Keyed by UID.
        self._list_version = 0  # The resource version of the last full list.
        self._watched_uids: set[str] = set()  # The pods that the watch has reported since `begin_listing`.

    def observe(self, pod: Pod) -> None:
        """Apply a watch event, unless something newer is already known."""
        known = self._pods.get(pod.uid)
        # If the pod is unknown and the last list is newer than the event, then the list has shown that the pod is gone.
        known_version = known.resource_version if known else self._list_version
        if pod.resource_version > known_version:
            self._pods[pod.uid] = pod
            self._watched_uids.add(pod.uid)

    def begin_listing(self) -> None:
        """Call this just before requesting a full list. That list will supersede every event seen so far."""
        self._watched_uids.clear()

    def replace(self, pool: PoolSpec | None, pod_list: Json | None) -> None:
        """Replace the cache with a full list, but keep the watch events that are newer than that list."""
        self._pool = pool
        self._list_version = int(pod_list["metadata"]["resourceVersion"]) if pod_list else 0
        watched = [self._pods[uid] for uid in self._watched_uids]
        newer = {pod.uid: pod for pod in watched if pod.resource_version > self._list_version}
        listed = [Pod.read(body) for body in pod_list["items"]] if pod_list else []
        self._pods = {pod.uid: pod for pod in listed} | newer
        self._watched_uids = set(newer)

    def endpoints(self) -> list[EndpointSpec]:
        """One endpoint for each active target port of each ready pod that the pool selects."""
        if self._pool is None:
            return []
        wanted_labels = self._pool.selector.match_labels.items()
        by_address: dict[tuple[str, int], EndpointSpec] = {}
        # A pod on a lost node can still claim an IP that has been reassigned. The newer pod comes later, and so wins.
        for pod in sorted(self._pods.values(), key=lambda pod: pod.created):
            selected = wanted_labels <= pod.labels.items()
            if not selected or not pod.ip:
                continue
            role = pod.labels.get(_ROLE_LABEL, "")
            for rank, target in enumerate(self._pool.target_ports):
                port = target.number
                if pod.active_ports is None or str(port) in pod.active_ports:
                    spec = EndpointSpec(pod.ip, port, uid=pod.uid, rank=rank, role=role, name=pod.name)
                    by_address[pod.ip, port] = spec
        return list(by_address.values())
