"""The series on vLLM's `/metrics` page that a router reads, in the Prometheus text format."""

import json
from collections.abc import Mapping

from extproc.sim.config import EngineConfig
from extproc.sim.scheduler import Scheduler

Labels = Mapping[str, object]


def metrics_page(config: EngineConfig, scheduler: Scheduler) -> str:
    model_labels = {"engine": 0, "model_name": config.names[0]}
    cache_labels = {
        "block_size": config.block_size,
        "enable_prefix_caching": config.prefix_caching,
        "engine": 0,
        "num_gpu_blocks": config.num_blocks,
        "prefix_caching_hash_algo": "sha256",
        "sliding_window": None,
    }
    families = [
        _family("process_start_time_seconds", ({}, scheduler.started)),
        _family("vllm:num_requests_running", (model_labels, len(scheduler.running))),
        _family("vllm:num_requests_waiting", (model_labels, len(scheduler.waiting))),
        _family("vllm:kv_cache_usage_perc", (model_labels, scheduler.cache.in_use / scheduler.cache.capacity)),
        _family("vllm:prefix_cache_queries_total", (model_labels, scheduler.queried_tokens)),
        _family("vllm:prefix_cache_hits_total", (model_labels, scheduler.hit_tokens)),
        _family("vllm:cache_config_info", (cache_labels, 1)),
    ]
    if config.adapters:
        max_lora = len(config.adapters)
        samples = [
            ({"max_lora": max_lora, "running_lora_adapters": running, "waiting_lora_adapters": waiting}, timestamp)
            for (running, waiting), timestamp in scheduler.adapter_states.items()
        ]
        families.append(_family("vllm:lora_requests_info", *samples))
    return "".join(families)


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
