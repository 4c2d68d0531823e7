"""Estimates an engine's cache size and speed from the totals on its /metrics page."""

import urllib.request
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from extproc.engines.gauges import parse
from extproc.replay.rows import TraceError

_MAX_BYTES = 4 * 2**20
_SECONDS = 10


def estimate(source: str) -> dict[str, float]:
    """The fields of `EngineModel` that the page at this URL, or in this file, gives. Raises TraceError."""
    try:
        if source.lower().startswith(("http://", "https://")):
            with urllib.request.urlopen(source, timeout=_SECONDS) as response:
                page = response.read(_MAX_BYTES)
        else:
            page = Path(source).read_bytes()
        text = page.decode("utf-8-sig").replace("\r", "")
        totals: defaultdict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name.partition(":")[2]] += sample.value
    except (OSError, ValueError) as error:
        raise TraceError(f"cannot read the metrics at {source}: {error}") from None

    found: dict[str, float] = {}
    gauges = parse(text)
    if gauges.block_size and gauges.blocks:
        found["cache_tokens"] = gauges.cache_tokens or gauges.block_size * gauges.blocks
    computed = totals["prefix_cache_queries_total"] - totals["prefix_cache_hits_total"]
    if computed > 0 and totals["request_prefill_time_seconds_sum"] > 0:
        found["prefill_rate"] = computed / totals["request_prefill_time_seconds_sum"]
    for name in ("time_per_output_token_seconds", "inter_token_latency_seconds"):
        if totals[f"{name}_sum"] > 0 and totals[f"{name}_count"] > 0:
            found["step_seconds"] = totals[f"{name}_sum"] / totals[f"{name}_count"]
    if not found:
        raise TraceError(f"{source} has none of the metrics of vLLM or SGLang; give the engine's /metrics page")
    return found
