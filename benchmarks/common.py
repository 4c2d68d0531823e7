"""What the benchmarks share: real text, child processes and their CPU time, and tables."""

import argparse
import asyncio
import contextlib
import os
import platform
import sys
import sysconfig
import time
from pathlib import Path
from pydoc_data.topics import topics


def real_text() -> str:
    """Prose and code that every Python has: the language reference, then modules of the standard library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join([*topics.values(), *(path.read_text("utf-8") for path in modules)])


def cpu_seconds(pid: int) -> float:
    """Of all threads of another process, to the nanosecond. Linux derives the clock's id from the pid."""
    return time.clock_gettime(~pid << 3 | 2)


@contextlib.contextmanager
def apart(pids: list[int]):
    """Give this process one core and those the others, as if they ran on different nodes."""
    cores = os.sched_getaffinity(0)
    ours = {min(cores)}

    def pin(pid: int, allowed: set[int]) -> None:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), allowed)

    pin(os.getpid(), ours)
    for pid in pids:
        pin(pid, cores - ours or cores)
    try:
        yield
    finally:
        pin(os.getpid(), cores)


def resident_bytes(pid: int | str = "self") -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def start(stack: contextlib.AsyncExitStack, *arguments: object, python: str = sys.executable):
    """Run a module until the stack closes. Returns the process and the first line that it prints."""
    process = await asyncio.create_subprocess_exec(python, "-m", *map(str, arguments), stdout=asyncio.subprocess.PIPE)
    stack.push_async_callback(process.wait)
    stack.callback(process.kill)
    return process, await process.stdout.readline()


def show(title: str, header: list[str], rows: list[list[object]]) -> None:
    """A Markdown table, ready for the docs."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{len(os.sched_getaffinity(0))} cores of {name}, Python {platform.python_version()}"


def pyplot(description: str):
    """Reads the command line. Returns None, or with `--plot DIR` a context that gives panels and saves them there."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--plot", type=Path, metavar="DIR", help="also draw the result")
    folder = parser.parse_args().plot

    @contextlib.contextmanager
    def plot(name: str, columns: int):
        import matplotlib.figure

        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
            figure = matplotlib.figure.Figure((9, 3.4), layout="constrained")
            yield figure.subplots(1, columns, sharey=True)
            figure.savefig(folder / name, metadata={"Date": None})

    return folder and plot
