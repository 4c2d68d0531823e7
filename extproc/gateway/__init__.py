"""The ext-proc server: takes requests from the gateway, asks the picker, and tells the gateway where to send them.

A request passes through these modules, from the outside in:

- `ports`: the ext-proc port of each pool.
- `server`: the gRPC listeners and the health service.
- `processor`: the loop that runs one gRPC stream and calls the picker.
- `front`: chooses among several pools by the request's model, and answers /v1/models.
- `exchange`: the ext-proc protocol for one HTTP request, as a state machine with no I/O.
- `messages`: reads fields from ext-proc messages, and builds the replies.
- `responses`: finds the first token, errors and token usage in the engine's response body.
- `renaming`: gives the response the client's model name after a rewrite.
- `outbox`: writes the replies, and joins response chunks when the event loop is overloaded.

These support them:

- `waits`: measures how long calls wait in gRPC's queue, and picks for the router.
- `batching`: lets requests that arrive together be picked together.
- `preemption`: keeps other threads from preempting an overloaded event loop.
- `turns`: lets only a few large request bodies be read at a time.
- `wire`: the protobuf classes of the ext-proc messages.
- `tls`: the certificate of the ext-proc port.
- `leaks`: a workaround for a memory leak in grpcio.
- `proxy`, `envoy_config`: a local Envoy and its configuration, for use without a gateway.

To support another gateway behaviour or body mode, start in `exchange`. To learn something new from responses, find it
in `responses`, and have `exchange` emit it as a new kind of `extproc.types.ResponseEvent`. A header that clients must
not be able to set belongs in `messages.ROUTING_HEADERS`.
"""
