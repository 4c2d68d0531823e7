"""SGLang's rules, as of its release 1.0.1."""

from collections.abc import Callable
from types import MappingProxyType

from extproc.engine_rules.base import EngineRules, Json, Target
from extproc.types import Prompt

_ALWAYS_PRESENT = ("description", "name", "parameters")
_PRESENT_IF_SET = ("strict", "defer_loading")


class _Sglang(EngineRules):
    name = "sglang"
    metric_prefix = "sglang[:_]"
    metrics = MappingProxyType(
        {
            "cache_config_info": "cache_config",
            "page_size": "block_size",
            "num_pages": "blocks",
            "max_total_num_tokens": "cache_tokens",
            "prompt_tokens_total": "queried",
            "cached_tokens_total": "hit",
            "generation_tokens_total": "generated",
            "num_running_reqs": "running",
            "num_queue_reqs": "waiting",
            "token_usage": "usage",
            "hicache_host_total_tokens": "offload_tokens",
            # Its events describe only the full-attention layers, so these are the only sign of any others.
            "swa_available_tokens": "unreported_groups",
            "mamba_available_tokens": "unreported_groups",
        }
    )
    rank_label = "dp_rank"
    repeats_gauges = True  # Each tensor-parallel rank has a series.
    serves_any_name = True

    def target(self, prompt: Prompt, is_base_model: Callable[[str], bool]) -> Target:
        """An adapter is named as `model:adapter`, or else in `lora_path`. Any other name means the base model."""
        adapter = _adapter_in(prompt.model or "", is_base_model) or prompt.lora_path
        if prompt.extra_key:
            # This separates the cache as a salt does. Events do not carry it, so only routing history can match.
            return Target(adapter, f"{prompt.salt or ''}\0{prompt.extra_key}", exact=False)
        return Target(adapter, prompt.salt)

    def tools(self, body: Json) -> list[Json] | None:
        choice = body.get("tool_choice")
        tools = [] if choice == "none" else body.get("tools") or []
        if isinstance(choice, dict):
            tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
        return [_validated(tool) for tool in tools] or None


def _adapter_in(model: str, is_base_model: Callable[[str], bool]) -> str | None:
    if ":" not in model or is_base_model(model):
        return None
    base, _, adapter = model.rpartition(":")  # The base model's own name may have a colon.
    return (adapter if is_base_model(base) else model.partition(":")[2]).strip() or None


def _validated(tool: Json) -> Json:
    """Validation keeps the known keys in the client's order, and adds those that it left out after them."""
    given = dict(tool["function"])
    validated = {"type": tool.get("type", "function"), "function": given}
    if tool.get("defer_loading") is not None:
        validated["defer_loading"] = tool["defer_loading"]
    function = {
        key: value
        for key, value in given.items()
        if key in _ALWAYS_PRESENT or (key in _PRESENT_IF_SET and value is not None)
    }
    function |= {key: None for key in _ALWAYS_PRESENT if key not in function}
    if "defer_loading" in validated:
        function.setdefault("defer_loading", validated["defer_loading"])
    return validated | {"function": function}


SGLANG = _Sglang()
