"""The floor: an ext-proc server on the same gRPC stack that names a fixed endpoint and echoes bodies, and no more."""

import sys

import grpc
import uvloop

from extproc.gateway import messages, tls
from extproc.gateway.wire import SERVICE, ProcessingRequest, ProcessingResponse
from extproc.types import Route


async def serve(port: str, destination: str) -> None:
    async def process(_, context):
        chunks = []
        while (message := await context.read()) is not grpc.aio.EOF:
            phase = message.WhichOneof("request")
            if phase == "request_body":
                chunks.append(message.request_body.body)
                if message.request_body.end_of_stream:
                    await context.write(messages.destination("request_headers", Route([destination]), ()))
                    for reply in messages.echo(phase, b"".join(chunks), True):
                        await context.write(reply)
            elif phase == "response_body":
                for reply in messages.echo(phase, message.response_body.body, message.response_body.end_of_stream):
                    await context.write(reply)
            elif phase != "request_headers":
                await context.write(messages.proceed(phase))

    method = grpc.stream_stream_rpc_method_handler(
        process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
    )
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, {"Process": method})])
    server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([tls.self_signed()]))
    await server.start()
    print("ready", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
