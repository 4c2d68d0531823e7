"""The ext-proc protocol for one HTTP request, as a state machine with no I/O.

The gateway opens one gRPC stream for each HTTP request. It sends a message for each phase: the request's headers, body
and trailers, and then the response's. `Exchange.receive` takes one message and returns the `Event`s that it causes.

The request's body mode decides when we route, and which reply carries the destination:

- FULL_DUPLEX_STREAMED: the gateway sends the headers and every chunk without waiting for replies, and keeps no copy.
  We route when the body ends, put the destination in the reply to the headers, and then send the body back.
- BUFFERED and BUFFERED_PARTIAL: the gateway waits for our reply to the headers, and then sends the body as one message.
  The reply to the body carries the destination.
- NONE and STREAMED: the gateway chooses the upstream as soon as we reply to the headers, so we route without the body.

A WebSocket upgrade is routed on its headers in every mode, because the client sends nothing more until it is answered.

The request and the response each have their own state, because an engine may respond before the request has ended.

The request (`RequestState`):

    READING     -> COMPLETE     The body ended, or there is none to wait for. The `Request` is emitted.
    READING     -> FORWARDING   `give_up`: the body is too slow, or the buffer is full. The `Request` is emitted.
    READING     -> UPGRADED     The headers ask for a WebSocket. The `Request` is emitted.
    FORWARDING  -> COMPLETE     The last chunk of the body arrived, or the trailers did.
    any state   -> REFUSED      `refuse`: the body is too large, or the picker rejected the request.

Only leaving READING emits the `Request`, so it is emitted at most once. In REFUSED every message is ignored.

The response's headers cause `ResponseStarted`. If it is an event stream, `responses.EventStream` finds the later events
in its body.

`Exchange.outcome` says how the request would count if the stream ended now. It starts as ABORTED. It becomes DONE once
the engine has finished, or UNSEEN if the gateway will not show us the end. `close` gives the last events.

A message that is repeated or out of order never raises. Every streamed token passes through `receive` and
`_on_response_body`, so those two do as little as they can.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any

from extproc.gateway import messages, responses
from extproc.gateway.renaming import ResponseRenamer
from extproc.gateway.wire import ProcessingRequest, ProcessingResponse
from extproc.prompts.stored import with_response_id
from extproc.types import (
    RETRY_HEADERS,
    SILENCE_SECONDS,
    Clock,
    Outcome,
    RefusedError,
    Request,
    ResponseEvent,
    ResponseHidden,
    ResponseStarted,
    Route,
    Stalled,
)

_DEBUG_HEADER = "x-kvpick"
# The conformance suite names the endpoints to choose from in the first header, and reads the endpoint that served in
# the second. The third asks the suite's echo server to set a response header.
_CONFORMANCE_SUBSET = "test-epp-endpoint-selection"
_CONFORMANCE_SERVED = "x-conformance-test-served-endpoint"
_CONFORMANCE_ECHO = "x-echo-set-header"
# A body up to this size is read even when the buffer is full, so that large requests cannot spoil small ones' routing.
SMALL_BODY_BYTES = 64 * 1024
_STALL_IN_GAPS = 4  # A stream has stalled if its last pause was this many times its usual one.

# A chunk of the response body, other than the last. It is not yet a reply, so that the outbox can join it to others.
ResponseChunk = bytes

# The caller handles each event in order:
# - ProcessingResponse: send it to the gateway.
# - ResponseChunk: send it back to the gateway.
# - Request: ask the picker, call `route` or `refuse`, and send the replies that it returns.
# - ResponseEvent: tell the picker.
Event = ProcessingResponse | ResponseChunk | Request | ResponseEvent


class BodyMode(IntEnum):
    """Envoy's `ProcessingMode.BodySendMode`."""

    NONE = 0
    STREAMED = 1
    BUFFERED = 2
    BUFFERED_PARTIAL = 3
    FULL_DUPLEX_STREAMED = 4


