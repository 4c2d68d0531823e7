"""The endpoints of the pool, each with a slot number that indexes every per-endpoint array."""

import ipaddress
from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np

from extproc.types import Endpoint, EndpointSpec, Slots, join_address


class Pool:
    def __init__(self) -> None:
        self.known = False  # Whether membership has been reported at all, even as empty.
        self._by_member: dict[EndpointSpec, Endpoint] = {}
        self._by_slot: dict[int, Endpoint] = {}
        self._by_address: dict[str, Endpoint] = {}
        self._slots: Slots = np.zeros(0, np.intp)

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._by_member.values())

    def __len__(self) -> int:
        return len(self._by_member)

    def __contains__(self, endpoint: Endpoint) -> bool:
        return self._by_slot.get(endpoint.slot) is endpoint

    def __getitem__(self, slot: int) -> Endpoint:
        return self._by_slot[slot]

    def find(self, address: str) -> Endpoint | None:
        return self._by_address.get(address) or self._by_address.get(_canonical(address))

    def update(self, members: Iterable[EndpointSpec]) -> tuple[list[Endpoint], list[Endpoint]]:
        """Make the pool exactly `members`. Returns the endpoints that left and those that joined."""
        wanted = dict.fromkeys(members)
        left = [self._by_member.pop(member) for member in list(self._by_member) if member not in wanted]
        taken = {endpoint.slot for endpoint in self}
        free = (slot for slot in count() if slot not in taken)
        joined = [Endpoint(member, next(free)) for member in wanted if member not in self._by_member]
        self._by_member.update((endpoint.spec, endpoint) for endpoint in joined)
        self._by_slot = {endpoint.slot: endpoint for endpoint in self}
        self._by_address = {endpoint.address: endpoint for endpoint in self}
        self._slots = np.array(sorted(self._by_slot), np.intp)
        self.known = True
        return left, joined

    def within(self, subset: frozenset[str] | None) -> Slots:
        """The slots that a subset hint allows: `ip:port` names one endpoint, and a bare IP all of its ports."""
        if subset is None:
            return self._slots
        names = {_canonical(name) for name in subset}
        return np.array([each.slot for each in self if each.address in names or each.spec.host in names], np.intp)


def _canonical(name: str) -> str:
    """An IPv6 address has many spellings."""
    if name.count(":") < 2:
        return name
    host, _, port = name.removeprefix("[").partition("]")
    try:
        host = str(ipaddress.ip_address(host))
        return join_address(host, int(port[1:])) if port else host
    except ValueError:
        return name
