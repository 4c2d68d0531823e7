"""The part of vLLM's `/metrics` page that a router reads."""

import json

from extproc.sim.config import EngineConfig
from extproc.sim.scheduler import Scheduler


def metrics_page(config: EngineConfig, scheduler: Scheduler) -> str:
    lines = []

    def family(name: str, *samples: tuple[dict[str, object], float]) -> None:
        lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
        for labels, value in samples:
            pairs = ",".join(f"{key}={json.dumps(str(label), ensure_ascii=False)}" for key, label in labels.items())
            lines.append(f"{name}{{{pairs}}} {float(value)}" if pairs else f"{name} {float(value)}")

    model: dict[str, object] = {"engine": 0, "model_name": config.names[0]}
    cache: dict[str, object] = {
        "block_size": config.block_size,
        "enable_prefix_caching": config.prefix_caching,
        "engine": 0,
        "num_gpu_blocks": config.num_blocks,
        "prefix_caching_hash_algo": "sha256",
        "sliding_window": None,
    }
    family("process_start_time_seconds", ({}, scheduler.started))
    family("vllm:num_requests_running", (model, len(scheduler.running)))
    family("vllm:num_requests_waiting", (model, len(scheduler.waiting)))
    family("vllm:kv_cache_usage_perc", (model, scheduler.cache.in_use / scheduler.cache.capacity))
    family("vllm:prefix_cache_queries_total", (model, scheduler.queried_tokens))
    family("vllm:prefix_cache_hits_total", (model, scheduler.hit_tokens))
    family("vllm:cache_config_info", (cache, 1))
    if slots := len(config.adapters):
        states: list[tuple[dict[str, object], float]] = [
            ({"max_lora": slots, "running_lora_adapters": running, "waiting_lora_adapters": waiting}, when)
            for (running, waiting), when in scheduler.adapter_states.items()
        ]
        family("vllm:lora_requests_info", *states)
    return "\n".join(lines) + "\n"
