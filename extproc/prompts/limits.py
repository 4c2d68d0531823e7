"""How much work one request may cost. Past any of these it is routed without its exact tokens, and counted."""

from extproc.prompts.errors import TokenizeError

PROMPTS = MEDIA_ITEMS = 1024
TOKENS = 2**21  # Twice the longest context in use.
CHARACTERS = 2**24
NAME_CHARACTERS = 1024
JSON_VALUES = 2**21  # Parsing holds the GIL, and each value takes up to 70 bytes.
RENDER_SECONDS = 1.0  # Of CPU.


def too_large(what: str) -> TokenizeError:
    return TokenizeError("too-large", f"the request has too many {what}")
