"""How much work one request may cost. Past any of these it is routed without its exact tokens, and counted."""

from collections.abc import Iterable

from extproc.prompts.errors import TokenizeError
from extproc.types import Tokens

PROMPTS = MEDIA_ITEMS = 1024
TOKENS = 2**21  # Twice the longest context in use.
CHARACTERS = 2**24
PIECE_BYTES = 2**22  # Of text that cannot be cut. The tokenizer takes about 60 times that, and cannot be stopped.
NAME_CHARACTERS = 1024
JSON_VALUES = 2**21  # Parsing holds the GIL, and each value takes up to 70 bytes.
RENDER_SECONDS = 1.0  # Of CPU.


def too_large(what: str) -> TokenizeError:
    return TokenizeError("too-large", f"the request has too many {what}")


def collect(pieces: Iterable[Tokens]) -> list[Tokens]:
    """Stop encoding as soon as there are too many tokens, since other requests wait for the thread."""
    taken, tokens = [], 0
    for piece in pieces:
        if (tokens := tokens + len(piece)) > TOKENS:
            raise too_large("tokens")
        taken.append(piece)
    return taken
