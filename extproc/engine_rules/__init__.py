"""Where vLLM and SGLang differ. Each has one module with all of its rules, and `base` says what the rules are.

The rules of a cache hit are in `extproc.index.layout`, since only vLLM reports more than full attention. Both engines'
event formats are in `extproc.index.decoding`, because an event does not say which engine sent it.
"""

from extproc.engine_rules.base import EngineRules
from extproc.engine_rules.sglang import SGLANG
from extproc.engine_rules.vllm import VLLM

__all__ = ["ALL_RULES", "SGLANG", "VLLM", "EngineRules", "rules_for"]

ALL_RULES = (VLLM, SGLANG)


def rules_for(owned_by: str) -> EngineRules:
    """`owned_by` is from /v1/models. Any engine that we do not know is taken to behave as vLLM does."""
    return SGLANG if owned_by == SGLANG.name else VLLM
