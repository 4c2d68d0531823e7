"""The little that we read of an engine's response. Chunks are searched and never parsed, since each token is one."""

import re

CLOSING_EVENT = b"data: [DONE]\n\n"
_ERRORS = (b'data: {"error"', b"event: error")
# Generated text cannot pass for these, since its quotes are escaped.
_CLIENTS_FAULT = re.compile(rb'"code": ?(?:400|413|422)\b|"invalid_request_error"')
_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d{1,9})')
_USAGE_BYTES = 8192


def error_status(first_chunk: bytes) -> int | None:
    """An engine that fails after it has sent its headers can say so only in the stream."""
    if not first_chunk.startswith(_ERRORS):
        return None
    return 400 if _CLIENTS_FAULT.search(first_chunk) else 500


def cached_tokens(chunk: bytes) -> int | None:
    # On bytes, `in` first raises and catches a TypeError.
    found = chunk.find(b'_tokens":') >= 0 and _CACHED.search(chunk, max(len(chunk) - _USAGE_BYTES, 0))
    return int(found[1]) if found else None
