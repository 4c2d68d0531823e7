"""A replay leaves nothing behind that could harm another socket."""

import asyncio

import pytest
import zmq

from extproc.engines import sockets
from tests.support import until
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def replay_port(monkeypatch):
    """A replay socket that answers only if the test does, and for which the picker waits."""
    monkeypatch.setattr("extproc.engines.sockets._REPLAY_TIMEOUT_SECONDS", 600)
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        yield router, router.bind_to_random_port("tcp://127.0.0.1")


def watched_descriptors():
    """gRPC's own socket is left out, because it stays for as long as the loop. It is registered as an object."""
    return {key.fd for key in asyncio.get_running_loop()._selector.get_map().values() if isinstance(key.fileobj, int)}


@pytest.mark.parametrize("answered", [True, False])
async def test_no_python_object_still_owns_the_socket_of_a_finished_replay(replay_port, answered):
    """Such an object would close its socket when collected, and by then ZeroMQ has reused the memory for another."""
    router, port = replay_port
    with sockets.new_context() as context:
        asking = asyncio.create_task(sockets.replay(context, f"127.0.0.1:{port}", 0))
        await until(lambda: router.poll(0))
        (owner,) = context._sockets
        if answered:
            router.send_multipart([router.recv(), b"", b"\xff" * 8, b""])
            assert await asking == ([], True)
        else:
            asking.cancel()
            await asyncio.wait([asking])
        # The `closed` property asks ZeroMQ, whose answer depends on what lies in the freed memory.
        assert owner._closed


@pytest.mark.parametrize("left_the_pool", [False, True])
async def test_stopping_during_a_replay_leaves_no_descriptor_in_the_event_loop(rig, replay_port, left_the_pool):
    """The next connection to get the number of such a descriptor would fail."""
    router, port = replay_port
    engine = await rig.enter_async_context(ScriptedEngine())
    before = watched_descriptors()
    picker = await rig.picker([], endpoint=(f"{engine.spec()},replay={port}",), workers=0)
    await until(lambda: router.poll(0))
    if left_the_pool:
        picker.app.pools[0].parts.pool.update([])
    await picker.app.__aexit__()
    await until(lambda: watched_descriptors() <= before, seconds=10)
