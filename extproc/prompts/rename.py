"""Changes the `model` of a request body and no other byte: key order and spacing can matter to the engine's cache."""

import codecs
import json
from collections.abc import Callable

import msgspec
import numpy as np


class _Body(msgspec.Struct):
    model: msgspec.Raw


_DECODER = msgspec.json.Decoder(_Body)


def rename(body: bytes, new_name: Callable[[str], str]) -> bytes | None:
    """None if the name stays, or the body has none."""
    try:
        raw = _DECODER.decode(memoryview(body)[3 * body.startswith(codecs.BOM_UTF8) :]).model
        old = msgspec.json.decode(raw, type=str)
    except (ValueError, RecursionError):
        return None
    if (new := new_name(old)) == old:
        return None
    # `raw` is a view into the body, so its address tells where the value is, whatever else looks like it.
    start = np.frombuffer(raw, np.uint8).ctypes.data - np.frombuffer(body, np.uint8).ctypes.data
    return body[:start] + json.dumps(new).encode() + body[start + len(raw) :]
