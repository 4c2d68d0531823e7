"""Reads the few values that we need from an engine's /metrics page, under the names in `engine_rules`.

A page has hundreds of lines and is read every second for every endpoint. Finding the wanted lines with one regular
expression takes 0.15 ms, where prometheus-client's parser takes 20 ms.
"""

import functools
import re
from dataclasses import dataclass

from extproc.engine_rules import ALL_RULES

_START_TIME = "process_start_time_seconds"
_WANTED_NAMES = "|".join(f"{rules.metric_prefix}(?:{'|'.join(rules.metrics)})" for rules in ALL_RULES)
_WANTED_LINE = re.compile(rf"\n({_START_TIME}|{_WANTED_NAMES})(\{{[^\n]{{0,16384}}\}})? +(\S{{1,40}})")
_RANK = re.compile(rf'\b(?:{"|".join(rules.rank_label for rules in ALL_RULES)})="(\d{{1,4}})"')
_UNKNOWN_OFFLOAD_FACTOR = 4  # An offload tier of unknown size is taken to be this many times the GPU's cache.
_LABEL = re.compile(r'\b(\w{1,64})="([^"]*)"')
_SLEEP_STATE = re.compile(r'sleep_state="(\w+)"')
_MAX_VALUE = 1e18


@dataclass(frozen=True, slots=True)
class Gauges:
    """One reading of a page. A field is None if the page does not give it."""

    started: float | None = None  # The Unix time at which the engine's process started.
    block_size: int | None = None
    blocks: int | None = None
    cache_tokens: int | None = None  # With several cache groups, this is less than the blocks can hold.
    match_unit: int | None = None
    offload_tokens: int = 0  # The size of the offload tiers that the engine itself runs.
    connector_tokens: int = 0  # The assumed size of whatever else has given it cache hits.
    speculates: bool = False
    unreported_groups: bool = False
    ranks: tuple[int, ...] = ()  # The data-parallel ranks on the page. Every other field is of one of them.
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
    """The labels and value of each wanted line of a page, by our name for the metric."""

    def __init__(self, page: str, rank: int | None) -> None:
        """If the page has several data-parallel ranks, only this one's lines are kept, or else the lowest one's."""
        lines = []
        # `findall` would hold the GIL for the whole page, and `finditer` lets other threads run.
        for line in _WANTED_LINE.finditer("\n" + page):
            name, labels, text = line.groups("")
            try:
                value = float(text)
            except ValueError:
                continue
            if 0 <= value < _MAX_VALUE:
                found = _RANK.search(labels)
                lines.append((*_our_name(name), int(found[1]) if found else None, labels, value))
        self.ranks = tuple(sorted({each for _, _, each, _, _ in lines if each is not None}))
        wanted = self.ranks if len(self.ranks) < 2 else (self.ranks[0] if rank is None else rank,)
        self.repeats_gauges = any(repeats for _, repeats, _, _, _ in lines)
        self.by_name: dict[str, list[tuple[str, float]]] = {}
        for name, _, line_rank, labels, value in lines:
            if line_rank is None or line_rank in wanted:
                self.by_name.setdefault(name, []).append((labels, value))

    def total(self, name: str) -> float | None:
        return sum(value for _, value in self.by_name[name]) if name in self.by_name else None

    def largest(self, name: str) -> float | None:
        return max((value for _, value in self.by_name.get(name, ())), default=None)

    def gauge(self, name: str) -> float | None:
        return self.largest(name) if self.repeats_gauges else self.total(name)

    def labels(self, name: str) -> dict[str, str]:
        """The labels of the series with the largest value. vLLM keeps old LoRA series, and their value is a time."""
        if name not in self.by_name:
            return {}
        labels, _ = max(self.by_name[name], key=lambda sample: sample[1])
        return dict(_LABEL.findall(labels))


@functools.cache
def _our_name(name: str) -> tuple[str, bool]:
    """Also returns whether the engine that has this metric repeats its gauges."""
    for rules in ALL_RULES:
        if prefix := re.match(rules.metric_prefix, name):
            return rules.metrics[name[prefix.end() :]], rules.repeats_gauges
    return name, False


def parse(page: str, rank: int | None = None) -> Gauges:
    samples = _Samples(page, rank)
    cache = samples.labels("cache_config")
    block_size = _count(cache.get("block_size") or cache.get("page_size") or samples.largest("block_size"))
    blocks = _count(cache.get("num_pages") or samples.largest("blocks"))
    if all_ranks := _count(cache.get("num_gpu_blocks")):
        blocks = all_ranks // max(len(samples.ranks), 1)
    if not blocks and block_size:
        blocks = _count((samples.largest("cache_tokens") or 0) / block_size)
    gpu_tokens = (block_size or 0) * (blocks or 0)

    hit = samples.total("hit")
    external_hit = samples.total("external_hit") or 0

    lora = samples.labels("lora")
    adapters = f"{lora.get('running_lora_adapters', '')},{lora.get('waiting_lora_adapters', '')}".split(",")

    sleep_series = samples.by_name.get("sleep_state", ())
    states = [(state, value) for labels, value in sleep_series for state in _SLEEP_STATE.findall(labels)]
    current_states = {state for state, value in states if value}
    asleep = "awake" not in current_states and any(state == "awake" for state, _ in states)

    return Gauges(
        started=samples.largest(_START_TIME),
        block_size=block_size,
        blocks=blocks,
        cache_tokens=_count(cache.get("kv_cache_size_tokens")),
        match_unit=_count(cache.get("prefix_match_unit")),
        offload_tokens=_count(samples.largest("offload_tokens")) or _offload_tokens(cache, block_size or 0, gpu_tokens),
        connector_tokens=_UNKNOWN_OFFLOAD_FACTOR * gpu_tokens if external_hit else 0,
        speculates="drafts" in samples.by_name,
        unreported_groups=bool(samples.largest("unreported_groups")),
        ranks=samples.ranks,
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
        queried=samples.total("queried"),
        hit=None if hit is None else hit + external_hit,
        running=samples.gauge("running"),
        waiting=samples.gauge("waiting"),
        usage=samples.largest("usage"),
        max_adapters=_count(lora.get("max_lora")),
        active_adapters=frozenset(name.strip() for name in adapters) - {""},
        generated=samples.total("generated"),
        asleep=asleep,
        cache_dropped=asleep and bool(current_states & {"weights_offloaded", "discard_all"}),
    )


def _offload_tokens(cache: dict[str, str], block_size: int, gpu_tokens: int) -> int:
    """vLLM gives the size of its CPU tier in blocks or in GiB. The bytes of a token are known only sometimes."""
    if blocks := _count(cache.get("num_cpu_blocks")):
        return blocks * block_size
    try:
        offload_bytes = float(cache.get("kv_offloading_size", "")) * 2**30
        gpu_bytes = cache.get("kv_cache_memory_bytes", "")
        factor = (
            offload_bytes / int(gpu_bytes) if gpu_bytes.isdecimal() else _UNKNOWN_OFFLOAD_FACTOR * (offload_bytes > 0)
        )
    except (ValueError, ZeroDivisionError):
        return 0
    return _count(factor * gpu_tokens) or 0


def _count(value: str | float | None) -> int | None:
    """A positive whole number of a believable size, or None."""
    try:
        number = float(value or 0)
    except ValueError:
        return None
    return int(number) if 1 <= number < 1e9 else None
