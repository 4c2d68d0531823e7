"""Gives a response the model name that the client asked for, after a rewrite changed it in the request."""

from extproc.prompts.rename import rename, rename_in_event

_MAX_HELD_BYTES = 8 * 2**20
_DATA = b"data:"


class ResponseRenamer:
    """Changes a response body as it passes. Bytes that may have the start of the name wait for the rest."""

    def __init__(self, name: str, is_event_stream: bool, may_hold: bool) -> None:
        """Only in duplex mode may bytes wait, because only then can they still be sent if trailers end the body."""
        self._name = name
        self._is_event_stream = is_event_stream
        self._limit = _MAX_HELD_BYTES if may_hold else 0
        self._held = bytearray()
        self._done = False

    def rename(self, chunk: bytes, last: bool) -> bytes:
        """The bytes to pass on now."""
        if self._done:
            return chunk
        is_first = not self._held
        self._held += chunk
        must_release = last or len(self._held) > self._limit
        if self._is_event_stream:
            return self._renamed_lines(chunk, must_release)
        if not is_first and not must_release:
            return b""  # Searching again after every chunk would take quadratic time.
        body = bytes(self._held)
        try:
            body = rename(body, lambda _: self._name)
        except LookupError:
            if not must_release:
                return b""
        self._done = True
        self._held.clear()
        return body

    def _renamed_lines(self, chunk: bytes, must_release: bool) -> bytes:
        if not must_release and b"\n" not in chunk:
            return b""
        end = len(self._held) if must_release else self._held.rfind(b"\n") + 1
        lines = bytes(self._held[:end]).splitlines(keepends=True)
        del self._held[:end]
        return b"".join(
            _DATA + rename_in_event(line[len(_DATA) :], self._name) if line.startswith(_DATA) else line
            for line in lines
        )
