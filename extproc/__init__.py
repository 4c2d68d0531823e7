"""kvpick: a cache-aware Endpoint Picker for the Kubernetes Gateway API Inference Extension.

The names below are the whole public library. They load on first use, so that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from extproc.library import PrefixIndex, Tokenized, Tokenizer
    from extproc.prompts.errors import LoadError, TokenizeError

__all__ = ["LoadError", "PrefixIndex", "TokenizeError", "Tokenized", "Tokenizer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("extproc.prompts.errors" if "Error" in name else "extproc.library"), name)
