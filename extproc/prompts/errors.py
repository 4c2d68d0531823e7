"""The errors of loading and tokenizing, and the limits on how much work one request may cost.

A request that passes a limit is not refused. It raises `TokenizeError`, and is then routed without its exact tokens.
"""

MAX_PROMPTS = 1024
MAX_MEDIA_ITEMS = 1024
MAX_CHARACTERS = 2**24
# This applies to the model's name and to the cache salt.
MAX_NAME_CHARACTERS = 1024
# This is twice the longest context length in use.
MAX_TOKENS = 2**21
# This bounds one call to the tokenizer, which cannot be interrupted and needs about 60 times its input in memory.
MAX_PIECE_BYTES = 2**22
# Parsing JSON holds the GIL, and each parsed value takes up to 70 bytes.
MAX_JSON_VALUES = 2**21
# This is the CPU time for one rendering of a chat template.
MAX_RENDER_SECONDS = 1.0


class LoadError(Exception):
    """A tokenizer or a chat template cannot be loaded. The message says why and what to do."""


class HubUnreachableError(LoadError):
    """The hub neither gave the files nor refused them, so a later attempt may work."""


class TokenizeError(Exception):
    """A request body gives no token ids.

    `reason` is one of a few fixed words, since it becomes a metric label. The message never quotes the prompt.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def invalid(message: str) -> TokenizeError:
    """The error for a body that an engine would refuse as well."""
    return TokenizeError("invalid-body", message)


def too_large(what: str) -> TokenizeError:
    """The error for a request that passes one of the limits above."""
    return TokenizeError("too-large", f"the request has too many {what}")
