"""The series on vLLM's `/metrics` page that a router reads, in the Prometheus text format."""

import json
from collections.abc import Callable, Mapping, Sequence

from extproc.sim.config import EngineConfig
from extproc.sim.scheduler import Scheduler

Labels = Mapping[str, object]


def metrics_page(config: EngineConfig, schedulers: Sequence[Scheduler]) -> str:
    def by_rank(name: str, read: Callable[[Scheduler], float]) -> str:
        model = config.names[0]
        return _family(name, *(({"engine": rank, "model_name": model}, read(s)) for rank, s in enumerate(schedulers)))

    families = [
        _family("process_start_time_seconds", ({}, schedulers[0].started)),
        by_rank("vllm:num_requests_running", lambda scheduler: len(scheduler.running)),
        by_rank("vllm:num_requests_waiting", lambda scheduler: len(scheduler.waiting)),
        by_rank("vllm:kv_cache_usage_perc", lambda scheduler: scheduler.cache.in_use / scheduler.cache.capacity),
        by_rank("vllm:prefix_cache_queries_total", lambda scheduler: scheduler.queried_tokens),
        by_rank("vllm:prefix_cache_hits_total", lambda scheduler: scheduler.hit_tokens),
        _family("vllm:cache_config_info", *((_cache_labels(config, rank), 1) for rank in range(config.ranks))),
    ]
    if config.speculation != "off":
        families.append(by_rank("vllm:spec_decode_num_drafts_total", lambda scheduler: scheduler.decode_steps))
    if config.adapters:
        # These series have no `engine` label, so each shows the latest time at which any rank was in that state.
        states = [state for scheduler in schedulers for state in scheduler.adapter_states.items()]
        max_lora = len(config.adapters)
        samples = [
            ({"max_lora": max_lora, "running_lora_adapters": running, "waiting_lora_adapters": waiting}, timestamp)
            for (running, waiting), timestamp in dict(sorted(states)).items()
        ]
        families.append(_family("vllm:lora_requests_info", *samples))
    return "".join(families)


def _cache_labels(config: EngineConfig, rank: int) -> Labels:
    groups = config.groups
    window_only = len(set(groups)) == 1 and groups[0].kind == "window"
    labels: dict[str, object] = {
        "block_size": config.block_size,
        "enable_prefix_caching": config.prefix_caching,
        "engine": rank,
        "num_gpu_blocks": config.num_blocks * config.ranks,
        "prefix_caching_hash_algo": "sha256",
        "sliding_window": groups[0].span if window_only else None,
    }
    if any(group.sparse for group in groups):
        labels["prefix_cache_retention_interval"] = config.retention_interval
    if "mamba" in config.cache_groups:
        labels |= {"mamba_block_size": config.block_size, "mamba_cache_mode": "align"}
    return labels


def _family(name: str, *samples: tuple[Labels, float]) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    text = f"# TYPE {name} {kind}\n"
    for labels, value in samples:
        text += f"{name}{_format_labels(labels)} {float(value)}\n"
    return text


def _format_labels(labels: Labels) -> str:
    if not labels:
        return ""
    pairs = [f"{name}={json.dumps(str(value), ensure_ascii=False)}" for name, value in labels.items()]
    return "{" + ",".join(pairs) + "}"
