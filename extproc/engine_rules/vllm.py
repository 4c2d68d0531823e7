"""vLLM's rules."""

from collections.abc import Callable
from types import MappingProxyType

from extproc.engine_rules.base import EngineRules, Json, Target
from extproc.types import Prompt


class _Vllm(EngineRules):
    name = "vllm"
    metric_prefix = "vllm:"
    metrics = MappingProxyType(
        {
            "cache_config_info": "cache_config",
            "prefix_cache_queries_total": "queried",
            "prefix_cache_hits_total": "hit",
            "external_prefix_cache_hits_total": "external_hit",
            "num_requests_running": "running",
            "num_requests_waiting": "waiting",
            "kv_cache_usage_perc": "usage",
            "gpu_cache_usage_perc": "usage",
            "lora_requests_info": "lora",
            "generation_tokens_total": "generated",
            "engine_sleep_state": "sleep_state",
            "spec_decode_num_drafts_total": "drafts",
        }
    )
    rank_label = "engine"
    repeats_gauges = False
    serves_any_name = False

    def target(self, prompt: Prompt, is_base_model: Callable[[str], bool]) -> Target:
        """An adapter has a model name of its own."""
        model = prompt.model
        return Target(model if model and not is_base_model(model) else None, prompt.salt)

    def tools(self, body: Json) -> list[Json] | None:
        return None if body.get("tools") is None else [_validated(tool) for tool in body["tools"]]

    def ignores_template(self, model: str) -> bool:
        """gpt-oss is served in the Harmony format. vLLM 0.35 mends its /tokenize, but an answer does not show that."""
        return "gpt-oss" in model.lower().replace("_", "-")


def _validated(tool: Json) -> Json:
    """Validation keeps only the known keys, in a fixed order."""
    given = tool["function"]
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    for key in ("strict", "defer_loading"):
        if given.get(key) is not None:
            function[key] = given[key]
    validated = {"type": "function", "function": function}
    if tool.get("defer_loading") is not None:
        validated["defer_loading"] = tool["defer_loading"]
        function.setdefault("defer_loading", tool["defer_loading"])
    return validated


VLLM = _Vllm()
