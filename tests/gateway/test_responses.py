"""What is read from an event stream, in each API's form and wherever a proxy cuts it."""

import json

import pytest

from extproc.gateway.responses import EventStream
from extproc.types import FirstToken, ResponseStarted, Usage


def data(value):
    return f"data: {json.dumps(value)}\n\n"


def named(kind, **fields):
    return f"event: {kind}\n{data({'type': kind, **fields})}"


ROLE = data({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
TOKEN = data({"choices": [{"delta": {"content": 'data: {"error": {"code": 500}}\n\nevent: error\n'}}]})
CREATED = named("response.created", response={"error": None, "tools": [{"properties": {"error": {"type": "error"}}}]})
DELTA = named("response.output_text.delta", delta="error")
ERRORS = {
    "vllm": (TOKEN, data({"error": {"message": "", "code": 500}}), 500),
    "vllm, the client's": (TOKEN, data({"error": {"code": 400}}), 400),
    "no space": (TOKEN, 'data:{"id":"a","error":"died"}\r\n\r\n', 500),
    "sglang": (TOKEN, data({"object": "error", "type": "InternalServerError", "code": 503}), 500),
    "finish reason": (TOKEN, data({"choices": [{"delta": {}, "finish_reason": "error"}]}), 500),
    "anthropic": (named("content_block_delta"), named("error", error={"type": "overloaded_error"}), 500),
    "anthropic, the client's": (
        named("content_block_delta"),
        named("error", error={"type": "invalid_request_error"}),
        400,
    ),
    "responses": (DELTA, named("response.failed", response={"error": {"code": "server_error"}}), 500),
    "responses, unnamed": (DELTA, data({"type": "response.failed", "response": {}}), 500),
    "not JSON": (DELTA, "event: error\ndata: it died\n\n", 500),
}


def read(body, size):
    stream = EventStream(live=True)
    raw = body.encode()
    return [event for start in range(0, len(raw), size) for event in stream.read(raw[start : start + size])], stream


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_found_before_or_after_the_first_token(name, size):
    token, error, status = ERRORS[name]
    assert read(CREATED + error, size)[0] == [ResponseStarted(status, None)]
    assert read(token * 3 + error + "data: [DONE]\n\n", size)[0][-1] == ResponseStarted(status, None)


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize(
    ("opening", "token", "closing"),
    [
        (": keep-alive\n\n" + ROLE, TOKEN, "data: [DONE]\n\n"),
        (CREATED + named("response.in_progress"), DELTA, named("response.completed", response={"error": None})),
        (named("message_start") + named("ping"), named("content_block_start"), named("message_stop")),
    ],
    ids=["chat", "responses", "messages"],
)
def test_an_opening_event_is_no_token_and_a_closing_one_ends_the_stream(opening, token, closing, size):
    assert read(opening, size)[0] == []
    events, stream = read(opening + token * 2, size)
    assert (events, stream.closed) == ([FirstToken()], False)
    events, stream = read(opening + token + data({"usage": {"cached_tokens": 48}}) + closing, size)
    assert (events, stream.closed) == ([FirstToken(), Usage(48)], True)


def test_a_line_with_no_end_is_not_kept():
    stream = EventStream(live=True)
    for _ in range(100):
        stream.read(b"x" * 50_000)
    assert len(stream._partial_line) <= 2**18
