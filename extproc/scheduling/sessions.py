"""Session affinity: requests with the same value in the session header go to the same endpoint."""

from extproc.scheduling.filters import RuledOut
from extproc.scheduling.request import Choice
from extproc.types import Endpoint

_MAX_SESSIONS = 200_000


class Sessions:
    """Remembers the endpoint that each recent session is pinned to. A session is a keyed digest of its header."""

    def __init__(self) -> None:
        self._endpoints: dict[int, Endpoint] = {}  # The least recently used session comes first.
        self._sessions: dict[Endpoint, set[int]] = {}

    def endpoint_of(self, session: int | None) -> Endpoint | None:
        return None if session is None else self._endpoints.get(session)

    def on(self, endpoint: Endpoint) -> list[int]:
        return list(self._sessions.get(endpoint, ()))

    def override(self, choice: Choice, ruled_out: RuledOut | None = None) -> None:
        """Change the choice to its session's endpoint, if that is a candidate.

        The other candidates keep their costs, because a gateway may have to fall back on them.
        """
        pinned = self.endpoint_of(choice.request.session)
        if pinned is None or pinned.slot not in choice.costs.slots:
            return
        slots = choice.costs.slots.tolist()
        choice.endpoint = pinned
        choice.position = slots.index(pinned.slot)
        if ruled_out is not None:
            ruled_out.update(dict.fromkeys(set(slots) - {pinned.slot}, "the session lives elsewhere"))

    def pin(self, session: int, endpoint: Endpoint) -> None:
        self._unpin(session)
        self._endpoints[session] = endpoint
        self._sessions.setdefault(endpoint, set()).add(session)
        if len(self._endpoints) > _MAX_SESSIONS:
            self._unpin(next(iter(self._endpoints)))

    def remove(self, endpoint: Endpoint) -> None:
        for session in self._sessions.pop(endpoint, ()):
            del self._endpoints[session]

    def _unpin(self, session: int) -> None:
        if endpoint := self._endpoints.pop(session, None):
            self._sessions[endpoint].discard(session)
