"""The endpoint that each session lives on. Sessions are known by a keyed digest of their header's value."""

from extproc.types import Endpoint

MAX_SESSIONS = 200_000


class Sessions:
    def __init__(self) -> None:
        self._homes: dict[int, Endpoint] = {}  # Least recently used first.
        self._residents: dict[Endpoint, set[int]] = {}

    def home(self, session: int | None) -> Endpoint | None:
        return None if session is None else self._homes.get(session)

    def on(self, endpoint: Endpoint) -> list[int]:
        return list(self._residents.get(endpoint, ()))

    def settle(self, session: int, endpoint: Endpoint) -> None:
        self._leave(session)
        self._homes[session] = endpoint
        self._residents.setdefault(endpoint, set()).add(session)
        if len(self._homes) > MAX_SESSIONS:
            self._leave(next(iter(self._homes)))

    def forget(self, endpoint: Endpoint) -> None:
        for session in self._residents.pop(endpoint, ()):
            del self._homes[session]

    def _leave(self, session: int) -> None:
        if home := self._homes.pop(session, None):
            self._residents[home].discard(session)
