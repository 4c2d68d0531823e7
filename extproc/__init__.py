"""kvpick: a cache-aware Endpoint Picker for the Kubernetes Gateway API Inference Extension.

The names in `__all__` are the whole public library. They are imported on first use, so that the command starts quickly.

To read the code, start at `picker`, which takes one request from its body to an endpoint. `app` builds and runs it.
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
    module = "extproc.prompts.errors" if name.endswith("Error") else "extproc.library"
    return getattr(importlib.import_module(module), name)
