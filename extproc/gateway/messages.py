"""Reading what the gateway sends and writing what we answer. Which message comes when is the exchange's business."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from extproc.gateway.wire import ProcessingResponse
from extproc.scheduling import policies
from extproc.types import RefusedError, Route

DESTINATION = "x-gateway-destination-endpoint"
DROPPED_REASON = "x-llm-d-request-dropped-reason"
# Gateways and engine sidecars obey these, so a client's copy would let it choose where requests are sent.
ROUTING_HEADERS = (
    *(DESTINATION, f"{DESTINATION}-served", f"{DESTINATION}-subset", f"{DESTINATION}-scores", DROPPED_REASON),
    *("x-prefiller-host-port", "x-encoder-hosts-ports", "x-kv-cache-source-host-port", "x-data-parallel-host-port"),
    *policies.HEADERS,
    *("x-llm-d-slo-ttft-ms", "x-llm-d-slo-tpot-ms", "x-slo-ttft-ms", "x-slo-tpot-ms"),
    *("x-llm-d-video-fps", "x-llm-d-video-duration-seconds", "x-llm-d-video-resolution"),
)
_OVERWRITE_OR_ADD = 2
CHUNK_BYTES = 62_000  # The protocol recommends at most 64 KB.


def read_headers(message: Any) -> dict[str, str]:
    return {each.key.lower(): each.raw_value.decode("latin-1") or each.value for each in message.headers.headers}


def read_subset(message: Any) -> frozenset[str] | None:
    """The hint may be a list, one string with commas, or a list of such strings."""
    if (hint := _metadata(message, "envoy.lb.subset_hint", f"{DESTINATION}-subset")) is None:
        return None
    return split_names(hint.string_value, *(item.string_value for item in hint.list_value.values))


def split_names(*texts: str) -> frozenset[str]:
    return frozenset(name.strip() for text in texts for name in text.split(",")) - {""}


def read_served(message: Any) -> str | None:
    served = _metadata(message, "envoy.lb", f"{DESTINATION}-served")
    return None if served is None else served.string_value or None


def proceed(phase: str, headers: Mapping[str, str] | None = None, remove: Iterable[str] = ()) -> Any:
    """Let a message of this phase through, with its headers changed if asked."""
    reply = ProcessingResponse()
    answer = getattr(reply, phase)
    answer.SetInParent()
    if headers or remove:
        _set_headers(answer.response.header_mutation, headers or {})
        answer.response.header_mutation.remove_headers.extend(remove)
    return reply


def destination(phase: str, route: Route, remove: Iterable[str]) -> Any:
    """Gateways differ in which they read, so the address goes in both a header and the metadata."""
    headers = {DESTINATION: ",".join(route.addresses), **route.headers}
    reply = proceed(phase, headers, [name for name in remove if name not in headers])
    getattr(reply, phase).response.clear_route_cache = True
    metadata = reply.dynamic_metadata.fields["envoy.lb"].struct_value.fields
    metadata[DESTINATION].string_value = headers[DESTINATION]
    for address, score in route.scores.items():
        metadata[f"{DESTINATION}-scores"].struct_value.fields[address].number_value = score
    return reply


def echo(phase: str, body: bytes, last: bool) -> list[Any]:
    """Hand back a body of which the gateway kept no copy. Even an empty one is answered, to carry its end flag."""
    replies = []
    for start in range(0, len(body) or 1, CHUNK_BYTES):
        reply = ProcessingResponse()
        chunk = getattr(reply, phase).response.body_mutation.streamed_response
        chunk.body = body[start : start + CHUNK_BYTES]
        replies.append(reply)
    chunk.end_of_stream = last
    return replies


def refusal(error: RefusedError) -> Any:
    reply = ProcessingResponse()
    answer = reply.immediate_response
    answer.status.code = error.status
    answer.details = error.reason
    answer.body = json.dumps({"error": {"message": str(error), "type": error.reason, "code": error.status}}).encode()
    retry = {"retry-after": str(error.retry_after)} if error.retry_after else {}
    _set_headers(answer.headers, {"content-type": "application/json", DROPPED_REASON: error.reason, **retry})
    return reply


def _set_headers(mutation: Any, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        option = mutation.set_headers.add(append_action=_OVERWRITE_OR_ADD)
        option.header.key, option.header.raw_value = name, value.encode("latin-1")


def _metadata(message: Any, namespace: str, key: str) -> Any:
    if not message.HasField("metadata_context"):
        return None
    struct = message.metadata_context.filter_metadata.get(namespace)
    return None if struct is None else struct.fields.get(key)
