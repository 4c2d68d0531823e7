"""Messages are built and read with envoy-data-plane's own codec, so each test also shows that the two codecs agree."""

import pytest
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.service.ext_proc import v3 as schema
from envoy_data_plane.google import protobuf

from extproc.gateway.exchange import BodyMode, Buffer, Exchange, Rules
from extproc.gateway.messages import DESTINATION, ROUTING_HEADERS, echo
from extproc.gateway.wire import ProcessingRequest, ProcessingResponse
from extproc.types import FirstToken, Outcome, Request, ResponseStarted, Route

ADDRESS = "[::1]:8000"


def headers(values, end=False):
    items = [core.HeaderValue(key=key, raw_value=value.encode()) for key, value in values.items()]
    return schema.HttpHeaders(headers=core.HeaderMap(headers=items), end_of_stream=end)


def metadata(namespace, key, value):
    return core.Metadata(filter_metadata={namespace: protobuf.Struct(fields={key: value})})


class FakeGateway:
    """Sends messages to one exchange, routes its request to ADDRESS, and returns the replies."""

    def __init__(self, buffer=None, **rules):
        self.exchange = Exchange(Rules(**{"max_body_bytes": 200_000} | rules), buffer or Buffer(2**20))
        self.requests = []
        self.response_events = []

    def send(self, **fields):
        message = ProcessingRequest.FromString(bytes(schema.ProcessingRequest(**fields)))
        replies = []
        for event in self.exchange.receive(message):
            if isinstance(event, Request):
                self.requests.append((event.body, event.subset))
                replies += self.exchange.route(Route([ADDRESS]))
            elif isinstance(event, bytes):
                replies += echo("response_body", event, last=False)
            elif isinstance(event, ProcessingResponse):
                replies.append(event)
            else:
                self.response_events.append(event)
        parsed = [schema.ProcessingResponse.parse(reply.SerializeToString()) for reply in replies]
        assert [ProcessingResponse.FromString(bytes(reply)) for reply in parsed] == replies
        return parsed

    def begin(self, values=None, end=False, mode=None, **more):
        config = None if mode is None else schema.ProtocolConfiguration(request_body_mode=mode, response_body_mode=mode)
        return self.send(request_headers=headers(values or {}, end), protocol_config=config, **more)

    def body(self, data, end=False, phase="request_body", **more):
        return self.send(**{phase: schema.HttpBody(body=data, end_of_stream=end)}, **more)


def destination(reply):
    (option,) = (reply.request_headers or reply.request_body).response.header_mutation.set_headers
    assert option.header.key == DESTINATION
    assert option.append_action == core.HeaderValueOptionHeaderAppendAction.OVERWRITE_IF_EXISTS_OR_ADD
    in_metadata = reply.dynamic_metadata.fields["envoy.lb"].struct_value.fields[DESTINATION].string_value
    assert option.header.raw_value.decode() == in_metadata
    return in_metadata


def chunks(replies, phase="request_body"):
    pieces = [getattr(reply, phase).response.body_mutation.streamed_response for reply in replies]
    return [(piece.body, piece.end_of_stream) for piece in pieces]


def test_duplex_holds_the_headers_then_returns_every_byte_in_small_pieces():
    gateway = FakeGateway()
    assert gateway.begin() == gateway.body(b"a" * 100_000) == gateway.body(b"b" * 30_000) == []
    first, *rest = gateway.body(b"", end=True)
    assert destination(first) == ADDRESS
    assert b"".join(data for data, _ in chunks(rest)) == b"a" * 100_000 + b"b" * 30_000
    assert [(len(data) < 64_000, end) for data, end in chunks(rest)] == [(True, False), (True, False), (True, True)]
    assert gateway.body(b"b", end=True) == []
    assert len(gateway.requests) == 1


