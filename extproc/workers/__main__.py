"""The entry point of a worker. The router gives it a `WorkerConfig` on standard input, and a socket to talk over."""

import ctypes
import pickle
import signal
import socket
import sys

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The kernel kills this process when the router ends, even if it is stopped or stuck at that moment.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A terminal or a service manager may signal every process of the replica. Only the router decides when to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    import uvloop

    from extproc.telemetry import logs
    from extproc.workers.worker import Worker

    config = pickle.load(sys.stdin.buffer)
    logs.configure(config.settings.zap_encoder, config.settings.log_level)
    uvloop.run(Worker(config).run(socket.socket(fileno=int(sys.argv[1]))))


main()
