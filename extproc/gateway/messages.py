"""Reads fields from the gateway's ext-proc messages, and builds our replies. `exchange` decides which reply goes when.

A `phase` is the name of the field that a message has set, such as "request_headers" or "response_body". The reply to a
message sets the field of the same name.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from extproc.gateway.wire import ProcessingRequest, ProcessingResponse
from extproc.scheduling import policies
from extproc.types import RETRY_HEADERS, TLS_NAME_HEADER, RefusedError, Route

DESTINATION = "x-gateway-destination-endpoint"
DROPPED_REASON = "x-llm-d-request-dropped-reason"
UPSTREAM_ADDRESS = "upstream.address"
_SERVED = f"{DESTINATION}-served"
_SUBSET = f"{DESTINATION}-subset"
_SCORES = f"{DESTINATION}-scores"

# These headers are removed from every request. Gateways and engine sidecars obey them, so a client that set them could
# choose where its request is sent.
ROUTING_HEADERS = (
    DESTINATION,
    _SERVED,
    _SUBSET,
    _SCORES,
    DROPPED_REASON,
    *RETRY_HEADERS,
    TLS_NAME_HEADER,
    "x-prefiller-host-port",
    "x-encoder-hosts-ports",
    "x-kv-cache-source-host-port",
    "x-data-parallel-host-port",
    *policies.HEADERS,
    "x-llm-d-slo-ttft-ms",
    "x-llm-d-slo-tpot-ms",
    "x-slo-ttft-ms",
    "x-slo-tpot-ms",
    "x-llm-d-video-fps",
    "x-llm-d-video-duration-seconds",
    "x-llm-d-video-resolution",
)

CHUNK_BYTES = 62_000  # Envoy recommends at most 64 KB of body in one reply.
_OVERWRITE_IF_EXISTS_OR_ADD = 2  # This is a value of Envoy's `HeaderAppendAction`.


def read_headers(message: Any) -> dict[str, str]:
    """The headers of an `HttpHeaders` message. Envoy puts each value in `raw_value`, and older gateways in `value`."""
    return {
        header.key.lower(): header.raw_value.decode("utf-8", "surrogateescape") or header.value
        for header in message.headers.headers
    }


def read_status_and_type(message: Any) -> tuple[str, str]:
    """Only these two of a response's headers matter to us, and decoding the others would take longer."""
    found = {":status": "", "content-type": ""}
    for header in message.headers.headers:
        if (name := header.key.lower()) in found:
            found[name] = header.raw_value.decode("latin-1") or header.value
    return found[":status"], found["content-type"]


def read_subset(message: ProcessingRequest) -> frozenset[str] | None:
    """The endpoints that the gateway restricts this request to, or None if the message has no subset hint."""
    hint = _read_metadata(message, "envoy.lb.subset_hint", _SUBSET)
    if hint is None:
        return None
    # The hint may be a comma-separated string, or a list of such strings.
    listed = [item.string_value for item in hint.list_value.values]
    return split_names(hint.string_value, *listed)


def split_names(*texts: str) -> frozenset[str]:
    """The non-empty names in some comma-separated lists."""
    names = ",".join(texts).split(",")
    return frozenset(name.strip() for name in names) - {""}


def read_served(message: ProcessingRequest) -> str | None:
    """The endpoint that served the request, if the gateway reports it. After a retry it is not the one we picked."""
    served = _read_metadata(message, "envoy.lb", _SERVED)
    if served is None and message.attributes:
        # Our own Envoy sends it as an attribute, since its kind of cluster sets no such metadata.
        served = next(iter(message.attributes.values())).fields.get(UPSTREAM_ADDRESS)
    return None if served is None else served.string_value or None


def proceed(phase: str, headers: Mapping[str, str] | None = None, remove: Iterable[str] = ()) -> ProcessingResponse:
    """A reply that lets the gateway continue, after it has set `headers` and removed those in `remove`."""
    reply = ProcessingResponse()
    field = getattr(reply, phase)
    field.SetInParent()  # Protobuf would otherwise leave out a field that is empty.
    if headers or remove:
        _set_headers(field.response.header_mutation, headers or {})
        field.response.header_mutation.remove_headers.extend(remove)
    return reply


def destination(phase: str, route: Route, remove: Iterable[str]) -> ProcessingResponse:
    """A reply that names the endpoint. Some gateways read a header and others the metadata, so it sets both."""
    headers = {DESTINATION: ",".join(route.addresses), **route.headers}
    reply = proceed(phase, headers, [name for name in remove if name not in headers])
    getattr(reply, phase).response.clear_route_cache = True
    metadata = reply.dynamic_metadata.fields["envoy.lb"].struct_value.fields
    metadata[DESTINATION].string_value = headers[DESTINATION]
    for address, score in route.scores.items():
        metadata[_SCORES].struct_value.fields[address].number_value = score
    return reply


def echo(phase: str, body: bytes, last: bool) -> Iterator[ProcessingResponse]:
    """The replies that send body bytes back in duplex mode, where the gateway keeps no copy of them.

    Each is made only when it is needed, because together they are a copy of the body.
    """
    # An empty body still gets one reply, to carry `end_of_stream`.
    for start in range(0, len(body) or 1, CHUNK_BYTES):
        reply = ProcessingResponse()
        chunk = getattr(reply, phase).response.body_mutation.streamed_response
        chunk.body = body[start : start + CHUNK_BYTES]
        if last and start + CHUNK_BYTES >= len(body):
            chunk.end_of_stream = True
        yield reply


def refusal(error: RefusedError) -> ProcessingResponse:
    """A reply that has the gateway answer the client itself, with an error in OpenAI's format."""
    body = {"error": {"message": str(error), "type": error.reason, "code": error.status}}
    headers = {DROPPED_REASON: error.reason}
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    reply = answer(error.status, json.dumps(body).encode(), headers)
    reply.immediate_response.details = error.reason
    return reply


def answer(status: int, body: bytes, headers: Mapping[str, str] | None = None) -> ProcessingResponse:
    """A reply that has the gateway answer the client itself, with this JSON."""
    reply = ProcessingResponse()
    reply.immediate_response.status.code = status
    reply.immediate_response.body = body
    _set_headers(reply.immediate_response.headers, {"content-type": "application/json", **(headers or {})})
    return reply


def _set_headers(mutation: Any, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        option = mutation.set_headers.add(append_action=_OVERWRITE_IF_EXISTS_OR_ADD)
        option.header.key = name
        option.header.raw_value = value.encode()


def _read_metadata(message: ProcessingRequest, namespace: str, key: str) -> Any:
    """The protobuf `Value` under this key of the message's dynamic metadata, or None."""
    if not message.HasField("metadata_context"):
        return None
    struct = message.metadata_context.filter_metadata.get(namespace)
    return None if struct is None else struct.fields.get(key)
