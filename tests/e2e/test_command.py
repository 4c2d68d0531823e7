"""The `kvpick` command, run as a user runs it."""

import asyncio
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.support import free_port, until
from tests.support.command import ANY_PORT_FLAGS, KVPICK, run, serve
from tests.support.rig import CHAT, Client, chat, spec, text


def descendants(pid):
    children = [int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


async def test_serve_with_a_proxy_routes_and_drains_without_cutting_a_stream(rig):
    engines, port = await rig.engines(2), free_port()
    flags = [f"--endpoint={spec(engine)}" for engine in engines]
    picker = await serve(rig, *flags, "--proxy-port", port, env={"KVPICK_TOKENIZER": rig.model})
    await picker.listening(*engines)
    front, opening = Client(rig.session, f"127.0.0.1:{port}"), text(300)
    first = await front.send(CHAT, chat(opening))
    await picker.settled()
    second = await front.send(CHAT, chat(opening, "Yes.", "Why?"))
    assert (second.engine, second.cached > 250) == (first.engine, True)

    children = descendants(picker.process.pid)
    for engine in engines:
        engine.gate.clear()
    async with front.open(CHAT, chat(opening, stream=True)) as reply:
        await reply.content.readline()
        picker.process.terminate()

        async def unready():
            return not (await picker.state())["ready"]

        await until(unready)
        for engine in engines:
            engine.gate.set()
        assert (await reply.read()).endswith(b"[DONE]\n\n")
    assert await picker.process.wait() == 0
    await until(lambda: not any(map(alive, children)))
    assert opening[:30] not in "".join(picker.log)


async def test_envoy_does_not_outlive_a_picker_that_is_killed(rig):
    (engine,) = await rig.engines(1)
    picker = await serve(rig, "--endpoint", spec(engine), "--proxy-port", free_port(), "--secure-serving=false")
    children = descendants(picker.process.pid)
    assert children
    picker.process.kill()
    await until(lambda: not any(map(alive, children)))


async def test_the_endpoints_file_is_reloaded_and_a_bad_edit_keeps_the_pool(rig, tmp_path):
    a, b = await rig.engines(2)
    path = tmp_path / "endpoints"
    path.write_text(f"\ufeff# The pool\r\n\r\n  http://localhost:{a.port}/ , events = {a.events_port} # warm\r\n")
    picker = await rig.picker([a], endpoint=(), endpoints_file=path)
    path.write_text(f"{spec(b)}\nnonsense\n")
    assert "line 2" in (await until(picker.failing))["membership"]
    assert list(await picker.endpoints()) == [a.address]
    path.write_text(spec(b))
    await picker.listening(b)
    assert (list(await picker.endpoints()), await picker.failing()) == ([b.address], {})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "give --endpoint"),
        (["--endpont=a:1"], "--endpoint"),
        (["--endpoint=nonsense"], "HOST:PORT"),
        (["--endpoint=127.0.0.1:1,events=1", "--max-body-bytes=lots"], "64MiB"),
        (["--endpoint=127.0.0.1:1,events=1", "--index-secret=" + "\udcff" * 16], "base64"),
        (["--endpoint=127.0.0.1:1,events=1", "--tokenizer=/absent"], "no folder /absent"),
        (["--endpoint=127.0.0.1:1,events=1", "--cert-path=/absent"], "tls.crt"),
        (["--endpoint=127.0.0.1:1,events=1", "--grpc-port={taken}"], "--grpc-port"),
        (["--endpoint=127.0.0.1:1,events=1", "--proxy-port={taken}"], "already in use"),
    ],
)
async def test_a_mistake_gets_one_clear_line(flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1]) for flag in flags]
        status, _, errors = await run(*KVPICK, "serve", *ANY_PORT_FLAGS, *flags)
    (line,) = [line for line in errors.splitlines() if not line.startswith("{")]
    assert status != 0
    assert words in line


async def test_the_demo_beats_round_robin_with_no_hub_in_reach(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    status, out, errors = await run(*KVPICK, "demo", "--chats=12", "--turns=4", env=offline)
    rates = {name: int(rate) for name, rate in re.findall(r"(round robin|kvpick) +(\d+)%", out)}
    assert (status, errors) == (0, "")
    assert rates["kvpick"] > rates["round robin"] + 15
    assert "simulated" in out


async def test_the_demo_cleans_up_on_ctrl_c(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = await asyncio.create_subprocess_exec(*KVPICK, "demo", "--chats=500", stderr=-1, env=environment)
    children = await until(lambda: descendants(process.pid), 90)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in (await process.communicate())[1]
    assert process.returncode == 130
    await until(lambda: not any(map(alive, children)))
    assert list(tmp_path.iterdir()) == []
