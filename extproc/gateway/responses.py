"""Finds errors and token usage in the engine's response body, in OpenAI's and Anthropic's formats.

Every streamed token is a chunk, so chunks are searched as bytes and never parsed. Generated text cannot match the
patterns by accident, because its quotes are escaped inside a JSON string.
"""

import re

CLOSING_EVENT = b"data: [DONE]\n\n"

_ERROR_PREFIXES = (b'data: {"error"', b"event: error")
_CLIENT_ERROR = re.compile(rb'"code": ?(?:400|413|422)\b|"invalid_request_error"')
_CACHED_TOKENS = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d{1,9})')
# Usage comes near the end of a response, so the pattern is tried on only this many of a chunk's last bytes.
_USAGE_TAIL_BYTES = 8192


def error_status(first_chunk: bytes) -> int | None:
    """The HTTP status for an event stream that opens with an error, or None if it opens normally.

    An engine sends status 200 before it starts work, so it can report a later failure only in the stream.
    """
    if not first_chunk.startswith(_ERROR_PREFIXES):
        return None
    return 400 if _CLIENT_ERROR.search(first_chunk) else 500


def cached_tokens(chunk: bytes) -> int | None:
    """The number of prompt tokens that the engine found in its cache, if this chunk reports it."""
    # This cheap test rules out most chunks. `find` is faster than `in`, which first tries its operand as an integer.
    if chunk.find(b'_tokens":') < 0:
        return None
    match = _CACHED_TOKENS.search(chunk, max(len(chunk) - _USAGE_TAIL_BYTES, 0))
    return int(match[1]) if match else None
