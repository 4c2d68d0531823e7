"""msgpack in bounded steps.

One call of the decoder holds the GIL, and eight million empty arrays would keep it for seconds and take 700 MB. So a
large array of more than scalars is given as an iterator, which decodes each item when it is asked for.
"""

import contextlib
from typing import Annotated, Any

import msgspec

SMALL_BYTES = 32 * 2**10  # Quick to decode and read, whatever it holds.
MAX_ITEMS = 2**17
_MAX_SCALARS = 2**21
_MAX_FIELDS = 32
_MAX_DEPTH = 4  # Each level reads all that lies below it again.

_FLAT = msgspec.msgpack.Decoder(Annotated[list[int | bytes | None], msgspec.Meta(max_length=_MAX_SCALARS)] | str)
_PARTS = msgspec.msgpack.Decoder(
    Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_ITEMS)]
    | Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=_MAX_FIELDS)]
)


class TooLargeError(Exception):
    pass


def unpack(raw: bytes | msgspec.Raw, depth: int = 0) -> Any:
    """Raises TooLargeError, or ValueError if it is not msgpack. So may the iterators that it returns."""
    if len(raw) <= SMALL_BYTES:
        return msgspec.msgpack.decode(raw)
    with contextlib.suppress(msgspec.ValidationError):
        return _FLAT.decode(raw)
    try:
        parts = _PARTS.decode(raw)
    except msgspec.ValidationError as error:
        raise TooLargeError from error
    if depth > _MAX_DEPTH:
        raise TooLargeError
    if isinstance(parts, dict):
        return {name: unpack(part, depth + 1) for name, part in parts.items()}
    return (unpack(part, depth + 1) for part in parts)