def test_trailers_end_a_duplex_body_and_are_answered_last():
    gateway = FakeGateway()
    gateway.begin()
    gateway.body(b"abc")
    first, body, trailers = gateway.send(request_trailers=schema.HttpTrailers())
    assert (destination(first), chunks([body])) == (ADDRESS, [(b"abc", False)])
    assert trailers.request_trailers is not None


@pytest.mark.parametrize("stated", [True, False])
def test_buffered_answers_the_headers_at_once_and_routes_on_the_body(stated):
    gateway = FakeGateway() if stated else FakeGateway(request_mode=BodyMode.BUFFERED)
    (first,) = gateway.begin({DESTINATION: "forged"}, mode=2 if stated else None)
    assert first.request_headers.response.header_mutation.remove_headers == [DESTINATION]
    (second,) = gateway.body(b"abc")
    assert destination(second) == ADDRESS
    assert second.request_body.response.body_mutation is None


@pytest.mark.parametrize(("mode", "end"), [(4, True), (2, True), (0, False), (1, False)])
def test_with_no_body_to_wait_for_the_headers_are_routed_and_stripped(mode, end):
    (reply,) = FakeGateway().begin(dict.fromkeys(ROUTING_HEADERS, "forged"), end, mode)
    assert destination(reply) == ADDRESS
    assert {DESTINATION, *reply.request_headers.response.header_mutation.remove_headers} == set(ROUTING_HEADERS)


@pytest.mark.parametrize("texts", [["a:1", "b"], [" a:1 , b"], "a:1,b", []])
@pytest.mark.parametrize("on_headers", [True, False])
def test_a_subset_hint_is_read_in_every_encoding_from_either_message(texts, on_headers):
    as_list = protobuf.ListValue(values=[protobuf.Value(string_value=text) for text in texts])
    value = protobuf.Value(string_value=texts) if isinstance(texts, str) else protobuf.Value(list_value=as_list)
    hint = {"metadata_context": metadata("envoy.lb.subset_hint", f"{DESTINATION}-subset", value)}
    gateway = FakeGateway()
    gateway.begin(**hint if on_headers else {})
    gateway.body(b"x", end=True, **{} if on_headers else hint)
    assert gateway.requests == [(b"x", frozenset(["a:1", "b"] if texts else []))]


def test_a_body_past_the_limit_is_refused_once():
    gateway = FakeGateway(max_body_bytes=10)
    gateway.begin()
    assert gateway.body(b"x" * 10) == []
    assert gateway.body(b"x")[0].immediate_response.status.code == 413
    assert gateway.body(b"x", end=True) == gateway.requests == []
    assert FakeGateway(max_body_bytes=10).begin({"content-length": "11"})[0].immediate_response.status.code == 413


def test_a_streamed_response_is_echoed_chunk_by_chunk_and_reports_its_progress():
    gateway = FakeGateway()
    gateway.begin(end=True)
    served = metadata("envoy.lb", f"{DESTINATION}-served", protobuf.Value(string_value="b:2"))
    gateway.send(
        response_headers=headers({":status": "200", "content-type": "text/event-stream"}), metadata_context=served
    )
    assert gateway.response_events == [ResponseStarted(200, "b:2")]
    assert gateway.exchange.outcome is Outcome.ABORTED
    for data, end in [(b"data: 1\n\n", False), (b"data: 2\n\n", False), (b"", True)]:
        assert chunks(gateway.body(data, end, "response_body"), "response_body") == [(data, end)]
    assert [type(event) for event in gateway.response_events] == [ResponseStarted, FirstToken]
    assert gateway.exchange.outcome is Outcome.DONE


@pytest.mark.parametrize("code", [400, 500])
def test_a_stream_that_opens_with_an_error_is_judged_by_its_code(code):
    gateway = FakeGateway()
    gateway.begin(end=True)
    gateway.send(response_headers=headers({":status": "200", "content-type": "text/event-stream"}))
    gateway.body(b'data: {"error": {"code": %d}}\n\n' % code, phase="response_body")
    assert gateway.response_events[-1] == ResponseStarted(code, None)
