"""A load generator and a stand-in engine that cost far less CPU than the picker, so that they can overload it."""

import asyncio
import contextlib
import json
import os
import re
import time
from pathlib import Path

from tests.support.rig import MODEL, chat

_CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_MODELS = json.dumps({"data": [{"id": MODEL}]}).encode()
_LAST_CHUNK = b"\r\n0\r\n\r\n"


def image_chat(size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
    return json.dumps(chat([{"type": "text", "text": "What is this?"}, image])).encode()


def embeddings(count):
    texts = [f"Text number {number} of a batch, about as short as any." for number in range(count)]
    return json.dumps({"model": MODEL, "input": texts}).encode()


def default_circuit_breakers(config):
    for cluster in config["static_resources"]["clusters"]:
        del cluster["circuit_breakers"]


def processes(pid):
    """A process and all its descendants."""
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(each for child in children.split() for each in processes(int(child)))]


def scheduling_policies(pid):
    """The policies of the threads of a process and its descendants."""
    policies = set()
    for thread in (path for each in processes(pid) for path in Path(f"/proc/{each}/task").iterdir()):
        with contextlib.suppress(ProcessLookupError):
            policies.add(os.sched_getscheduler(int(thread.name)))
    return policies


@contextlib.contextmanager
def peak_growth(pid):
    """Gives a function that returns how far the peak memory of a process and its descendants has risen, in bytes."""

    def peak():
        pages = (Path(f"/proc/{each}/status").read_text() for each in processes(pid))
        return sum(1024 * int(re.search(r"VmHWM:\s*(\d+)", page)[1]) for page in pages)

    for each in processes(pid):
        Path(f"/proc/{each}/clear_refs").write_text("5")  # This resets the peak to the current size.
    before = peak()
    yield lambda: peak() - before


class _Messages(asyncio.Protocol):
    """Finds where each HTTP/1.1 message ends, and passes its head to `on_message`. Bodies are dropped."""

    def __init__(self, on_message):
        self.on_message = on_message
        self._head = b""
        self._remaining = None  # It is None while the head is read.
        self._tail = b""

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, _):
        self.on_message(self, None)

    def data_received(self, data):
        if self._remaining is None:
            self._head, found, data = (self._head + data).partition(b"\r\n\r\n")
            if not found:
                return
            length = _CONTENT_LENGTH.search(self._head)
            self._chunked = b"chunked" in self._head
            self._remaining = int(length[1]) if length else 0
        self._remaining -= len(data)
        self._tail = (self._tail + data[-8:])[-8:]
        if self._tail.endswith(_LAST_CHUNK) if self._chunked else self._remaining <= 0:
            head = self._head
            self._head, self._remaining, self._tail = b"", None, b""
            self.on_message(self, head)


class Sink:
    """An engine that lists its model, and answers each request with 200 once `answering` is set."""

    def __init__(self):
        self.requests = 0
        self.answering = asyncio.Event()
        self.answering.set()
        self._held = set()

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Messages(self._answer), "127.0.0.1", 0, backlog=4096)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._held:
            task.cancel()

    def _answer(self, connection, head):
        if head is None:
            return
        path = head.split(b" ", 2)[1]
        if path == b"/v1/models":
            connection.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(_MODELS), _MODELS))
            return
        if not head.startswith(b"POST") or path.endswith((b"/render", b"/tokenize")):
            connection.transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
            return
        self.requests += 1
        if self.answering.is_set():
            self._succeed(connection)
        else:
            self._held.add(asyncio.create_task(self._succeed_later(connection)))

    async def _succeed_later(self, connection):
        await self.answering.wait()
        self._succeed(connection)

    def _succeed(self, connection):
        if not connection.transport.is_closing():
            connection.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")


class Flood:
    """Sends requests to a gateway. Each result is a status, or 0 for a lost connection, and the seconds it took."""

    def __init__(self, front):
        self._port = int(front.url.rpartition(":")[2])
        self._idle = []
        self._answers = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in [*self._idle, *self._answers]:
            connection.transport.abort()

    async def send(self, path, body, due=None, declared=None):
        """The time runs from `due`, if it is given. With a `declared` length beyond the body's, the upload stalls."""
        loop = asyncio.get_running_loop()
        began = due or time.monotonic()
        if self._idle:
            connection = self._idle.pop()
        else:
            _, connection = await loop.create_connection(lambda: _Messages(self._answered), "127.0.0.1", self._port)
        answer = self._answers[connection] = loop.create_future()
        head = f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {declared or len(body)}\r\n\r\n"
        connection.transport.writelines([head.encode(), body])
        return await answer, time.monotonic() - began

    async def burst(self, path, body, count):
        return await asyncio.gather(*(self.send(path, body) for _ in range(count)))

    async def closed_loop(self, path, make_body, clients, seconds):
        results = []
        end = time.monotonic() + seconds

        async def client():
            while time.monotonic() < end:
                results.append(await self.send(path, make_body()))

        await asyncio.gather(*(client() for _ in range(clients)))
        return results

    async def open_loop(self, path, make_body, rate, seconds):
        began = time.monotonic()
        sending = []
        for number in range(int(rate * seconds)):
            due = began + number / rate
            if due > time.monotonic():
                await asyncio.sleep(max(due - time.monotonic(), 0.005))
            sending.append(asyncio.create_task(self.send(path, make_body(), due)))
        return [await each for each in sending]

    def _answered(self, connection, head):
        if connection in self._idle:
            self._idle.remove(connection)
        answer = self._answers.pop(connection, None)
        if answer and not answer.done():
            answer.set_result(int(head[9:12]) if head else 0)
            if head and b"connection: close" not in head:
                self._idle.append(connection)
