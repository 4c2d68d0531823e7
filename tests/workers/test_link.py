"""Calls over a real socket pair."""

import asyncio
import socket

import pytest

from extproc.types import RefusedError
from extproc.workers.link import Link, LinkError


async def connected(handlers):
    caller = Link()
    callee = Link()
    ours, theirs = socket.socketpair()
    await caller.open(ours, {})
    await callee.open(theirs, handlers)
    return caller, callee


async def test_messages_of_any_size_arrive_whole_and_in_order():
    received = []
    caller, callee = await connected({"add": received.append, "count": lambda: len(received)})
    sent = [bytes([number]) * size for number, size in enumerate([0, 1, 5_000_000, 3, 70_000] * 3)]
    for number, message in enumerate(sent):
        caller.notify("add", message)
        if number % 2:
            await asyncio.sleep(0)
    assert await caller.call("count") == len(sent)
    assert received == sent
    callee.close()


async def test_a_refusal_keeps_its_fields_and_another_error_keeps_no_text(capsys):
    async def refuse():
        raise RefusedError(429, "evicted", "Full.", 1)

    def fail(prompt):
        raise ValueError(prompt)

    caller, callee = await connected({"refuse": refuse, "fail": fail, "echo": str})
    with pytest.raises(RefusedError, match="Full") as refusal:
        await caller.call("refuse")
    assert (refusal.value.status, refusal.value.reason, refusal.value.retry_after) == (429, "evicted", 1)
    with pytest.raises(LinkError, match="ValueError") as failure:
        await caller.call("fail", "a secret")
    assert "a secret" not in str(failure.value) + "".join(capsys.readouterr())
    assert await caller.call("echo", 1) == "1"
    callee.close()


async def test_calls_fail_when_the_other_end_closes():
    async def never():
        await asyncio.Event().wait()

    caller, callee = await connected({"never": never, "echo": str})
    waiting = caller.call("never")
    await caller.call("echo", 1)
    callee.close()
    for call in (waiting, caller.call("echo", 1)):
        with pytest.raises(LinkError):
            await call
    with pytest.raises(LinkError):
        await caller.call("echo", 1)
