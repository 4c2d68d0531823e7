"""Tries a whole set-up. The self-checks wait for traffic to show a fault, and the doctor needs no traffic."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from extproc.diagnostics.probe import EngineProbe, probe_token_ids
from extproc.scheduling.pool import Pool
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Checks, Finding
from extproc.tokenization.models import Models
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.store import TokenizerStore
from extproc.types import Endpoint

_CONCURRENT_PROBES = 32
_REPORT_ORDER = (
    "settings",
    "membership",
    "http",
    "metrics",
    "prefix-caching",
    "events",
    "replay",
    "layout",
    "tokenizer",
    "token-ids",
    "chat-template",
    "redis",
)


@dataclass(frozen=True, slots=True)
class Doctor:
    """Probes every engine and Redis, and adds what the running checks have found."""

    settings: Settings
    pool_id: str
    pool: Pool
    probe: EngineProbe
    models: Models
    store: TokenizerStore
    remote_tokenizer_on: Callable[[Endpoint], RemoteTokenizer]
    checks: Checks
    wait_for_start: Callable[[], Awaitable[None]]  # This waits, for a limited time, for the pool and the tokenizer.

    async def run(self) -> dict[str, Any]:
        await self.wait_for_start()
        endpoints = list(self.pool)
        limit = asyncio.Semaphore(_CONCURRENT_PROBES)
        results = await asyncio.gather(*(self._probe_engine(endpoint, limit) for endpoint in endpoints))
        found: list[tuple[Finding, str]] = []
        for endpoint, findings in zip(endpoints, results, strict=True):
            found += [(finding, endpoint.id) for finding in findings]
        if self.settings.redis_url:
            found.append((await self._probe_redis(), ""))

        # A running check is left out if a probe has already reported the same fault.
        failed = {finding.name for finding, _ in found if finding.level == "failure"}
        if "http" in failed:
            failed |= {"engine-api-key", "endpoints"}
        for check in self.checks.all():
            if check.detail and check.name not in failed:
                found.append((Finding(check.name, "warning" if check.ok else "failure", check.detail), ""))
            elif check.name == "membership":
                found.append((Finding("membership", "ok", f"Ready endpoints: {len(endpoints)}."), ""))
        return report(found)

    async def _probe_engine(self, endpoint: Endpoint, limit: asyncio.Semaphore) -> list[Finding]:
        async with limit:
            if endpoint not in self.pool:
                return []
            port_conflict = "event-ports" in self.checks.failing_for(endpoint.id)
            findings = [await self.probe.http(endpoint)]
            if findings[0].level != "failure":
                state = self.models.of(endpoint.info).state
                remote = self.remote_tokenizer_on(endpoint)
                findings += [each async for each in self.probe.caching(endpoint, port_conflict)]
                findings += [each async for each in probe_token_ids(endpoint, remote, state, self.store)]
            return findings

    async def _probe_redis(self) -> Finding:
        from extproc.replication.client import RedisClient, RedisError  # The Redis library is slow to import.

        try:
            client = RedisClient(self.settings, self.pool_id)
            try:
                await client.probe()
            finally:
                await client.close()
        except (RedisError, SettingsError) as error:
            return Finding("redis", "failure", f"{error} (Helm: the values under redis.)")
        return Finding("redis", "ok", f"{client.address} takes our writes, scripts and messages.")


def report(found: Iterable[tuple[Finding, str]]) -> dict[str, Any]:
    """Takes findings, each with its endpoint's address or "". Endpoints with the same finding share one entry."""
    addresses: dict[Finding, list[str]] = {}
    for finding, address in found:
        addresses.setdefault(finding, [])
        if address:
            addresses[finding].append(address)
    ordered = sorted(addresses, key=lambda finding: (*_REPORT_ORDER, finding.name).index(finding.name))
    entries = [{**asdict(each), "ok": each.level != "failure", "endpoints": addresses[each]} for each in ordered]
    return {"ok": all(entry["ok"] for entry in entries), "checks": entries}
