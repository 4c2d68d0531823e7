"""Writes the PrefixIndex's status, so that kubectl shows how routing is doing.

Every replica reads the object, and one writes it: the one that it names, or whichever first finds that it has stopped
changing. A write names the version that it read, so of two replicas that both try, only one succeeds.
"""

import asyncio
import secrets
import socket
from collections.abc import Callable
from datetime import UTC, datetime

from extproc.discovery.api import Api, ApiError, Json, Kind
from extproc.telemetry.checks import Checks

PREFIX_INDEXES = Kind("kvpick.dev", "v1alpha1", "prefixindexes")
INTERVAL_SECONDS = 10.0
_TAKE_OVER_AFTER = 3  # Readings that find no change. Counting them needs no agreement between clocks.


class StatusWriter:
    def __init__(self, api: Api, name: str, state: Callable[[], Json], checks: Checks) -> None:
        self._api, self._name, self._state, self._checks = api, name, state, checks
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(2)}"
        self._version, self._unchanged = "", 0

    async def run(self) -> None:
        while True:
            await self.step()
            await asyncio.sleep(INTERVAL_SECONDS)

    async def step(self, rehearse: bool = False) -> None:
        problem = None
        try:
            found = await self._api.get(PREFIX_INDEXES, self._name)
            version, old = found["metadata"]["resourceVersion"], found.get("status") or {}
            self._version, self._unchanged = version, self._unchanged + 1 if version == self._version else 0
            if rehearse or old.get("writer") in (None, self._identity) or self._unchanged >= _TAKE_OVER_AFTER:
                await self._api.replace_status(PREFIX_INDEXES, found | {"status": self._status(old)}, rehearse)
        except ApiError as error:
            if error.status == 404:
                problem = f"There is no PrefixIndex {self._name} to report to. Create it, or drop --prefix-index."
            elif error.status == 403:
                problem = str(error)
        self._checks.report("status", problem)

    def _status(self, old: Json) -> Json:
        state, now = self._state(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        since = {(each["type"], each["status"]): each["lastTransitionTime"] for each in old.get("conditions", ())}

        def condition(name: str, ok: bool, message: str) -> Json:
            kind = name.title().replace("-", "")
            reason, changed = "Passing" if ok else "Failing", since.get((kind, str(ok)), now)
            return {
                "type": kind,
                "status": str(ok),
                "reason": reason,
                "message": message,
                "lastTransitionTime": changed,
            }

        failing = ", ".join(check["name"] for check in state["checks"] if not check["ok"])
        return {
            "readyEndpoints": len(state["endpoints"]),
            "indexedBlocks": sum(endpoint["blocks"] for endpoint in state["endpoints"]),
            "hitRate": "-" if state["hit_rate"] is None else f"{state['hit_rate']:.0%}",
            "writer": self._identity,
            "updatedAt": now,
            "conditions": [
                condition("healthy", not failing, failing and f"Failing checks: {failing}."),
                *(condition(check["name"], check["ok"], check["detail"]) for check in state["checks"]),
            ],
        }
