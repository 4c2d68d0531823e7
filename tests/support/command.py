"""`kvpick` as a process of its own."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

from tests.support import until
from tests.support.rig import ANY_PORTS, Replica

KVPICK = [sys.executable, "-m", "extproc"]
ANY_PORT_FLAGS = [f"--{name.replace('_', '-')}=0" for name in ANY_PORTS]


async def run(*command, stdin=b"", env=None):
    """Returns the exit status, the output and the errors."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(*map(str, command), env=os.environ | (env or {}), **pipes)
    out, err = await process.communicate(stdin)
    return process.returncode, out.decode(), err.decode()


async def serve(rig, *flags, env=None, grpc_port=0, quiet=False, cwd=None):
    """Start `kvpick serve`. The replica's `process` and `log` are there to be looked at."""
    command = [*KVPICK, "serve", *map(str, flags), *ANY_PORT_FLAGS, f"--grpc-port={grpc_port}"]
    if rig.workers:
        command.append(f"--workers={rig.workers}")
    command.append("--bind-address=127.0.0.1")
    process = await asyncio.create_subprocess_exec(*command, stderr=-1, env=os.environ | (env or {}), cwd=cwd)
    log = []

    async def collect():
        async for line in process.stderr:
            log.append(line.decode())
            if not quiet:
                print(log[-1], end="")

    async def stop():
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await collecting

    collecting = asyncio.create_task(collect())
    rig.push_async_callback(stop)
    found = await until(lambda: [line for line in log if '"serving"' in line] or collecting.done(), 90)
    assert found is not True, "".join(log)
    ports = json.loads(found[0])
    replica = Replica(rig.session, ports["admin_port"], ports["grpc_port"])
    replica.process, replica.log, replica.ports = process, log, ports
    return replica


def worker_pids(replica):
    """The worker processes of a replica that `serve` started."""
    pid = replica.process.pid
    found = []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            if b"extproc.workers" in Path(f"/proc/{child}/cmdline").read_bytes():
                found.append(int(child))
    return found
