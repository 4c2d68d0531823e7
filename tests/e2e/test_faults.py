"""Set-ups that silently break other routers: the right check must fire, and the hit rate must hold."""

import asyncio
import statistics

import pytest

from extproc.demo.chats import run_chats
from extproc.gateway.envoy_config import round_robin_config
from tests.support import RECORDINGS, free_port, until
from tests.support.rig import MODEL, Rig, spec

ENGINES = 5
ROUNDS = 5  # The hit rate of a single round is up to four points from the mean.
WRONG_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def chats(client, seed):
    """One request at a time, so that the hit rate does not depend on how busy the test machine is."""
    return run_chats(client.url, MODEL, chats=12, turns=5, at_once=1, words=600, seed=seed)


def fails(picker, name):
    return any(check.name == name and not check.ok for check in picker.served.checks.all())


@pytest.fixture(scope="module")
def healthy(demo_model):
    """The hit rate of a run with no fault and no settings, which raises no check and leaves round robin far behind."""

    async def run():
        async with Rig(demo_model) as rig:
            engines, picker, front = await rig.pool(ENGINES, settings={"tokenizer": None})
            port = free_port()
            plain = await rig.envoy(
                round_robin_config("127.0.0.1", port, [("127.0.0.1", e.port) for e in engines]), port
            )
            ours = statistics.fmean([(await chats(front, seed)).hit_rate for seed in range(ROUNDS)])
            assert ours > (await chats(plain, ROUNDS)).hit_rate + 0.30
            picker.served.parts.tracker.expire(everything=True)
            assert await picker.failing_after_next_check() == {}
            return ours

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("template", "token-ids", "--chat-template"),
        ("template, and engines that do not tokenize", "token-ids", "--chat-template"),
        ("tokenizer", "token-ids", "--tokenizer"),
        ("events off", "events", "--kv-events-config"),
        ("event port", "events", "--kv-events-port"),
    ],
)
@pytest.mark.parametrize("response", ["FULL_DUPLEX_STREAMED", "NONE"])
async def test_a_fault_is_named_and_the_hit_rate_holds(rig, healthy, tmp_path, response, fault, check, words):
    tokenizing = "do not tokenize" not in fault
    engines = await rig.engines(ENGINES - 1, render=tokenizing, tokenize=tokenizing)
    engines += await rig.engines(
        1, render=tokenizing, tokenize=tokenizing, events_port=None if fault == "events off" else 0
    )
    settings = {"endpoint": tuple(engine.address for engine in engines)}
    if fault.startswith("template"):
        (path := tmp_path / "wrong.jinja").write_text(WRONG_TEMPLATE)
        settings["chat_template"] = path
    elif fault == "tokenizer":
        settings["tokenizer"] = str(RECORDINGS / "tiny-bos")
    elif fault == "event port":
        settings["endpoint"] = (*map(spec, engines[:-1]), f"{engines[-1].address},events={free_port()}")
    picker = await rig.picker(engines, wait=False, **settings)
    await picker.listening(*engines[:-1])
    front = await rig.front(picker, response=response)
    rates, named = [], asyncio.create_task(until(lambda: fails(picker, check), seconds=30))
    while len(rates) < ROUNDS or not named.done():
        rates.append((await chats(front, len(rates))).hit_rate)
    await named
    failing = await picker.failing()
    assert statistics.fmean(rates) > healthy - 0.05
    assert list(failing) == [check]
    assert words in failing[check]
    assert check == "token-ids" or failing[check].startswith(f"{engines[-1].address}: ")


async def test_a_start_against_warm_engines_with_no_replay_raises_nothing_and_becomes_exact(rig, healthy):
    engines = await rig.engines(ENGINES, replay_port=None)
    for number, engine in enumerate(engines):
        await run_chats(rig.direct(engine).url, MODEL, chats=1, turns=1, at_once=1, words=600, seed=100 + number)
    picker = await rig.picker(engines)
    front = await rig.front(picker)
    results = [await chats(front, seed) for seed in range(ROUNDS)]
    picker.served.parts.tracker.expire(everything=True)
    assert statistics.fmean(each.hit_rate for each in results) > healthy - 0.05
    assert await picker.failing_after_next_check() == {}
    cached = sum(each.cached_tokens for each in results)
    assert await picker.metric("kvpick_predicted_cached_tokens_total") > 0.9 * cached
    assert sum(each["history_blocks"] for each in (await picker.endpoints()).values()) == 0
