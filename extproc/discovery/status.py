"""Writes the status of the PrefixIndex resource, so that kubectl shows how routing is doing."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from datetime import UTC, datetime

from extproc.discovery.api import Api, ApiError, Json, Kind
from extproc.telemetry.checks import Checks

PREFIX_INDEXES = Kind("kvpick.dev", "v1alpha1", "prefixindexes")
INTERVAL_SECONDS = 10.0
# A replica takes over after this many reads that find no change. Counting reads needs no agreement between clocks.
_TAKE_OVER_AFTER_READS = 3


class StatusWriter:
    """Copies a summary of `/state` into the PrefixIndex. Every replica runs one, but only one of them writes.

    The status names its writer, which updates it at every interval. The other replicas only read it. If it stops
    changing, the writer has gone, and the first replica to notice takes over. A write carries the resource version that
    was read, so if two replicas try at once, the API server accepts only one.
    """

    def __init__(self, api: Api, name: str, state: Callable[[], Json], checks: Checks) -> None:
        self._api = api
        self._name = name
        self._state = state
        self._checks = checks
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(2)}"
        self._last_version = ""
        self._unchanged_reads = 0

    async def run(self) -> None:
        while True:
            await self.step()
            await asyncio.sleep(INTERVAL_SECONDS)

    async def step(self, dry_run: bool = False) -> None:
        """Read the PrefixIndex, and write its status if this replica is the writer.

        A dry run always sends the write, to test the permission, but the API server stores nothing.
        """
        problem = None
        try:
            body = await self._api.get(PREFIX_INDEXES, self._name)
            self._count_unchanged(body["metadata"]["resourceVersion"])
            old_status = body.get("status") or {}
            if dry_run or self._should_write(old_status):
                await self._api.replace_status(PREFIX_INDEXES, body | {"status": self._status(old_status)}, dry_run)
        except ApiError as error:
            # Other errors are not reported. A conflict is normal, and the `membership` check reports an API outage.
            if error.status == 404:
                problem = f"There is no PrefixIndex {self._name} to report to. Create it, or remove --prefix-index."
            elif error.status == 403:
                problem = str(error)
        self._checks.report("status", problem)

    def _count_unchanged(self, version: str) -> None:
        if version == self._last_version:
            self._unchanged_reads += 1
        else:
            self._last_version = version
            self._unchanged_reads = 0

    def _should_write(self, old_status: Json) -> bool:
        return old_status.get("writer") in (None, self._identity) or self._unchanged_reads >= _TAKE_OVER_AFTER_READS

    def _status(self, old_status: Json) -> Json:
        state = self._state()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            "readyEndpoints": len(state["endpoints"]),
            "indexedBlocks": sum(endpoint["blocks"] for endpoint in state["endpoints"]),
            "hitRate": "-" if state["hit_rate"] is None else f"{state['hit_rate']:.0%}",
            "writer": self._identity,
            "updatedAt": now,
            "conditions": _conditions(state["checks"], old_status, now),
        }


def _conditions(checks: list[Json], old_status: Json, now: str) -> list[Json]:
    """A `Healthy` condition that sums up the checks, followed by one condition for each check."""
    # A condition keeps its transition time for as long as its status stays the same.
    transition_times = {
        (old["type"], old["status"]): old["lastTransitionTime"] for old in old_status.get("conditions", ())
    }

    def condition(check_name: str, ok: bool, message: str) -> Json:
        condition_type = check_name.title().replace("-", "")  # For example, token-ids becomes TokenIds.
        return {
            "type": condition_type,
            "status": str(ok),
            "reason": "Passing" if ok else "Failing",
            "message": message,
            "lastTransitionTime": transition_times.get((condition_type, str(ok)), now),
        }

    failing = ", ".join(check["name"] for check in checks if not check["ok"])
    summary = f"Failing checks: {failing}." if failing else ""
    conditions = [condition("healthy", not failing, summary)]
    conditions += [condition(check["name"], check["ok"], check["detail"]) for check in checks]
    return conditions
