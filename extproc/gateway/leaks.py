"""grpcio frees a write's native buffers only when the write succeeds.

A client that leaves makes one fail, which would cost about 300 bytes for good.
"""

import types
from collections.abc import Coroutine, Generator
from typing import Any


@types.coroutine
def freed(write: Coroutine[Any, None, None]) -> Generator[Any, None, None]:
    """Await a write. If it fails, grpcio is told of a success so that it cleans up, and then the error is raised."""
    try:
        batch = write.send(None)
    except StopIteration:
        return
    errors: list[Exception] = []

    def fail(error: Exception) -> None:
        errors.append(error)
        batch.set_result(None)

    batch.set_exception = fail
    try:
        yield batch
    finally:
        del batch.set_exception  # Or the two would keep each other until a garbage collection.
    yield from write.__await__()
    if errors:
        raise errors.pop()
