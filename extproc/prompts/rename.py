"""Finds the `model` of a request body, and changes it and no other byte: order and spacing can matter to the cache."""

import contextlib
import functools
import json
import re
from collections.abc import Callable

import msgspec
import numpy as np

from extproc.prompts import limits

_QUICK_BODY, _QUICK_SCAN = 2**22, 2**14  # The search runs on the event loop.
# Engines also take a BOM, NaN and lone surrogates. Each gives way to strict JSON of the same length.
_MASKS = {b"\xef\xbb\xbf": b"   ", b"NaN": b"100", b"Infinity": b"10000000", b"\\ud": b"\\u0", b"\\uD": b"\\u0"}
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_PUNCTUATION = re.compile(r"(?:\xef\xbb\xbf)?\s*[{,:]\s*")


class _Body(msgspec.Struct):
    model: msgspec.Raw


_STRICT, _LENIENT = msgspec.json.Decoder(_Body), json.JSONDecoder()


def rename(body: bytes, new_name: Callable[[str], str]) -> bytes:
    """The same object if the name stays. The body may be cut short. Raises LookupError if it shows no model."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):  # Engines also take UTF-16 and UTF-32.
        try:
            plain = body.decode(encoding).encode()
        except UnicodeError as error:
            raise LookupError("model") from error
        renamed = _rename(plain, new_name)
        return body if renamed is plain else renamed.decode().encode(encoding)
    return _rename(body, new_name)


def _rename(body: bytes, new_name: Callable[[str], str]) -> bytes:
    old, start, end = _model(body, limits.JSON_VALUES)
    return body if (new := new_name(old)) == old else body[:start] + json.dumps(new).encode() + body[end:]


def model_of(body: bytes) -> str | None:
    """For a body that is not otherwise read. In a huge or damaged one, only the beginning is searched."""
    try:
        name, _, _ = _model(body if len(body) <= _QUICK_BODY else body[:_QUICK_SCAN], _QUICK_SCAN)
    except LookupError:
        return None
    return name if len(name) <= limits.NAME_CHARACTERS else None


def _model(body: bytes, scan_bytes: int) -> tuple[str, int, int]:
    try:
        start, end = _find(body, scan_bytes)
        return msgspec.json.decode(body[start:end], type=str), start, end
    except (ValueError, RecursionError) as error:
        raise LookupError("model") from error


def _find(body: bytes, scan_bytes: int) -> tuple[int, int]:
    try:
        return _span(body)
    except ValueError as error:
        if isinstance(error, msgspec.ValidationError) or not _OPENING.match(body):
            raise
    with contextlib.suppress(ValueError):
        return _span(functools.reduce(lambda masked, pair: masked.replace(*pair), _MASKS.items(), body))
    # It may be cut short. In Latin-1 each byte is a character, so positions agree.
    text, end, previous, is_value = body[:scan_bytes].decode("latin-1"), 0, None, False
    while mark := _PUNCTUATION.match(text, end):
        item, end = _LENIENT.raw_decode(text, mark.end())
        if is_value and previous == "model":
            return mark.end(), end
        previous, is_value = item, not is_value
    raise ValueError("there is no model")


def _span(body: bytes) -> tuple[int, int]:
    raw = _STRICT.decode(body).model
    # `raw` is a view into the body, so its address tells where the value is, whatever else looks like it.
    start = np.frombuffer(raw, np.uint8).ctypes.data - np.frombuffer(body, np.uint8).ctypes.data
    return start, start + len(raw)