class RequestState(Enum):
    READING = auto()  # We are waiting for the headers, or collecting the body.
    FORWARDING = auto()  # The request was emitted before its body ended. Later chunks are sent straight back.
    UPGRADED = auto()  # The chunks are WebSocket frames, which are sent straight back and have no limit in total.
    COMPLETE = auto()  # The request was emitted, and we need no more of its body.
    REFUSED = auto()  # We answered the client ourselves.


# Every streamed token is checked against these, and looking up a member on its enum class is slow in Python 3.11.
_DUPLEX = int(BodyMode.FULL_DUPLEX_STREAMED)
_REFUSED = RequestState.REFUSED


@dataclass(frozen=True, slots=True)
class Rules:
    """The settings that apply to every exchange."""

    max_body_bytes: int
    # These modes are assumed for gateways too old to state their own in the first message.
    request_mode: int = BodyMode.FULL_DUPLEX_STREAMED
    response_mode: int = BodyMode.FULL_DUPLEX_STREAMED
    pick_timeout: float = 0.15  # Seconds that a pick may take outside duplex mode, where the gateway times our reply.
    conformance: bool = False  # Whether to obey the conformance suite's test headers.
    debug_header: bool = False  # Whether to describe the pick in a response header.
    body_timeout: float = 30.0  # Seconds to wait for a request's body before we route without it.


@dataclass(slots=True)
class Buffer:
    """The memory budget for request bodies, in bytes, which all exchanges share. Small bodies may overdraw it."""

    free: int


