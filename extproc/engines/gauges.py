"""Reads the few values that we need from an engine's /metrics page, under vLLM's names or SGLang's.

A page has hundreds of lines and is read every second for every endpoint. Finding the wanted lines with one regular
expression takes 0.15 ms, where prometheus-client's parser takes 20 ms.
"""

import re
from dataclasses import dataclass

_VLLM_METRICS = (
    "cache_config_info",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "external_prefix_cache_hits_total",
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "lora_requests_info",
    "generation_tokens_total",
    "engine_sleep_state",
)
_SGLANG_METRICS = (
    "cache_config_info",
    "page_size",
    "num_pages",
    "max_total_num_tokens",
    "prompt_tokens_total",
    "cached_tokens_total",
    "generation_tokens_total",
    "num_running_reqs",
    "num_queue_reqs",
    "token_usage",
)
_WANTED_LINE = re.compile(
    rf"\n(?:process_(start_time_seconds)|vllm:({'|'.join(_VLLM_METRICS)})|sglang[:_]({'|'.join(_SGLANG_METRICS)}))"
    r"(\{[^\n]{0,16384}\})? +(\S{1,40})"
)
_LABEL = re.compile(r'\b(\w{1,64})="([^"]*)"')
_SLEEP_STATE = re.compile(r'sleep_state="(\w+)"')
_MAX_VALUE = 1e18


@dataclass(frozen=True, slots=True)
class Gauges:
    """One reading of a page. A field is None if the page does not give it."""

    started: float | None = None  # The Unix time at which the engine's process started.
    block_size: int | None = None
    blocks: int | None = None
    prefix_caching: bool | None = None
    queried: float | None = None  # The prompt tokens that the engine has looked up in its cache since it started.
    hit: float | None = None  # How many of those it found.
    running: float | None = None
    waiting: float | None = None
    usage: float | None = None  # The share of the cache that running requests hold.
    max_adapters: int | None = None
    active_adapters: frozenset[str] = frozenset()
    generated: float | None = None  # This counter of output tokens tells a steadily busy engine from frozen gauges.
    asleep: bool = False
    cache_dropped: bool = False  # The engine sleeps at level 1 or 2, which frees its KV cache.


class _Samples:
    """The labels and value of each wanted line of a page, by the metric's name without its prefix."""

    def __init__(self, page: str) -> None:
        self.by_name: dict[str, list[tuple[str, float]]] = {}
        # `findall` would hold the GIL for the whole page, and `finditer` lets other threads run.
        for line in _WANTED_LINE.finditer("\n" + page):
            *name, labels, text = line.groups("")
            try:
                value = float(text)
            except ValueError:
                continue
            if 0 <= value < _MAX_VALUE:
                self.by_name.setdefault("".join(name), []).append((labels, value))

    def total(self, *names: str) -> float | None:
        """The sum over the series of the first of these metrics that the page has."""
        for name in names:
            if name in self.by_name:
                return sum(value for _, value in self.by_name[name])
        return None

    def largest(self, *names: str) -> float | None:
        return max((value for name in names for _, value in self.by_name.get(name, ())), default=None)

    def labels(self, name: str) -> dict[str, str]:
        """The labels of the series with the largest value. vLLM keeps old LoRA series, and their value is a time."""
        if name not in self.by_name:
            return {}
        labels, _ = max(self.by_name[name], key=lambda sample: sample[1])
        return dict(_LABEL.findall(labels))


def parse(page: str) -> Gauges:
    samples = _Samples(page)
    cache = samples.labels("cache_config_info")
    block_size = _count(cache.get("block_size") or cache.get("page_size") or samples.largest("page_size"))
    blocks = cache.get("num_gpu_blocks") or cache.get("num_pages") or samples.largest("num_pages")
    if not blocks and block_size:
        blocks = (samples.largest("max_total_num_tokens") or 0) / block_size

    hit = samples.total("prefix_cache_hits_total", "cached_tokens_total")
    if hit is not None:
        hit += samples.total("external_prefix_cache_hits_total") or 0

    # vLLM has a series for each data-parallel rank, and they add up. SGLang's tensor-parallel ranks repeat one value.
    running = samples.total("num_requests_running")
    waiting = samples.total("num_requests_waiting")

    lora = samples.labels("lora_requests_info")
    adapters = f"{lora.get('running_lora_adapters', '')},{lora.get('waiting_lora_adapters', '')}".split(",")

    sleep_series = samples.by_name.get("engine_sleep_state", ())
    states = [(state, value) for labels, value in sleep_series for state in _SLEEP_STATE.findall(labels)]
    current_states = {state for state, value in states if value}
    asleep = "awake" not in current_states and any(state == "awake" for state, _ in states)

    return Gauges(
        started=samples.largest("start_time_seconds"),
        block_size=block_size,
        blocks=_count(blocks),
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
        queried=samples.total("prefix_cache_queries_total", "prompt_tokens_total"),
        hit=hit,
        running=samples.largest("num_running_reqs") if running is None else running,
        waiting=samples.largest("num_queue_reqs") if waiting is None else waiting,
        usage=samples.largest("kv_cache_usage_perc", "gpu_cache_usage_perc", "token_usage"),
        max_adapters=_count(lora.get("max_lora")),
        active_adapters=frozenset(name.strip() for name in adapters) - {""},
        generated=samples.total("generation_tokens_total"),
        asleep=asleep,
        cache_dropped=asleep and bool(current_states & {"weights_offloaded", "discard_all"}),
    )


def _count(value: str | float | None) -> int | None:
    """A positive whole number of a believable size, or None."""
    try:
        number = float(value or 0)
    except ValueError:
        return None
    return int(number) if 1 <= number < 1e9 else None
