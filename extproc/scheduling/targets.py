"""Reads a request's model name by the rules of the engines that will serve it."""

from collections.abc import Callable

from extproc.engine_rules import ALL_RULES, VLLM
from extproc.engine_rules.base import Target
from extproc.scheduling.pool import Pool
from extproc.types import Prompt

ANY_NAME = "\0"  # In place of a model's name, this stands for the endpoints that serve a name which they do not list.


def find_target(prompt: Prompt, pool: Pool, events_name_adapter: Callable[[str], bool]) -> tuple[Target, str | None]:
    """Returns the adapter and the salt, and the name that an endpoint must serve.

    In a pool with both kinds of engine, vLLM's rules apply to a name that a vLLM engine lists.
    """
    lenient = next((rules for rules in ALL_RULES if rules.serves_any_name and rules.name in pool.engines), None)
    if lenient and (prompt.lora_path or prompt.model not in pool.strict_names):
        target = lenient.target(prompt, pool.base_models.__contains__)
        return target, target.adapter or (prompt.model if prompt.model in pool.base_models else ANY_NAME)

    def is_base_model(name: str) -> bool:
        # If no engine has listed its models, only KV events can tell an adapter from another name of the base model.
        return name in pool.base_models if pool.base_models else not events_name_adapter(name)

    return VLLM.target(prompt, is_base_model), prompt.model
