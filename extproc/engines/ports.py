"""Decides which ports each endpoint's KV events are read from."""

from dataclasses import dataclass

from extproc.engines.info import ReportedPorts
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.types import Endpoint, join_address

_DEFAULT_EVENTS_PORT = 5557


@dataclass(frozen=True, slots=True)
class EventSource:
    """The `host:port` of an engine's event publisher, and of its replay buffer if it has one."""

    events: str
    replay: str | None


class EventPorts:
    """Takes the first port that is given by the endpoint's own options, the flags, the engine, or vLLM's default.

    Two engines on one host may end up with the same port. Subscribing to it for both would credit one engine's cache
    to the other, so such a conflict fails a check, and the port is used only for an endpoint that alone names it.
    """

    def __init__(self, settings: Settings, checks: Checks) -> None:
        self._settings = settings
        self._checks = checks
        self._reported: dict[Endpoint, ReportedPorts] = {}
        self._users: dict[str, set[Endpoint]] = {}
        self._addresses: dict[Endpoint, str] = {}

    def set_reported(self, endpoint: Endpoint, ports: ReportedPorts | None) -> None:
        if ports:
            self._reported[endpoint] = ports

    def choose(self, endpoint: Endpoint) -> EventSource | None:
        spec = endpoint.spec
        reported = self._reported.get(endpoint, ReportedPorts(_DEFAULT_EVENTS_PORT + spec.rank, None))
        events = spec.events_port or _plus_rank(self._settings.kv_events_port, spec.rank) or reported.events
        replay = spec.replay_port or _plus_rank(self._settings.kv_replay_port, spec.rank) or reported.replay
        if spec.shares_port and endpoint in self._reported:
            # The ports in its spec are only those of the lowest rank plus an offset.
            events = reported.events or events
            replay = reported.replay or replay
        self._release(endpoint)
        if not events:
            return None
        address = join_address(spec.host, events)
        self._addresses[endpoint] = address
        self._users.setdefault(address, set()).add(endpoint)
        others = self._users[address] - {endpoint}
        if any(other.spec.events_port or not spec.events_port for other in others):
            problem = (
                f"Another endpoint may also publish at {address}. Give each its own port, as in HOST:PORT,events=PORT."
            )
            self._checks.report("event-ports", problem, endpoint.id)
            return None
        self._checks.report("event-ports", None, endpoint.id)
        return EventSource(address, join_address(spec.host, replay) if replay else None)

    def remove(self, endpoint: Endpoint) -> None:
        self._release(endpoint)
        self._reported.pop(endpoint, None)

    def _release(self, endpoint: Endpoint) -> None:
        if address := self._addresses.pop(endpoint, None):
            self._users[address].discard(endpoint)
            if not self._users[address]:
                del self._users[address]


def _plus_rank(port: int | None, rank: int) -> int | None:
    return port + rank if port else None
