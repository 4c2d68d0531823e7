"""msgpack in bounded steps.

One call of the decoder holds the GIL, and eight million empty arrays would keep it for seconds and take 700 MB. So in
a large map, or a large array of more than scalars, each part is decoded only when it is asked for.
"""

import contextlib
from typing import Annotated, Any

import msgspec

SMALL_BYTES = 32 * 2**10  # Quick to decode and read, whatever it holds.
MAX_ITEMS = 2**17
_MAX_SCALARS = 2**21
_MAX_FIELDS = 32

_FLAT = msgspec.msgpack.Decoder(Annotated[list[int | bytes | None], msgspec.Meta(max_length=_MAX_SCALARS)] | str)
_PARTS = msgspec.msgpack.Decoder(
    Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_ITEMS)]
    | Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=_MAX_FIELDS)]
)


class TooLargeError(Exception):
    pass


def unpack(raw: bytes | msgspec.Raw) -> Any:
    """Raises TooLargeError, or ValueError if it is not msgpack. So may reading a part of its result."""
    if len(raw) <= SMALL_BYTES:
        return msgspec.msgpack.decode(raw)
    with contextlib.suppress(msgspec.ValidationError):
        return _FLAT.decode(raw)
    try:
        parts = _PARTS.decode(raw)
    except msgspec.ValidationError as error:
        raise TooLargeError from error
    return _Fields(parts) if isinstance(parts, dict) else map(unpack, parts)


class _Fields(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return unpack(super().__getitem__(name))

    def get(self, name: str, default: Any = None) -> Any:
        return default if (raw := super().get(name)) is None else unpack(raw)
