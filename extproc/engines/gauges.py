"""The few facts that we need from an engine's metrics page, under vLLM's names or SGLang's.

A page has hundreds of lines and is read every second for every endpoint, so the lines are found by name and the rest
is never parsed.
"""

import re
from dataclasses import dataclass

_WANTED = re.compile(
    r"\n(?:process_(start_time_seconds)|vllm:(cache_config_info|prefix_cache_(?:queries|hits)_total"
    r"|external_prefix_cache_hits_total|num_requests_(?:running|waiting)|(?:kv|gpu)_cache_usage_perc|lora_requests_info"
    r"|generation_tokens_total|engine_sleep_state)"
    r"|sglang[:_](cache_config_info|page_size|num_pages|max_total_num_tokens|(?:prompt|cached|generation)_tokens_total"
    r"|num_(?:running|queue)_reqs|token_usage))(\{[^\n]{0,16384}\})? +(\S{1,40})"
)
_LABEL = re.compile(r'\b(\w{1,64})="([^"]*)"')
_STATE = re.compile(r'sleep_state="(\w+)"')
_LARGEST = 1e18

Samples = dict[str, list[tuple[str, float]]]


@dataclass(frozen=True, slots=True)
class Gauges:
    """None where the page does not say."""

    started: float | None = None
    block_size: int | None = None
    blocks: int | None = None
    prefix_caching: bool | None = None
    queried: float | None = None  # Prompt tokens looked up in the cache, ever.
    hit: float | None = None
    running: float | None = None
    waiting: float | None = None
    usage: float | None = None  # The share of the cache that running requests hold.
    max_adapters: int | None = None
    active_adapters: frozenset[str] = frozenset()
    generated: float | None = None  # Output tokens, ever. It tells a steadily busy engine from frozen gauges.
    asleep: bool = False
    emptied: bool = False  # It sleeps so deeply that it has given up its cache.


def parse(page: str) -> Gauges:
    samples: Samples = {}
    for line in _WANTED.finditer("\n" + page):  # Unlike `findall`, it lets other threads run.
        *name, labels, text = line.groups("")
        try:
            value = float(text)
        except ValueError:
            continue
        if 0 <= value < _LARGEST:
            samples.setdefault("".join(name), []).append((labels, value))

    def total(*names: str) -> float | None:
        found = next((samples[name] for name in names if name in samples), None)
        return found and sum(value for _, value in found)  # type: ignore[return-value]

    def most(*names: str) -> float | None:
        return max((value for name in names for _, value in samples.get(name, ())), default=None)

    cache, adapters = _newest_labels(samples, "cache_config_info"), _newest_labels(samples, "lora_requests_info")
    size = _count(cache.get("block_size") or cache.get("page_size") or most("page_size"))
    pages = (most("max_total_num_tokens") or 0) / size if size else None
    hit = total("prefix_cache_hits_total", "cached_tokens_total")
    names = ",".join(adapters.get(f"{state}_lora_adapters", "") for state in ("running", "waiting"))
    sleep = samples.get("engine_sleep_state", ())
    states = [(state, value) for labels, value in sleep for state in _STATE.findall(labels)]
    now = {state for state, value in states if value}
    asleep = "awake" not in now and any(state == "awake" for state, _ in states)
    return Gauges(
        started=most("start_time_seconds"),
        block_size=size,
        blocks=_count(cache.get("num_gpu_blocks") or cache.get("num_pages") or most("num_pages") or pages),
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
        queried=total("prefix_cache_queries_total", "prompt_tokens_total"),
        hit=None if hit is None else hit + (total("external_prefix_cache_hits_total") or 0),
        running=total("num_requests_running") if "num_requests_running" in samples else most("num_running_reqs"),
        waiting=total("num_requests_waiting") if "num_requests_waiting" in samples else most("num_queue_reqs"),
        usage=most("kv_cache_usage_perc", "gpu_cache_usage_perc", "token_usage"),
        max_adapters=_count(adapters.get("max_lora")),
        active_adapters=frozenset(filter(None, map(str.strip, names.split(",")))),
        generated=total("generation_tokens_total"),
        asleep=asleep,
        emptied=asleep and bool(now & {"weights_offloaded", "discard_all"}),
    )


def _newest_labels(samples: Samples, name: str) -> dict[str, str]:
    """The adapter gauge's value is a time, and its old series stay on the page."""
    return dict(_LABEL.findall(max(samples[name], key=lambda sample: sample[1])[0])) if name in samples else {}


def _count(value: str | float | None) -> int | None:
    try:
        return int(float(value or 0)) if 1 <= float(value or 0) < 1e9 else None
    except ValueError:
        return None
