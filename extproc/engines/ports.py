"""Where each endpoint's events are to be had.

A port named for the endpoint wins, then the flag's, then the one that the engine reports, then the usual one. Engines
that share a host may come out with the same port, and listening to it for both would credit one's cache to the other.
"""

from dataclasses import dataclass

from extproc.engines.info import Ports
from extproc.settings import Settings
from extproc.telemetry.checks import Checks
from extproc.types import Endpoint, join_address

USUAL_EVENTS_PORT = 5557


@dataclass(frozen=True, slots=True)
class Source:
    events: str
    replay: str | None


class EventPorts:
    def __init__(self, settings: Settings, checks: Checks) -> None:
        self._settings, self._checks = settings, checks
        self._reported: dict[Endpoint, Ports] = {}
        self._claims: dict[str, set[Endpoint]] = {}
        self._claimed: dict[Endpoint, str] = {}

    def reported(self, endpoint: Endpoint, ports: Ports | None) -> None:
        if ports:
            self._reported[endpoint] = ports

    def choose(self, endpoint: Endpoint) -> Source | None:
        member, settings = endpoint.spec, self._settings
        flags = [port and port + member.rank for port in (settings.kv_events_port, settings.kv_replay_port)]
        reported = self._reported.get(endpoint, (USUAL_EVENTS_PORT + member.rank, None))
        events, replay = member.events_port or flags[0] or reported[0], member.replay_port or flags[1] or reported[1]
        self._withdraw(endpoint)
        if not events:
            return None
        address = self._claimed[endpoint] = join_address(member.host, events)
        self._claims.setdefault(address, set()).add(endpoint)
        rivals = self._claims[address] - {endpoint}
        contested = any(rival.spec.events_port or not member.events_port for rival in rivals)
        problem = (
            f"Another endpoint may also publish at {address}. Give each its own port, as in HOST:PORT,events=PORT."
        )
        self._checks.report("event-ports", problem if contested else None, endpoint.address)
        return None if contested else Source(address, join_address(member.host, replay) if replay else None)

    def forget(self, endpoint: Endpoint) -> None:
        self._withdraw(endpoint)
        self._reported.pop(endpoint, None)

    def _withdraw(self, endpoint: Endpoint) -> None:
        if address := self._claimed.pop(endpoint, None):
            self._claims[address].discard(endpoint)
            if not self._claims[address]:
                del self._claims[address]
