"""Works around a memory leak in grpcio: https://github.com/grpc/grpc/issues/43360.

That issue, "[Python] aio leaks a batch's grpc_op array when the batch fails or its awaiter is cancelled", is still
open. grpcio runs each read or write as a batch of operations. It awaits a future for the batch, and frees the batch's
native memory on the line after that await. If the await raises, the line is never reached. A write fails whenever a
client disconnects in the middle of a response, and each such write leaks about 300 bytes.

`free_on_failure` handles the batch that fails. It runs the write as far as that await, and replaces the future's
`set_exception`, so that a failure completes the future normally. grpcio then frees the batch, and we raise the error
afterwards. `processor` handles the other half of the issue, by never cancelling a read or a write.

This relies on the first thing that a write awaits being its batch's future, so pyproject.toml has an upper bound on
grpcio. Delete this module and that bound when the oldest grpcio that we support has the fix. To check a release, remove
the call to `free_on_failure` and run tests/gateway/test_leaks.py.
"""

import types
from collections.abc import Coroutine, Generator
from typing import Any


@types.coroutine
def free_on_failure(write: Coroutine[Any, None, None]) -> Generator[Any, None, None]:
    """Await a gRPC write. If it fails, let grpcio free its memory, and then raise the error."""
    try:
        future = write.send(None)
    except StopIteration:
        return
    errors: list[Exception] = []

    def complete_normally(error: Exception) -> None:
        errors.append(error)
        future.set_result(None)

    future.set_exception = complete_normally
    try:
        # Yielding a future to the running task is what `await` does.
        yield future
    finally:
        # The future and the closure refer to each other, which would keep both alive until a garbage collection.
        del future.set_exception
    yield from write.__await__()
    if errors:
        raise errors.pop()
