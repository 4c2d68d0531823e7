"""Changes the `model` of a request body and no other byte: key order and spacing can matter to the engine's cache."""

import contextlib
import json
import re
from collections.abc import Callable

import msgspec
import numpy as np

from extproc.prompts import limits

_PUNCTUATION = re.compile(r"(?:\xef\xbb\xbf)?\s*[{,:]\s*")


class _Body(msgspec.Struct):
    model: msgspec.Raw


_STRICT, _LENIENT = msgspec.json.Decoder(_Body), json.JSONDecoder()


def rename(body: bytes, new_name: Callable[[str], str]) -> bytes:
    """The same object if the name stays. The body may be cut short. Raises LookupError if it shows no model."""
    try:
        start, end = _find(body)
        old = msgspec.json.decode(body[start:end], type=str)
    except (ValueError, RecursionError) as error:
        raise LookupError("model") from error
    return body if (new := new_name(old)) == old else body[:start] + json.dumps(new).encode() + body[end:]


def _find(body: bytes) -> tuple[int, int]:
    with contextlib.suppress(ValueError):
        raw = _STRICT.decode(body).model
        # `raw` is a view into the body, so its address tells where the value is, whatever else looks like it.
        start = np.frombuffer(raw, np.uint8).ctypes.data - np.frombuffer(body, np.uint8).ctypes.data
        return start, start + len(raw)
    # Engines also take a BOM, NaN and lone surrogates. In Latin-1 each byte is a character, so positions agree.
    text, end, previous, is_value = body[: limits.JSON_VALUES].decode("latin-1"), 0, None, False
    while mark := _PUNCTUATION.match(text, end):
        item, end = _LENIENT.raw_decode(text, mark.end())
        if is_value and previous == "model":
            return mark.end(), end
        previous, is_value = item, not is_value
    raise ValueError("there is no model")
