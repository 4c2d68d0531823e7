"""Keeps the process's other threads from preempting the event loop while it is overloaded.

Each gRPC read and write wakes one of grpcio's threads. If no core is free, Linux runs that thread at once in place of
the event loop, which is the one thread that limits our rate. A thread with the policy SCHED_BATCH keeps its share of
the CPU, but waits for its turn when it wakes. On a busy node that wait adds latency, so the policy ends with the
overload.
"""

import contextlib
import os
import sys
import threading
from pathlib import Path

# Each port has its own queue, but they all share the process's threads.
_overloaded_ports: set[object] = set()


def note_overload(port: object, overloaded: bool) -> None:
    """Call this on the event loop, when a port's overload begins, goes on or ends."""
    if overloaded:
        _overloaded_ports.add(port)
    else:
        _overloaded_ports.discard(port)
    # Listing the threads takes a file descriptor, and an overloaded process may have none left.
    with contextlib.suppress(OSError):
        # If the process was started with another policy, that was its operator's choice.
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            _set_other_threads(os.SCHED_BATCH if _overloaded_ports else os.SCHED_OTHER)


def _set_other_threads(policy: int) -> None:
    threads = {int(task.name) for task in Path("/proc/self/task").iterdir()}
    for thread in threads - {threading.get_native_id()}:
        # The thread may have ended, and a sandbox may refuse the policy.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(thread, policy, os.sched_param(0))
