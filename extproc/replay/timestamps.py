"""Turns the timestamps of one trace file into seconds."""

from datetime import UTC, datetime
from typing import Any

_UNIX_UNITS = (1, 1e-3, 1e-6, 1e-9)
_UNIX_SECONDS = (1e9, 1e10)  # These are the years 2001 to 2286.


class Timestamps:
    """Numbers are in the format's unit, unless the file's first one is a Unix time in some other unit."""

    def __init__(self) -> None:
        self._unit: float | None = None

    def seconds(self, stamp: Any, unit: float) -> float | None:
        """`unit` is the format's, in seconds. Raises ValueError."""
        if stamp is None:
            return None
        try:
            number = float(stamp)
        except ValueError:
            return _from_date(stamp)
        if self._unit is None:
            earliest, latest = _UNIX_SECONDS
            self._unit = next((each for each in _UNIX_UNITS if earliest <= number * each < latest), unit)
        if not abs(number * self._unit) < _UNIX_SECONDS[1]:
            raise ValueError(f"the time {number:g} is out of range, or in another unit than the first row's")
        return number * self._unit


def _from_date(stamp: str) -> float:
    try:
        when = datetime.fromisoformat(stamp.strip().upper())
    except ValueError:
        raise ValueError(f"the time {stamp[:40]!r} is neither a number nor like 2024-05-31 18:15:46.68") from None
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