class Exchange:
    """The state of one ext-proc stream. The caller must call `release` when the stream ends, however it ends."""

    def __init__(self, rules: Rules, buffer: Buffer, clock: Clock = time.monotonic) -> None:
        self._rules = rules
        self._clock = clock
        self._buffer = buffer
        self._request_mode = rules.request_mode
        self._response_mode = rules.response_mode

        self._request_state = RequestState.READING
        self._request = Request("")
        self._emitted_in: str | None = None  # The phase in which the `Request` was emitted.
        self._chunks: list[bytes] = []
        self._original_body = b""  # The picker replaces the request's body when it rewrites the model name.
        self._content_length: int | None = None  # It is None until the headers come, and 0 if they give no length.
        self.received_bytes = 0
        self._buffered_bytes = 0  # What this exchange has taken from the shared buffer.
        self.refusal: RefusedError | None = None

        self._event_stream: responses.EventStream | None = None
        self._renamer: ResponseRenamer | None = None
        self._responded_at: float | None = None
        self._last_chunk_at = 0.0
        self._response_chunks = 0
        self._added_response_headers: dict[str, str] = {}
        self.outcome = Outcome.ABORTED

    @property
    def collecting(self) -> bool:
        """Whether we hold the start of a body. The caller must then call `give_up` if the rest takes too long."""
        return bool(self._chunks)

    @property
    def body_to_come(self) -> int | None:
        """How many bytes of the request's body the next messages will bring, or None if that is unknown."""
        if self._content_length is None or self._request_state not in (RequestState.READING, RequestState.FORWARDING):
            return 0
        return self._content_length - self.received_bytes if self._content_length > self.received_bytes else None

    @property
    def duplex(self) -> bool:
        return self._request_mode == _DUPLEX

    @property
    def gateway_waits_for_close(self) -> bool:
        """NGINX Gateway Fabric closes its side after the request, and forwards it only when we have closed ours.

        It is known by sending no pseudo-headers, because a client that leaves also makes Envoy close its side.
        """
        return not self._request.path and self._responded_at is None

    @property
    def can_leave(self) -> bool:
        """Whether the gateway could finish this request without us, because no more body bytes will pass through."""
        return self._request_state is RequestState.COMPLETE and self._response_mode == BodyMode.NONE

    def receive(self, message: ProcessingRequest) -> list[Event]:
        """Take the gateway's next message."""
        phase = message.WhichOneof("request")
        if self._request_state is _REFUSED or phase is None:
            return []
        if phase == "response_body":
            return self._on_response_body(message.response_body)

        if message.HasField("protocol_config"):
            self._request_mode = message.protocol_config.request_body_mode
            self._response_mode = message.protocol_config.response_body_mode
        if phase == "response_headers":
            return self._on_response_headers(message)
        if phase == "response_trailers":
            return self._on_response_trailers()

        # The subset hint may come with any of the request's messages.
        subset = messages.read_subset(message)
        if subset is not None:
            self._request.subset = subset
        if phase == "request_headers":
            return self._on_request_headers(message.request_headers)
        if phase == "request_body":
            return self._on_request_body(message.request_body)
        return self._on_request_trailers()

    def route(self, route: Route) -> Iterator[ProcessingResponse]:
        """Answer the emitted `Request` with its destination, and yield the replies to send.

        A complete body counts against the buffer until the last reply has been taken.
        """
        phase = self._emitted_in
        assert phase is not None, "there is no request to route yet"
        body = self._request.body
        if route.response_id:
            body = with_response_id(body, route.response_id)
        rewritten = body is not self._original_body
        self._add_headers(route, body_growth=len(body) - len(self._original_body))
        self._original_body = b""
        if self._request_state is RequestState.FORWARDING:
            self.release()  # A body that is passing through is limited by its turn, and not by the buffer.

        if not self.duplex:
            reply = messages.destination(phase, route, self._client_routing_headers())
            if rewritten:
                reply.request_body.response.body_mutation.body = body
            yield reply
        else:
            # In duplex mode nothing has been answered yet, so each phase received so far gets its reply now.
            yield messages.destination("request_headers", route, self._client_routing_headers())
            if phase == "request_body":
                body_ended = self._request_state is not RequestState.FORWARDING
                yield from messages.echo("request_body", body, last=body_ended)
            elif phase == "request_trailers":
                if body:
                    yield from messages.echo("request_body", body, last=False)
                yield messages.proceed("request_trailers")
        # The body is released now, because the response may take minutes.
        self.release()

    def refuse(self, error: RefusedError) -> list[ProcessingResponse]:
        """Answer the client with this error, and return the replies to send."""
        self._request_state = RequestState.REFUSED
        self.refusal = error
        self.release()
        return [messages.refusal(error)]

    def answer(self, body: bytes) -> list[ProcessingResponse]:
        """Answer the client with this JSON, and return the replies to send."""
        self._request_state = RequestState.REFUSED
        self.release()
        return [messages.answer(200, body)]

    def give_up(self, reason: str) -> list[Event]:
        """Stop collecting the body: have the request routed on load, and forward the rest as it arrives."""
        self._request.skip_reason = reason
        return self._emit_request("request_body", RequestState.FORWARDING)

    def close(self, cancelled: bool) -> list[ResponseEvent]:
        """The stream has ended. Returns what the picker must hear before the request is released."""
        if self.gateway_waits_for_close and not cancelled:
            self.outcome = Outcome.UNSEEN
            return [ResponseHidden()]
        if self.outcome is Outcome.ABORTED and self._responded_at is not None and self._response_chunks:
            usual_gap = (self._last_chunk_at - self._responded_at) / self._response_chunks
            if self._clock() - self._last_chunk_at >= max(_STALL_IN_GAPS * usual_gap, SILENCE_SECONDS):
                return [Stalled()]
        return []

    def release(self) -> None:
        """Drop the request's body and return its bytes to the shared buffer. Calling this again does nothing."""
        self._chunks.clear()
        self._request.body = b""
        self._original_body = b""
        self._buffer.free += self._buffered_bytes
        self._buffered_bytes = 0

    def _on_request_headers(self, message: Any) -> list[Event]:
        if self._request_state is not RequestState.READING:
            return []
        headers = messages.read_headers(message)
        self._request.headers = headers
        self._request.path = headers.get(":path", "")
        self._content_length = _number(headers.get("content-length"))
        self._request.declared_bytes = self._content_length
        if self._content_length > self._rules.max_body_bytes:
            return self._refuse_too_large()
        if not self.duplex:
            self._request.timeout = self._rules.pick_timeout

        if message.end_of_stream:
            return self._emit_request("request_headers", RequestState.COMPLETE)
        if _is_upgrade(headers):
            return self._emit_request("request_headers", RequestState.UPGRADED)
        if self._request_mode in (BodyMode.NONE, BodyMode.STREAMED):
            self._request.skip_reason = "body-mode"
            return self._emit_request("request_headers", RequestState.COMPLETE)
        if self.duplex:
            return []
        # A buffering gateway sends the body only after it has our reply to the headers.
        return [messages.proceed("request_headers", remove=self._client_routing_headers())]

    def _on_request_body(self, message: Any) -> list[Event]:
        if self._request_state is RequestState.COMPLETE:
            # Envoy has been seen to repeat the last chunk of a duplex body, and echoing it would corrupt the request.
            # In STREAMED mode every chunk arrives in this state, and each one needs a reply.
            return [] if self.duplex else [messages.proceed("request_body")]

        chunk = message.body
        if self._request_state is RequestState.UPGRADED:
            if self.duplex:
                return [*messages.echo("request_body", chunk, last=message.end_of_stream)]
            return [messages.proceed("request_body")]
        self.received_bytes += len(chunk)
        if self.received_bytes > self._rules.max_body_bytes:
            return self._refuse_too_large()
        if self._request_state is RequestState.FORWARDING:
            if message.end_of_stream:
                self._request_state = RequestState.COMPLETE
            return [*messages.echo("request_body", chunk, last=message.end_of_stream)]

        self._chunks.append(chunk)
        self._buffered_bytes += len(chunk)
        self._buffer.free -= len(chunk)
        if self._buffer.free < 0 and self.received_bytes > SMALL_BODY_BYTES:
            self._request.skip_reason = "buffer-full"
        # A buffered body is always one message, but it lacks `end_of_stream` if trailers follow.
        if message.end_of_stream or not self.duplex:
            return self._emit_request("request_body", RequestState.COMPLETE)
        if self._request.skip_reason:
            return self.give_up(self._request.skip_reason)
        return []

    def _on_request_trailers(self) -> list[Event]:
        # When a request has trailers, no chunk carries `end_of_stream`, so the trailers end a duplex body.
        if self.duplex and self._request_state is RequestState.READING:
            return self._emit_request("request_trailers", RequestState.COMPLETE)
        if self._request_state is RequestState.FORWARDING:
            self._request_state = RequestState.COMPLETE
        return [messages.proceed("request_trailers")]

    def _on_response_headers(self, message: ProcessingRequest) -> list[Event]:
        status, content_type = messages.read_status_and_type(message.response_headers)
        is_event_stream = content_type.startswith("text/event-stream")
        if message.response_headers.end_of_stream or not is_event_stream:
            # An engine sends the headers of a non-streaming response only after it has generated all of it.
            self.outcome = Outcome.DONE
        elif self._response_mode == BodyMode.NONE:
            self.outcome = Outcome.UNSEEN

        self._responded_at = self._clock()
        if is_event_stream:
            self._event_stream = responses.EventStream(live=self._response_mode != BodyMode.BUFFERED)

        started = ResponseStarted(_number(status), messages.read_served(message))
        if self._rules.conformance and started.served_by:
            self._added_response_headers[_CONFORMANCE_SERVED] = started.served_by
        removed = []
        name = self._request.client_model
        has_body_for_us = self._response_mode != BodyMode.NONE and not message.response_headers.end_of_stream
        if name and has_body_for_us and started.status == 200 and (is_event_stream or "json" in content_type):
            self._renamer = ResponseRenamer(name, is_event_stream, may_hold=self._response_mode == _DUPLEX)
            removed.append("content-length")
        # The picker is told first, because the gateway may cancel the stream as soon as it has our reply.
        return [started, messages.proceed("response_headers", self._added_response_headers, removed)]

    def _on_response_body(self, message: Any) -> list[Event]:
        chunk = message.body
        last = message.end_of_stream
        events: list[Event]
        if self._renamer:
            events = self._pass_renamed(self._renamer.rename(chunk, last), last)
        elif self._response_mode != _DUPLEX:
            events = [messages.proceed("response_body")]
        elif last:
            events = [*messages.echo("response_body", chunk, last=True)]
        else:
            events = [chunk]

        stream = self._event_stream
        if stream is None:
            found = responses.usage(chunk)
        else:
            found = stream.read(chunk, last)
            self._last_chunk_at = self._clock()
            self._response_chunks += stream.has_token
        if last or (stream and stream.closed):
            self.outcome = Outcome.DONE
        # As with the headers, events for the picker go before the reply.
        return [*found, *events] if found else events

    def _pass_renamed(self, chunk: bytes, last: bool) -> list[Event]:
        if self._response_mode != _DUPLEX:
            reply = messages.proceed("response_body")
            reply.response_body.response.body_mutation.body = chunk
            return [reply]
        if last:
            return [*messages.echo("response_body", chunk, last=True)]
        return [chunk] if chunk else []

    def _on_response_trailers(self) -> list[Event]:
        self.outcome = Outcome.DONE
        rest = self._renamer.rename(b"", last=True) if self._renamer else b""
        return [*filter(None, [rest]), messages.proceed("response_trailers")]

    def _emit_request(self, phase: str, next_state: RequestState) -> list[Event]:
        """Leave READING, and hand the request to the caller with as much of its body as has arrived."""
        self._request_state = next_state
        self._emitted_in = phase
        self._original_body = b"".join(self._chunks)
        self._chunks.clear()
        self._request.body = self._original_body
        if self._rules.conformance:
            subset = messages.split_names(self._request.headers.get(_CONFORMANCE_SUBSET, ""))
            if subset:
                self._request.subset = subset
        return [self._request]

    def _refuse_too_large(self) -> list[Event]:
        error = RefusedError(413, "rejected-too-large", f"The request body is over {self._rules.max_body_bytes} bytes.")
        return [*self.refuse(error)]

    def _add_headers(self, route: Route, body_growth: int) -> None:
        """Add the headers that follow from a route: the request's to `route`, and the response's for later."""
        if self._rules.debug_header:
            summary = "; ".join(f"{name}={value}" for name, value in route.summary().items())
            self._added_response_headers[_DEBUG_HEADER] = summary
        if self._rules.conformance:
            route.headers[_CONFORMANCE_ECHO] = f"{_CONFORMANCE_SERVED}:{route.addresses[0]}"
        if self._emitted_in == "request_trailers" or self._request_state is not RequestState.COMPLETE:
            # Envoy keeps a copy of the body for a retry, and sends the engine both copies if trailers follow.
            for name in RETRY_HEADERS:
                route.headers.pop(name, None)
        if body_growth and self._content_length:
            route.headers["content-length"] = str(self._content_length + body_growth)

    def _client_routing_headers(self) -> list[str]:
        """The routing headers that the client sent, which must be removed."""
        return [name for name in messages.ROUTING_HEADERS if name in self._request.headers]


def _is_upgrade(headers: dict[str, str]) -> bool:
    """Some clients offer an upgrade to HTTP/2 with an ordinary POST, so a request with a body is not one."""
    method = headers.get(":method")
    has_body = method == "POST" or _number(headers.get("content-length"))
    return method == "CONNECT" or ("upgrade" in headers and not has_body)


def _number(text: str | None) -> int:
    """The value of a numeric header, or 0 if it is missing or malformed."""
    if text and text.isascii() and text.isdigit() and len(text) < 20:
        return int(text)
    return 0
