"""From an InferencePool and its pods to members. No I/O.

Pods reach us in two ways that race: watch events, which are quick but may miss a deletion, and full lists, which are
complete but already old when they arrive. Resource versions decide which of the two knows better.
"""

import ipaddress
from dataclasses import dataclass

from extproc.discovery.api import Json
from extproc.types import EndpointSpec

_ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    version: int
    created: str
    labels: dict[str, str]
    ip: str | None  # None unless it may take traffic.
    active_ports: frozenset[str] | None

    @classmethod
    def read(cls, body: Json, deleted: bool = False) -> "Pod":
        metadata, status = body["metadata"], body.get("status") or {}
        ready = any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions") or ())
        # A terminating pod stays Ready for a while, but it is about to stop.
        serves = ready and not deleted and not metadata.get("deletionTimestamp") and status.get("podIP")
        annotations = metadata.get("annotations") or {}
        ports = next((annotations[name] for name in _ACTIVE_PORTS if name in annotations), None)
        return cls(
            metadata["uid"],
            int(metadata["resourceVersion"]),
            metadata.get("creationTimestamp", ""),
            dict(metadata.get("labels") or {}),
            str(ipaddress.ip_address(status["podIP"])) if serves else None,
            None if ports is None else frozenset(port.strip() for port in ports.split(",")),
        )


class Membership:
    def __init__(self) -> None:
        self._pool: Json | None = None
        self._pods: dict[str, Pod] = {}
        self._listed_at = 0
        self._since_listing: set[str] = set()

    def observe(self, pod: Pod) -> None:
        known = self._pods.get(pod.uid)
        if pod.version > (known.version if known else self._listed_at):
            self._pods[pod.uid] = pod
            self._since_listing.add(pod.uid)

    def begin_listing(self) -> None:
        self._since_listing.clear()

    def replace(self, pool: Json | None, listing: Json | None) -> None:
        """Take a full list. Only what the watch has said since that list was made outlives it."""
        self._pool = pool
        self._listed_at = int(listing["metadata"]["resourceVersion"]) if listing else 0
        newer = {uid: self._pods[uid] for uid in self._since_listing if self._pods[uid].version > self._listed_at}
        listed = map(Pod.read, listing["items"]) if listing else ()
        self._pods = {pod.uid: pod for pod in listed} | newer
        self._since_listing = set(newer)

    def members(self) -> list[EndpointSpec]:
        if self._pool is None:
            return []
        labels = selector(self._pool).items()
        ports = [each["number"] for each in self._pool["spec"]["targetPorts"]]
        by_address = {}
        # Oldest first: where a lost pod still claims an address that was given out again, the newer pod has it.
        for pod in sorted(self._pods.values(), key=lambda pod: pod.created):
            if pod.ip and labels <= pod.labels.items():
                for rank, port in enumerate(ports):
                    if pod.active_ports is None or str(port) in pod.active_ports:
                        role = pod.labels.get("llm-d.ai/role", "")
                        by_address[pod.ip, port] = EndpointSpec(pod.ip, port, uid=pod.uid, rank=rank, role=role)
        return list(by_address.values())


def selector(pool: Json) -> dict[str, str]:
    return dict(pool["spec"]["selector"]["matchLabels"])
