"""The parsers of flags' values. Each takes the user's text, and raises ValueError with a message for that user."""

import ipaddress
import json
import re
from typing import Any, Literal

_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_BYTES |= {unit + b: 1024**power for power, unit in enumerate(("ki", "mi", "gi"), 1) for b in ("", "b")}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600}
_MAX_WORKERS = 64


def ip(text: str) -> str:
    return str(ipaddress.ip_address(text.strip().strip("[]")))


def size(text: str) -> int:
    """Parse a size such as 1048576 or 64MiB, into bytes."""
    if (value := int(_quantity(text, _BYTES, "a size such as 1048576 or 64MiB"))) < 1:
        raise ValueError("a size must be at least one byte")
    return value


def duration(text: str) -> float:
    """Parse a time such as 30, 30s or 200ms, into seconds."""
    return _quantity(text, _SECONDS, "a time such as 30, 30s or 200ms")


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text.strip()) or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port number")
    return int(text)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def workers(text: str) -> int | Literal["auto"]:
    if text.strip().lower() == "auto":
        return "auto"
    if not re.fullmatch(r"[0-9]{1,2}", text.strip()) or int(text) > _MAX_WORKERS:
        raise ValueError(f"{text!r} is neither auto nor a number from 0 to {_MAX_WORKERS}")
    return int(text)


def objective(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"\s*([^=\s]+)\s*=\s*([-+]?[0-9]{1,9})\s*", text)):
        raise ValueError(f"{text!r} is not of the form NAME=PRIORITY")
    return match[1], int(match[2])


def pool(text: str) -> tuple[str, int | None]:
    """Only `doctor` takes a name with no port."""
    name, equals, number = (piece.strip() for piece in text.lower().partition("="))
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,252}", name):
        raise ValueError(f"{text!r} is not of the form NAME=PORT, with letters, digits, dots and dashes in NAME")
    return name, port(number) if equals else None


def per_model(text: str) -> tuple[str, str]:
    model, _, value = (piece.strip() for piece in text.partition("="))
    if not model or not value:
        raise ValueError(f"{text!r} is not of the form MODEL=VALUE")
    return model, value


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it must be a JSON object")
    return value


def _quantity(text: str, units: dict[str, Any], wanted: str) -> float:
    """Parse a number and scale it by its unit. `wanted` describes the expected form in the error message."""
    match = re.fullmatch(r"([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not {wanted}")
    return float(float(match[1]) * units[match[2]])
