"""Past each limit comes a quick refusal or a counted fall-back, and other requests and endpoints go on as before."""

import asyncio
import hashlib
import json
import resource

import pytest

from benchmarks.common import cpu_seconds
from extproc.index.decoding import MAX_BATCH_BYTES
from extproc.prompts.errors import MAX_PROMPTS, MAX_TOKENS
from tests.support import until
from tests.support.command import serve
from tests.support.fleets import ids, stored
from tests.support.rig import CHAT, COMPLETIONS, chat, completion, spec, text
from tests.support.scripted import ScriptedEngine

SQUARE = "{% for a in messages %}{% for b in messages %}{% set c = b.role %}{% endfor %}{% endfor %}."
ECHOING = "{% for a in messages %}{{ messages[0].content }}{% endfor %}"
MEMORY, CPU_SECONDS = 2**30, 5


def turns(count, first="a"):
    return json.dumps(chat(first, *["a"] * count), separators=(",", ":")).encode()


async def test_bodies_past_each_limit_fall_back_under_a_cap_on_memory_and_time(rig, tmp_path):
    engine = await rig.enter_async_context(ScriptedEngine())
    (tmp_path / "template").write_text(f"{{% if square %}}{SQUARE}{{% else %}}{ECHOING}{{% endif %}}")
    flags = [f"--endpoint={engine.spec()}", f"--tokenizer={rig.model}", f"--chat-template={tmp_path / 'template'}"]
    picker = await serve(rig, *flags)
    resource.prlimit(picker.process.pid, resource.RLIMIT_DATA, (MEMORY, MEMORY))
    square = b',"chat_template_kwargs":{"square":true}}'
    image = {"type": "image_url", "image_url": {"url": "a"}}
    cases = [
        (COMPLETIONS, b'{"prompt":' + b"[" * 100_000 + b"]" * 100_000 + b"}", {"invalid-body"}),
        (COMPLETIONS, b'{"prompt":"a","x":[' + b"[[[[]]]]," * 7_000_000 + b"0]}", {"too-large"}),
        (COMPLETIONS, completion(["a"] * (MAX_PROMPTS + 1)), {"too-large"}),
        (COMPLETIONS, completion("a " * 30_000_000), {"too-large"}),
        (COMPLETIONS, completion([1] * (MAX_TOKENS + 1)), {"too-large"}),
        (COMPLETIONS, completion("\u00e9" * 3_000_000), {"too-large", "deadline"}),
        (COMPLETIONS, b'{"prompt":"' + "\u6f6e".encode() * 16_000_000 + b'"}', {"too-large"}),
        (COMPLETIONS, b'{"prompt":"' + ("\u6f6e" * 100_000 + "a b").encode() * 160 + b'"}', {"too-large", "deadline"}),
        (COMPLETIONS, b'{"prompt":"a","x":"' + b"\xed\xa0\x80" * 20_000_000 + b'"}', {"invalid-body"}),
        (CHAT, turns(1500, "a" * 20_000), {"too-large"}),
        (CHAT, turns(20_000)[:-1] + square, {"template-limit", "engine-unavailable", "deadline"}),
        (CHAT, chat([image] * 200_000), {"too-large"}),
    ]
    for number, (path, body, reasons) in enumerate(cases):
        before = cpu_seconds(picker.process.pid)
        assert (await picker.explain(path, body))["fallback"] in reasons, number

        async def free():
            return (await picker.explain(COMPLETIONS, completion("word " * 20_000)))["token_source"] == "local"

        await until(free)
        assert cpu_seconds(picker.process.pid) - before < CPU_SECONDS, number
    assert (await (await rig.front(picker)).send(*cases[2][:2])).status == 200
    assert await picker.metric('kvpick_fallbacks_total{reason="too-large"}') == 1
    assert not any('"level": "error"' in line for line in picker.log)


async def test_a_template_too_slow_for_the_loop_is_still_rendered_exactly(rig, monkeypatch):
    monkeypatch.setattr("extproc.tokenization.service._SECONDS_ON_THE_LOOP", 0)
    picker = await rig.picker(await rig.engines(1))
    assert (await picker.explain(CHAT, chat("a", "b", "c")))["token_source"] == "local"


