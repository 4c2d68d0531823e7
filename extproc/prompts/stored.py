"""Reads which stored response a request of the Responses API needs, and which it creates.

An engine takes a response's id from the request's `request_id` field, if there is one. That lets us choose the id
without seeing the response.
"""

import contextlib
import json
import re
from typing import Any
from urllib.parse import unquote

import msgspec

from extproc.prompts import apis
from extproc.prompts.errors import MAX_NAME_CHARACTERS, TokenizeError
from extproc.types import Request

_ID_IN_PATH = re.compile(r"/responses/([^/?]+)(?:/cancel|/input_items)?/?(?:\?|$)")
_ROUTES_THAT_ARE_NO_ID = ("render", "input_tokens", "compact")
_MAX_LENIENT_BYTES = 2**20  # Engines accept more than standard JSON, which is slow to read on the event loop.
_OBJECT_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{(?=\s*")')


class _Fields(msgspec.Struct):
    previous_response_id: Any = None
    request_id: Any = ""
    store: Any = True


_DECODER = msgspec.json.Decoder(_Fields)


def note_stored_responses(http: Request) -> None:
    """Set the request's `needs_response` and `creates_response`. This does not tokenize, so it works under overload."""
    if http.path and "/responses" not in http.path:
        return
    if (match := _ID_IN_PATH.search(http.path)) and match[1] not in _ROUTES_THAT_ARE_NO_ID:
        http.needs_response = _as_id(unquote(match[1]))
    elif fields := _read_fields(http.body):
        http.needs_response = _as_id(fields.previous_response_id)
        api = apis.find_api(http.path) if http.path else apis.infer_api(http.body, http.headers)
        if api and api.name == "responses" and fields.store is not False:
            is_left_open = fields.request_id == "" and _OBJECT_START.match(http.body)
            http.creates_response = "" if is_left_open else _as_id(fields.request_id)


def with_response_id(body: bytes, response_id: str) -> bytes:
    start = body.index(b"{") + 1
    return b"".join([body[:start], b'"request_id":', json.dumps(response_id).encode(), b",", body[start:]])


def _read_fields(body: bytes) -> _Fields | None:
    with contextlib.suppress(ValueError, RecursionError):
        return _DECODER.decode(body)
    if len(body) <= _MAX_LENIENT_BYTES:
        with contextlib.suppress(TokenizeError):
            return msgspec.convert(apis.parse(body), _Fields)
    return None


def _as_id(value: Any) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARACTERS else None
