"""Lets small messages gather in the kernel, on a connection that ZeroMQ owns.

ZeroMQ's I/O thread wakes for every message that arrives, and with many busy engines that costs as much as decoding the
messages. With a high SO_RCVLOWAT the kernel does not wake it until much has come, or until the mark is lowered again.
"""

import contextlib
import os
import socket

_HOLD_BYTES = 128 * 1024


class LowWaterMark:
    """Holds a duplicate of the connection's descriptor, since ZeroMQ may close its own at any time.

    The duplicate keeps the connection open, so call `detach` when it ends. Without one, `hold` does nothing.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self._connection: socket.socket | None = None
        self.holding = False

    def attach(self, descriptor: int) -> None:
        """If the connection has already ended, the number may now be another file's, which is left alone."""
        self.detach()
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            duplicate = os.dup(descriptor)
            on_failure.callback(os.close, duplicate)
            connection = socket.socket(fileno=duplicate)
            on_failure.pop_all()
            on_failure.enter_context(connection)
            if connection.family != socket.AF_UNIX and connection.getpeername()[1] == self._port:
                on_failure.pop_all()
                self._connection = connection

    def detach(self) -> None:
        self.hold(False)
        if self._connection:
            self._connection.close()
            self._connection = None

    def hold(self, wanted: bool) -> None:
        if self._connection and wanted != self.holding:
            self.holding = wanted
            with contextlib.suppress(OSError):
                self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _HOLD_BYTES if wanted else 1)