@pytest.mark.parametrize(
    ("settings", "reason"), [({"body_timeout": 0.05}, "slow-body"), ({"max_buffered_bytes": 100_000}, "buffer-full")]
)
async def test_a_body_that_cannot_be_waited_for_is_routed_on_load_and_arrives_whole(rig, settings, reason):
    _, picker, front = await rig.pool(1, settings=settings)
    pieces, go_on = [bytes([n]) * 150_000 for n in range(3)], asyncio.Event()

    async def upload():
        yield pieces[0]
        await go_on.wait()
        for piece in pieces[1:]:
            yield piece

    sending = asyncio.create_task(front.send("/v1/responses", upload()))
    await until(lambda: picker.metric(f'kvpick_fallbacks_total{{reason="{reason}"}}'))
    await buffered(picker, 0)
    assert (await front.send(CHAT, chat(text(20)))).status == 200
    go_on.set()
    assert (await sending).json["sha256"] == hashlib.sha256(b"".join(pieces)).hexdigest()
    await picker.settled()


async def buffered(picker, size):
    """Workers report their share with each heartbeat, so the figure may be a second old."""

    async def check():
        return (await picker.state())["buffered_bytes"] == size

    await until(check)


async def test_a_client_that_leaves_in_the_middle_of_its_body_frees_its_room(rig):
    _, picker, front = await rig.pool(1)

    async def upload():
        yield b"x" * 1000
        await asyncio.Event().wait()

    sending = asyncio.create_task(front.send(CHAT, upload()))
    await buffered(picker, 1000)
    sending.cancel()
    await buffered(picker, 0)


@pytest.mark.parametrize("size", [MAX_BATCH_BYTES + 1, 65 * 2**20])
async def test_a_huge_event_message_or_metrics_page_costs_only_that_endpoint_and_only_for_now(rig, size):
    (good,), bad = await rig.engines(1), await rig.enter_async_context(ScriptedEngine())
    bad.page = "vllm:num_requests_running 1\n" * 200_000
    picker = await rig.picker([], endpoint=(spec(good), bad.spec()))
    await picker.listening(good)
    await bad.subscribed()
    await bad.publish(stored(before := ids(33)))
    await picker.settled(bad)
    await bad.send(bytes(size))
    await rig.direct(good).send(COMPLETIONS, completion(theirs := list(range(10, 43))))

    after = ids(33)

    async def heard_again():
        await bad.publish(stored(after))
        return (await picker.holds(COMPLETIONS, completion(after)))[bad.address] == 32

    await until(heard_again)
    assert (await picker.holds(COMPLETIONS, completion(before)))[bad.address] == 0
    assert (await picker.holds(COMPLETIONS, completion(theirs)))[good.address] == 32


async def test_no_series_grows_with_what_clients_send(rig):
    _, picker, front = await rig.pool(1)

    async def series():
        lines = (await picker.send("/metrics")).body.decode().splitlines()
        return {line.rpartition(" ")[0] for line in lines if line.startswith("kvpick_") and "check_ok" not in line}

    before = await series()
    for n in range(50):
        headers = {"x-llm-d-inference-fairness-id": f"t{n}", "x-llm-d-inference-objective": f"o{n}"}
        await front.send(f"/p{n}{CHAT}" if n % 2 else f"/p{n}", chat("Hi", model=f"m{n}"), headers=headers)
    assert await series() == before


@pytest.mark.parametrize(
    ("first", "status"), [(b'{"x": NaN, "model": "alias", "prompt": "', 200), (b'{"prompt": "', 503)]
)
async def test_a_slow_body_has_its_model_rewritten_or_is_refused(rig, first, status):
    _, picker, front = await rig.pool(1, settings={"body_timeout": 0.05})
    rest = b'Hi", "max_tokens": 1}'

    async def upload():
        yield first
        await until(lambda: picker.metric("kvpick_requests_total"))
        yield rest

    headers = {"x-llm-d-model-name-rewrite": "demo", "content-length": str(len(first + rest))}
    assert (await front.send(COMPLETIONS, upload(), headers=headers)).status == status
