"""The endpoints of the pool, and the models that they serve."""

import ipaddress
from collections.abc import Callable, Iterable, Iterator
from itertools import count

import numpy as np

from extproc.engine_rules import rules_for
from extproc.scheduling import response_ids
from extproc.types import Clock, Endpoint, EndpointSpec, Slots, join_address


class Pool:
    """Gives each endpoint a slot: a small number that is its position in every per-endpoint array.

    A part that keeps state for each endpoint adds its methods to `on_join` and `on_leave`.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_spec: dict[EndpointSpec, Endpoint] = {}
        self._by_slot: dict[int, Endpoint] = {}
        self._by_address: dict[str, Endpoint] = {}
        self._by_tag: dict[str, Endpoint] = {}
        self._slots: Slots = np.zeros(0, np.intp)
        self.on_join: list[Callable[[Endpoint], None]] = []
        self.on_leave: list[Callable[[Endpoint], None]] = []
        self.on_refresh: list[Callable[[Pool], None]] = []
        self.changed_at = clock()  # When an endpoint last joined or left.
        self.revision = 0  # It rises with every `refresh`.
        self.base_models: frozenset[str] = frozenset()  # Every name under which an engine serves its base model.
        self.adapters: frozenset[str] = frozenset()
        self.engines: frozenset[str] = frozenset()  # The names of the rules that the engines follow.
        self.strict_names: frozenset[str] = frozenset()  # What is listed by the engines that refuse any other name.
        self.by_model: dict[str, Slots] = {}  # The keys are `EngineInfo.model_key`.

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._by_spec.values())

    def __len__(self) -> int:
        return len(self._by_spec)

    def __contains__(self, endpoint: Endpoint) -> bool:
        return self._by_slot.get(endpoint.slot) is endpoint

    def __getitem__(self, slot: int) -> Endpoint:
        return self._by_slot[slot]

    def find(self, address: str) -> Endpoint | None:
        """Takes an endpoint's `id`. The address of several ranks gives the lowest."""
        return self._by_address.get(address) or self._by_address.get(_canonical(address))

    def named_by(self, response_id: str) -> Endpoint | None:
        """The endpoint for which we made this id of a stored response."""
        return self._by_tag.get(response_ids.tag_in(response_id))

    def within(self, subset: frozenset[str] | None) -> Slots:
        """The slots that a subset hint allows: `ip:port` names one endpoint, and a bare IP names all of its ports."""
        if subset is None:
            return self._slots
        names = {_canonical(name) for name in subset}
        return np.array([each.slot for each in self if each.address in names or each.spec.host in names], np.intp)

    def update(self, specs: Iterable[EndpointSpec]) -> None:
        """Make the pool consist of exactly these endpoints."""
        wanted = dict.fromkeys(specs)
        left = [self._by_spec.pop(spec) for spec in list(self._by_spec) if spec not in wanted]
        taken = {endpoint.slot for endpoint in self}
        free = (slot for slot in count() if slot not in taken)
        joined = [Endpoint(spec, next(free)) for spec in wanted if spec not in self._by_spec]
        if not left and not joined:
            return
        self._by_spec.update((endpoint.spec, endpoint) for endpoint in joined)
        self._by_slot = {endpoint.slot: endpoint for endpoint in self}
        self._by_address = {endpoint.id: endpoint for endpoint in self}
        self._by_tag = {tag: endpoint for tag, endpoint in self._by_tag.items() if endpoint in self}
        self._by_tag.update((response_ids.tag_of(endpoint), endpoint) for endpoint in joined)
        self._slots = np.array(sorted(self._by_slot), np.intp)
        self.changed_at = self._clock()
        self.refresh()
        # Endpoints leave first, because those that join may reuse their slots.
        for notify in self.on_leave:
            for endpoint in left:
                notify(endpoint)
        for notify in self.on_join:
            for endpoint in joined:
                notify(endpoint)

    def refresh(self) -> None:
        """Call this when an endpoint's `info` has changed, or when it has fallen asleep or woken."""
        self.base_models = frozenset().union(*(endpoint.info.models for endpoint in self))
        self.adapters = frozenset().union(*(endpoint.info.adapters for endpoint in self))
        self.engines = frozenset(rules_for(endpoint.info.engine).name for endpoint in self if endpoint.info.models)
        strict = (endpoint for endpoint in self if not rules_for(endpoint.info.engine).serves_any_name)
        self.strict_names = frozenset().union(*(endpoint.info.names for endpoint in strict))
        by_model: dict[str, list[int]] = {}
        for endpoint in self:
            if endpoint.info.root:
                by_model.setdefault(endpoint.info.model_key, []).append(endpoint.slot)
        self.by_model = {key: np.array(slots, np.intp) for key, slots in by_model.items()}
        self.revision += 1
        for notify in self.on_refresh:
            notify(self)


def _canonical(name: str) -> str:
    """An IPv6 address has many spellings, so it is rewritten in the one that endpoints use."""
    if name.count(":") < 2:
        return name
    host, _, port = name.removeprefix("[").partition("]")
    try:
        host = str(ipaddress.ip_address(host))
        return join_address(host, int(port[1:])) if port else host
    except ValueError:
        return name
