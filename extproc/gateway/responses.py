"""Reads the engine's response body as it passes: the first token, errors, token usage and the end of a stream.

It knows the event streams of OpenAI's chat, completions and Responses APIs, and of Anthropic's Messages API. Every
streamed token is a chunk, so a chunk is only searched as bytes, unless that finds a word that an event of interest has.
"""

import re
from typing import Any

import msgspec

from extproc.types import FirstToken, ResponseEvent, ResponseStarted, Usage

_CLOSING_BYTES = (b"[DONE]", b'"message_stop"}')
_CLOSING_TAIL_BYTES = 24
_CLOSING_TYPES = ("response.completed", "response.incomplete")
_ERROR_TYPES = ("error", "response.failed")
# An engine may send these before it has begun the prompt.
_OPENING_TYPES = ("response.created", "response.queued", "response.in_progress", "message_start", "ping")
_CLIENT_ERROR_TYPES = ("invalid_request_error", "invalid_prompt", "BadRequestError")
_FIELDS_WITHOUT_DATA = (b":", b"event:", b"id:", b"retry:")
_MAX_LINE_BYTES = 2**18  # A longer line is not parsed. The Responses API repeats the whole request in some events.

_MAY_MATTER = re.compile(rb'error|"response\.')
_CACHED_TOKENS = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d{1,9})')
_COUNT = re.compile(rb'"\w+": ?(\d{1,9})')
# Usage comes near the end of a response, so the pattern is tried on only this many of a chunk's last bytes.
_USAGE_TAIL_BYTES = 8192


class EventStream:
    """Follows one `text/event-stream` body. An engine sends status 200 before it starts work, so errors come here."""

    def __init__(self, live: bool) -> None:
        """A body that is not `live` reaches us only when it has ended, so it does not show when a token came."""
        self.has_token = not live
        self.closed = False  # Many clients disconnect once they read the closing event, before the body has ended.
        self._partial_line = b""
        self._event_name = b""

    def read(self, chunk: bytes, last: bool = False) -> list[ResponseEvent]:
        if self._partial_line:
            chunk = self._partial_line + chunk
            self._partial_line = b""
        if not last and not chunk.endswith(b"\n"):
            chunk = self._hold_back_partial_line(chunk)
        if chunk[-_CLOSING_TAIL_BYTES:].rstrip().endswith(_CLOSING_BYTES):
            self.closed = True
        # `find` is faster than `in`, which first tries its operand as an integer.
        is_plain = chunk.find(b"error") < 0 and chunk.find(b'_tokens":') < 0 and chunk.find(b".failed") < 0
        if is_plain and self.has_token and not self._event_name:
            return []

        events: list[ResponseEvent] = usage(chunk)
        had_token = self.has_token
        for line in chunk.splitlines():
            if status := self._read_line(line):
                return [ResponseStarted(status, None)]
        return [FirstToken(), *events] if self.has_token and not had_token else events

    def _hold_back_partial_line(self, chunk: bytes) -> bytes:
        """A proxy may cut a stream anywhere, so the start of a line waits for its end."""
        start = chunk.rfind(b"\n") + 1
        if len(chunk) - start > _MAX_LINE_BYTES:
            return chunk
        self._partial_line = chunk[start:]
        return chunk[:start]

    def _read_line(self, line: bytes) -> int | None:
        """Returns an HTTP status if the line reports an error."""
        if line.startswith(b"event:"):
            name = line[len(b"event:") :].strip()
            self._event_name = name if name in (b"error", b"response.failed") else b""
        if not line or line.startswith(_FIELDS_WITHOUT_DATA):
            return None
        if self.has_token and not self._event_name and not _MAY_MATTER.search(line):
            return None
        data = _parse(line)
        if self._event_name or _is_error(data):
            self._event_name = b""
            return _status_of(data)
        self.closed = self.closed or data.get("type") in _CLOSING_TYPES
        self.has_token = self.has_token or not _is_opening(data)
        return None


def usage(chunk: bytes) -> list[ResponseEvent]:
    """The tokens that the engine found in its cache and that it generated, if this chunk reports either."""
    start = max(len(chunk) - _USAGE_TAIL_BYTES, 0)
    cached = _CACHED_TOKENS.search(chunk, start)
    at = max(chunk.rfind(b'"completion_tokens":', start), chunk.rfind(b'"output_tokens":', start))
    output = _COUNT.match(chunk, at) if at >= 0 else None
    if not cached and not output:
        return []
    return [Usage(int(cached[1]) if cached else None, int(output[1]) if output else None)]


def _parse(line: bytes) -> dict[str, Any]:
    try:
        return _object(msgspec.json.decode(line.removeprefix(b"data:"))) if len(line) <= _MAX_LINE_BYTES else {}
    except (ValueError, RecursionError):
        return {}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _first_choice(data: dict[str, Any]) -> dict[str, Any]:
    choices = data.get("choices")
    return _object(choices[0]) if isinstance(choices, list) and choices else {}


def _is_error(data: dict[str, Any]) -> bool:
    kinds = (data.get("type"), data.get("object"), _first_choice(data).get("finish_reason"))
    return bool(data.get("error")) or any(kind in _ERROR_TYPES for kind in kinds)


def _status_of(data: dict[str, Any]) -> int:
    error = _object(data.get("error")) or _object(_object(data.get("response")).get("error")) or data
    code = error.get("code")
    if isinstance(code, int):
        return 400 if 400 <= code < 500 and code not in (408, 429) else 500
    return 400 if code in _CLIENT_ERROR_TYPES or error.get("type") in _CLIENT_ERROR_TYPES else 500


def _is_opening(data: dict[str, Any]) -> bool:
    """A chat stream opens with a chunk that gives only the role."""
    filled = [name for name, value in _object(_first_choice(data).get("delta")).items() if value]
    return filled == ["role"] or data.get("type") in _OPENING_TYPES
