"""One HTTP request's ext-proc conversation, as a state machine with no socket in it.

Messages from the gateway go into `receive`. Out come replies to send, in order, mixed with what the caller must
act on: `bytes` of a response to hand back; a `Request`, to be answered through `route` or `refuse`; `Responded`;
`FirstChunk`; and `Usage`.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from extproc.gateway import messages, responses
from extproc.types import Outcome, RefusedError, Request, Route

# The conformance suite's two test headers, and the one that asks its echo server to set a response header.
_SELECT, _REPORT, _ECHO = "test-epp-endpoint-selection", "x-conformance-test-served-endpoint", "x-echo-set-header"
_ALWAYS_READ = 64 * 1024  # So that large bodies cannot cost small ones their routing.
DEBUG = "x-kvpick"


class BodyMode(IntEnum):
    NONE = 0
    STREAMED = 1
    BUFFERED = 2
    BUFFERED_PARTIAL = 3
    FULL_DUPLEX_STREAMED = 4


_DUPLEX = int(BodyMode.FULL_DUPLEX_STREAMED)  # Reading an enum's member is slow, and each streamed token does.


@dataclass(frozen=True, slots=True)
class Rules:
    max_body_bytes: int
    # For gateways too old to state their modes in the first message.
    request_mode: int = BodyMode.FULL_DUPLEX_STREAMED
    response_mode: int = BodyMode.FULL_DUPLEX_STREAMED
    buffered_patience: float = 0.15
    conformance: bool = False
    debug_header: bool = False
    body_seconds: float = 30.0


@dataclass(slots=True)
class Buffer:
    """The room for request bodies, which all exchanges share."""

    free: int


@dataclass(frozen=True, slots=True)
class Responded:
    status: int
    served_by: str | None


class FirstChunk:
    """The first bytes of a streamed response. Its headers are no such sign: engines send them before any work."""


@dataclass(frozen=True, slots=True)
class Usage:
    cached_tokens: int


class Exchange:
    def __init__(self, rules: Rules, buffer: Buffer) -> None:
        self._rules, self._buffer = rules, buffer
        self._request_mode, self._response_mode = rules.request_mode, rules.response_mode
        self._request = Request("")
        self._chunks: list[bytes] = []
        self._original = b""  # The picker may put another body in the request.
        self._size = self._charged = 0
        self._passing = False  # It was routed before its body had all come.
        self._report: dict[str, str] = {}
        self._asked_in: str | None = None  # The phase of the message that completed the request.
        self._awaits_first_chunk = False
        self.refused: RefusedError | None = None
        self.outcome = Outcome.ABORTED  # What it would mean if the stream ended now.

    def receive(self, message: Any) -> list[Any]:
        phase = message.WhichOneof("request")
        if self.refused or phase is None:
            return []
        if phase == "response_body":
            return self._response_body(message.response_body)
        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._response_mode = message.protocol_config.response_body_mode
        if phase == "response_headers":
            return self._response_headers(message)
        if phase == "response_trailers":
            self.outcome = Outcome.DONE
            return [messages.proceed(phase)]
        if (subset := messages.read_subset(message)) is not None:
            self._request.subset = subset
        if phase == "request_headers":
            return [] if self._asked_in else self._request_headers(message.request_headers)
        if phase == "request_body":
            return self._request_body(message.request_body)
        if self._duplex and not self._asked_in:
            return self._ask(phase)
        return [messages.proceed(phase)]

    def route(self, route: Route) -> list[Any]:
        phase, body = self._asked_in, self._request.body
        assert phase is not None, "there is no request to route yet"
        rewritten, growth = body is not self._original, len(body) - len(self._original)
        self.release()  # The response may take minutes.
        if self._rules.debug_header:
            self._report[DEBUG] = "; ".join(f"{name}={value}" for name, value in route.summary().items())
        if self._rules.conformance:
            route.headers[_ECHO] = f"{_REPORT}:{route.addresses[0]}"
        if growth and (declared := _number(self._request.headers.get("content-length"))):
            route.headers["content-length"] = str(declared + growth)
        replies = [messages.destination("request_headers" if self._duplex else phase, route, self._forged())]
        if rewritten and not self._duplex:
            replies[0].request_body.response.body_mutation.body = body
        if not self._duplex or phase == "request_headers":
            return replies
        if phase == "request_body":
            return replies + messages.echo(phase, body, last=not self._passing)
        return replies + (messages.echo("request_body", body, last=False) if body else []) + [messages.proceed(phase)]

    def refuse(self, error: RefusedError) -> list[Any]:
        self.refused = error
        self.release()
        return [messages.refusal(error)]

    @property
    def collecting(self) -> bool:
        """Whether we hold a part of a body, and so must not wait for ever for the rest."""
        return bool(self._chunks)

    def give_up(self, reason: str) -> list[Any]:
        """Route on load, and pass the rest of the body as it comes."""
        self._request.skip_reason, self._passing = reason, True
        return self._ask("request_body")

    def release(self) -> None:
        self._chunks.clear()
        self._request.body = self._original = b""
        self._buffer.free += self._charged
        self._charged = 0

    @property
    def _duplex(self) -> bool:
        return self._request_mode == _DUPLEX

    def _request_headers(self, message: Any) -> list[Any]:
        headers = self._request.headers = messages.read_headers(message)
        self._request.path = headers.get(":path", "")
        if _number(headers.get("content-length")) > self._rules.max_body_bytes:
            return self._too_large()
        if not self._duplex:
            self._request.timeout = self._rules.buffered_patience  # Such a gateway waits only so long for an answer.
        if message.end_of_stream or self._request_mode in (BodyMode.NONE, BodyMode.STREAMED):
            return self._ask("request_headers")
        if self._duplex:
            return []
        # A buffering gateway sends the body only after this answer.
        return [messages.proceed("request_headers", remove=self._forged())]

    def _request_body(self, message: Any) -> list[Any]:
        if self._asked_in and not self._passing:
            # Envoy has been seen to repeat the last chunk of a duplex body.
            return [] if self._duplex else [messages.proceed("request_body")]
        chunk = message.body
        self._size += len(chunk)
        if self._size > self._rules.max_body_bytes:
            return self._too_large()
        if self._passing:
            self._passing = not message.end_of_stream
            return messages.echo("request_body", chunk, message.end_of_stream)
        self._chunks.append(chunk)
        self._charged += len(chunk)
        self._buffer.free -= len(chunk)
        if self._buffer.free < 0 and self._size > _ALWAYS_READ:
            self._request.skip_reason = "buffer-full"
        # A buffered body comes whole, without the end flag if trailers follow.
        if message.end_of_stream or not self._duplex:
            return self._ask("request_body")
        return self.give_up(self._request.skip_reason) if self._request.skip_reason else []

    def _response_headers(self, message: Any) -> list[Any]:
        headers = messages.read_headers(message.response_headers)
        streams = headers.get("content-type", "").startswith("text/event-stream")
        if message.response_headers.end_of_stream or not streams:
            self.outcome = Outcome.DONE  # An engine sends the headers of a whole response once it has computed it.
        elif self._response_mode == BodyMode.NONE:
            self.outcome = Outcome.UNSEEN
        self._awaits_first_chunk = streams and self._response_mode != BodyMode.BUFFERED
        responded = Responded(_number(headers.get(":status")), messages.read_served(message))
        if self._rules.conformance and responded.served_by:
            self._report[_REPORT] = responded.served_by
        # The news comes first: once the gateway has its answer, it may end the stream before we go on.
        return [responded, messages.proceed("response_headers", self._report)]

    def _response_body(self, message: Any) -> list[Any]:
        chunk, last = message.body, message.end_of_stream
        if self._response_mode == _DUPLEX:
            out = messages.echo("response_body", chunk, last) if last else [chunk]
        else:
            out = [messages.proceed("response_body")]
        if self._awaits_first_chunk and chunk:
            self._awaits_first_chunk = False
            if status := responses.error_status(chunk):
                return [Responded(status, None), *out]
            out.insert(0, FirstChunk())
        if (cached := responses.cached_tokens(chunk)) is not None:
            out.insert(0, Usage(cached))
        # Many clients hang up as soon as they read the closing event, before the engine ends the stream.
        if last or chunk.endswith(responses.CLOSING_EVENT):
            self.outcome = Outcome.DONE
        return out

    def _ask(self, phase: str) -> list[Any]:
        self._asked_in = phase
        self._request.body = self._original = b"".join(self._chunks)
        self._chunks.clear()
        if self._rules.conformance and (selected := messages.split_names(self._request.headers.get(_SELECT, ""))):
            self._request.subset = selected
        return [self._request]

    def _forged(self) -> list[str]:
        return [name for name in messages.ROUTING_HEADERS if name in self._request.headers]

    def _too_large(self) -> list[Any]:
        limit = self._rules.max_body_bytes
        return self.refuse(RefusedError(413, "rejected-too-large", f"The request body is over {limit} bytes."))


def _number(text: str | None) -> int:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 20 else 0
