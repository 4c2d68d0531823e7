"""Response chunks are joined only while writes are slow, and never reordered or lost."""

import asyncio

from extproc.gateway import messages, outbox
from tests.support import Clock, until


class Stream:
    """An outbox whose writes are recorded, and take `seconds` each on a fake clock."""

    def __init__(self, monkeypatch, seconds_per_write):
        self.written = []
        self.seconds = seconds_per_write
        self._clock = Clock()
        self._busy = False
        monkeypatch.setattr(outbox, "time", type("time", (), {"monotonic": self._clock}))
        self.outbox = outbox.Outbox(self._write)

    async def _write(self, reply):
        assert not self._busy, "gRPC takes one write at a time"
        self._busy = True
        await asyncio.sleep(0)
        self._clock.now += self.seconds
        self._busy = False
        chunk = reply.response_body.response.body_mutation.streamed_response
        self.written.append(chunk.body if reply.HasField("response_body") else reply.WhichOneof("response"))

    async def send(self, *chunks):
        for chunk in chunks:
            await self.outbox.echo(chunk)


async def test_a_replica_that_keeps_up_echoes_each_chunk_at_once(monkeypatch):
    stream = Stream(monkeypatch, 0.0001)
    await stream.send(b"a", b"b", b"c", b"d")
    assert stream.written == [b"a", b"b", b"c", b"d"]


async def test_a_replica_that_is_behind_joins_chunks_and_keeps_their_order(monkeypatch):
    stream = Stream(monkeypatch, 0.1)
    large = b"e" * 62_000
    await stream.send(b"a", b"b", b"c", b"d", large, b"f")
    await stream.outbox.send(*messages.echo("response_body", b"g", last=True))
    await stream.outbox.send(messages.proceed("response_trailers"))
    assert stream.written == [b"a", b"b", b"cd", large, b"f", b"g", "response_trailers"]


async def test_a_batch_is_written_by_its_timer_and_batching_ends_when_writes_are_fast(monkeypatch):
    stream = Stream(monkeypatch, 0.01)
    await stream.send(b"a", b"b", b"c")
    stream.seconds = 0
    await until(lambda: len(stream.written) == 3)
    await stream.send(b"d", b"e")
    assert stream.written == [b"a", b"b", b"c", b"d", b"e"]
