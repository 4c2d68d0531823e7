"""A gRPC client that speaks ext-proc as gateways other than Envoy do."""

import json

import grpc

from extproc.gateway.messages import DESTINATION
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse

DUPLEX_CONFIG = {"request_body_mode": 4, "response_body_mode": 4}


async def open_stream(rig, picker):
    """The picker must have `secure_serving=False`."""
    channel = await rig.enter_async_context(grpc.aio.insecure_channel(f"127.0.0.1:{picker.grpc_port}"))
    return channel.stream_stream(
        f"/{SERVICE}/Process", ProcessingRequest.SerializeToString, ProcessingResponse.FromString
    )()


def header_map(headers, as_text):
    """`as_text` says of a header's name whether its value goes in `value`, and not in `raw_value`."""
    items = [
        {"key": name, **({"value": value} if as_text(name) else {"raw_value": value.encode()})}
        for name, value in headers.items()
    ]
    return {"headers": items}


def destination(reply):
    options = reply.request_headers.response.header_mutation.set_headers
    return next(option.header.raw_value.decode() for option in options if option.header.key == DESTINATION)


async def ask_as_nginx(rig, picker, body, headers=None):
    """NGINX Gateway Fabric sends no pseudo-headers, closes its side, and reads until we close ours."""
    stream = await open_stream(rig, picker)
    headers = header_map({"content-type": "application/json", **(headers or {})}, lambda _: True)
    await stream.write(ProcessingRequest(request_headers={"headers": headers, "end_of_stream": body is None}))
    if body is not None:
        await stream.write(ProcessingRequest(request_body={"body": json.dumps(body).encode(), "end_of_stream": True}))
    await stream.done_writing()
    replies = [reply async for reply in stream]
    return destination(replies[0])


async def ask_as_agentgateway(rig, picker, path, body, status=200, served=None):
    """agentgateway puts pseudo-headers in `value`, and says in the response phase which endpoint served."""
    stream = await open_stream(rig, picker)

    def is_pseudo(name):
        return name.startswith(":")

    headers = header_map({":path": path, ":method": "POST", "content-type": "application/json"}, is_pseudo)
    await stream.write(ProcessingRequest(request_headers={"headers": headers}, protocol_config=DUPLEX_CONFIG))
    await stream.write(ProcessingRequest(request_body={"body": json.dumps(body).encode(), "end_of_stream": True}))
    picked = destination(await stream.read())
    echoed = (await stream.read()).request_body.response.body_mutation.streamed_response
    assert (json.loads(echoed.body), echoed.end_of_stream) == (body, True)
    response = ProcessingRequest(response_headers={"headers": header_map({":status": str(status)}, is_pseudo)})
    response.metadata_context.filter_metadata["envoy.lb"].fields[f"{DESTINATION}-served"].string_value = (
        served or picked
    )
    await stream.write(response)
    await stream.write(ProcessingRequest(response_body={"body": b"{}", "end_of_stream": True}))
    await stream.done_writing()
    assert [(await stream.read()).WhichOneof("response") for _ in range(2)] == ["response_headers", "response_body"]
    assert await stream.code() is grpc.StatusCode.OK
    return picked
