"""The examination of a whole set-up. Self-checks wait for traffic to show a fault; this goes and tries each thing."""

import asyncio
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from extproc.engines.manager import EngineManager
from extproc.fleet import Fleet
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Checks, Finding
from extproc.telemetry.tasks import eventually
from extproc.tokenization.sources import TokenizerState
from extproc.types import Endpoint

_AT_ONCE = 32
_NAMING_SECONDS, _LOADING_SECONDS = 4.0, 120.0
_ORDER = (
    "settings",
    "membership",
    "http",
    "metrics",
    "prefix-caching",
    "events",
    "replay",
    "tokenizer",
    "token-ids",
    "chat-template",
    "redis",
)


async def examine(
    settings: Settings, pool: str, fleet: Fleet, engines: EngineManager, local: TokenizerState, checks: Checks
) -> dict[str, Any]:
    endpoints, turns = list(fleet.pool), asyncio.Semaphore(_AT_ONCE)
    if not settings.tokenizer and await eventually(
        lambda: any(each.facts.root for each in endpoints) or not endpoints, _NAMING_SECONDS
    ):
        await eventually(lambda: local.model or local.given_up or not endpoints, _LOADING_SECONDS)

    async def visit(endpoint: Endpoint) -> list[tuple[Finding, str]]:
        async with turns:
            if endpoint not in fleet.pool:
                return []
            findings = engines.examination(endpoint).run(
                local.model, "event-ports" in checks.failing_for(endpoint.address)
            )
            return [(finding, endpoint.address) async for finding in findings]

    found = [each for visited in await asyncio.gather(*map(visit, endpoints)) for each in visited]
    if settings.redis_url:
        found.append((await _redis(settings, pool), ""))
    failed = {finding.name for finding, _ in found if finding.level == "failure"}
    failed |= {"engine-api-key", "endpoints"} if "http" in failed else set()
    for check in checks.all():
        if check.detail and check.name not in failed:
            found.append((Finding(check.name, "warning" if check.ok else "failure", check.detail), ""))
        elif check.name == "membership":
            found.append((Finding("membership", "ok", f"Ready endpoints: {len(endpoints)}."), ""))
    return report(found)


def report(found: Iterable[tuple[Finding, str]]) -> dict[str, Any]:
    """Endpoints with the same finding share an entry."""
    subjects: dict[Finding, list[str]] = {}
    for finding, subject in found:
        subjects.setdefault(finding, []).extend(filter(None, [subject]))
    ordered = sorted(subjects, key=lambda each: (*_ORDER, each.name).index(each.name))
    entries = [{**asdict(each), "ok": each.level != "failure", "endpoints": subjects[each]} for each in ordered]
    return {"ok": all(entry["ok"] for entry in entries), "checks": entries}


async def _redis(settings: Settings, pool: str) -> Finding:
    from extproc.replication.client import RedisClient, RedisError  # The library is slow to load.

    try:
        link = RedisClient(settings, pool)
        try:
            await link.probe()
        finally:
            await link.close()
    except (RedisError, SettingsError) as error:
        return Finding("redis", "failure", f"{error} (Helm: the values under redis.)")
    return Finding("redis", "ok", f"{link.where} takes our writes, scripts and messages.")
