"""Finds the `model` of a request or a response, and replaces it.

This runs on the event loop, for bodies of any size, so it does not parse and serialize them. That takes about five
times as long for a list of token ids, and over fifteen times for some other bodies. It finds the bytes of the value
instead, and leaves every other byte alone. There are three ways to find them, each tried if the one before fails:

1. msgspec skips over the body without building its values. This works for standard JSON.
2. Engines also accept a BOM, NaN, Infinity and lone surrogates. msgspec runs again on a copy in which those are
   replaced by standard JSON of the same length, so that positions in the copy are positions in the body.
3. The body may be only the start of an upload. Its top-level fields are read one at a time until `model` is found.
"""

import contextlib
import json
import re
from collections.abc import Callable
from urllib.parse import parse_qsl

import msgspec
import numpy as np

from extproc.prompts.errors import MAX_JSON_VALUES, MAX_NAME_CHARACTERS

# `model_of` runs for every request that is routed on load, so it reads less of a body than `rename` does.
_QUICK_BODY_BYTES = 2**22
_QUICK_SCAN_BYTES = 2**14

_STANDARD_REPLACEMENTS = {
    b"\xef\xbb\xbf": b"   ",
    b"NaN": b"100",
    b"Infinity": b"10000000",
    b"\\ud": b"\\u0",
    b"\\uD": b"\\u0",
}
# Both patterns allow a BOM.
_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_SEPARATOR = re.compile(r"(?:\xef\xbb\xbf)?\s*[{,:]\s*")


class _Body(msgspec.Struct):
    model: msgspec.Raw


class _MayName(msgspec.Struct):
    model: msgspec.Raw = msgspec.Raw()


class _Event(_MayName):
    """The Responses and Messages APIs name the model one level down."""

    response: _MayName | None = None
    message: _MayName | str | None = None


_EVENT_DECODER = msgspec.json.Decoder(_Event)
_STRICT_DECODER = msgspec.json.Decoder(_Body)
_LENIENT_DECODER = json.JSONDecoder()


def rename(body: bytes, new_name: Callable[[str], str]) -> bytes:
    """The body with its model renamed, or the same object if the name stays.

    The body may be truncated. Raises LookupError if no model is found.
    """
    # Engines also accept UTF-16 and UTF-32. The encoding is kept, because the rest of a truncated body will be in it.
    encoding = json.detect_encoding(body)
    is_utf8 = encoding.startswith("utf-8")
    try:
        utf8 = body if is_utf8 else body.decode(encoding).encode()
    except UnicodeError as error:
        raise LookupError("model") from error
    # A value takes at least a byte, so a scan of this many bytes stays within the limit on values.
    old, start, end = _find_model(utf8, scan_bytes=MAX_JSON_VALUES)
    new = new_name(old)
    if new == old:
        return body
    renamed = utf8[:start] + json.dumps(new).encode() + utf8[end:]
    return renamed if is_utf8 else renamed.decode().encode(encoding)


def rename_in_event(data: bytes, name: str) -> bytes:
    """The JSON of a server-sent event with this model. It is unchanged if it names none."""
    try:
        event = _EVENT_DECODER.decode(data)
    except (ValueError, RecursionError):
        return data
    for part in (event, event.response, event.message):
        if isinstance(part, _MayName) and part.model:
            start, end = _span_of(part.model, data)
            return data[:start] + json.dumps(name).encode() + data[end:]
    return data


def model_of(body: bytes, thorough: bool = False) -> str | None:
    """The model of a body. Unless `thorough`, only the beginning of a huge body is searched."""
    if len(body) > _QUICK_BODY_BYTES and not thorough:
        body = body[:_QUICK_SCAN_BYTES]
    try:
        encoding = json.detect_encoding(body)
        name, _, _ = _find_model(body if encoding == "utf-8" else body.decode(encoding).encode(), _QUICK_SCAN_BYTES)
    except (LookupError, UnicodeError):
        return None
    return name if len(name) <= MAX_NAME_CHARACTERS else None


def model_in_query(path: str) -> str | None:
    """A WebSocket has no body, and names its model in the URL."""
    return dict(parse_qsl(path.partition("?")[2])).get("model")


def _find_model(body: bytes, scan_bytes: int) -> tuple[str, int, int]:
    """The model's name, and the start and end of its JSON string in the body."""
    try:
        start, end = _find_span(body, scan_bytes)
        return msgspec.json.decode(body[start:end], type=str), start, end
    except (ValueError, RecursionError) as error:
        raise LookupError("model") from error


def _find_span(body: bytes, scan_bytes: int) -> tuple[int, int]:
    try:
        return _span_in_standard_json(body)
    except ValueError as error:
        # Searching further is of no use in valid JSON that has no model, or in a body that is not a JSON object.
        if isinstance(error, msgspec.ValidationError) or not _OBJECT_START.match(body):
            raise
    with contextlib.suppress(ValueError):
        return _span_in_standard_json(_standardized(body))
    return _span_in_truncated_json(body[:scan_bytes])


def _span_in_standard_json(body: bytes) -> tuple[int, int]:
    return _span_of(_STRICT_DECODER.decode(body).model, body)


def _span_of(value: msgspec.Raw, body: bytes) -> tuple[int, int]:
    # The value is a view into the body, so its address gives its position. A search could find the same text elsewhere.
    start = np.frombuffer(value, np.uint8).ctypes.data - np.frombuffer(body, np.uint8).ctypes.data
    return start, start + len(value)


def _standardized(body: bytes) -> bytes:
    for lenient, standard in _STANDARD_REPLACEMENTS.items():
        body = body.replace(lenient, standard)
    return body


def _span_in_truncated_json(body: bytes) -> tuple[int, int]:
    # In Latin-1 each byte is one character, so positions in the text are positions in the body.
    text = body.decode("latin-1")
    end = 0
    previous = None
    is_value = False  # Keys and values alternate.
    while separator := _SEPARATOR.match(text, end):
        start = separator.end()
        item, end = _LENIENT_DECODER.raw_decode(text, start)
        if is_value and previous == "model":
            return start, end
        previous = item
        is_value = not is_value
    raise ValueError("there is no model")
