"""Several pools in one replica."""

import asyncio
import json

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from extproc.settings import SettingsError
from tests.support import RECORDINGS, free_port, until
from tests.support.command import KVPICK, run
from tests.support.redis import start_redis
from tests.support.rig import CHAT, COMPLETIONS, MODEL, Client, chat, completion, spec, text

TINY = str(RECORDINGS / "tiny-bos")


async def two_pools(rig, **settings):
    """The pool `gone` has no endpoint."""
    engines = {
        "first": await rig.engines(2, responses_store=True, num_blocks=128),
        "second": await rig.engines(2, responses_store=True, model=TINY, served_names=("tiny",), adapters=("poet",)),
    }
    endpoint = tuple(f"{spec(engine)},pool={name}" for name, some in engines.items() for engine in some)
    pools = tuple((name, 0) for name in ("gone", *engines))
    picker = await rig.picker([], endpoint=endpoint, pool=pools, tokenizer=None, debug_header=True, **settings)
    for name, some in engines.items():
        await picker.of(name).listening(*some)
    return engines, picker


def addresses(engines):
    return {engine.address for engine in engines}


async def test_a_pool_that_is_empty_or_flooded_does_not_harm_another(rig):
    engines, picker = await two_pools(rig, hold=True, hold_max_requests=2)
    gone, first, second = [await rig.front(picker.of(name)) for name in ("gone", "first", "second")]
    assert (await gone.send(CHAT, chat("Hi"))).status == 503
    for engine in engines["first"]:
        engine.gate.clear()
    flood = [asyncio.create_task(first.send(COMPLETIONS, completion([9 + n] * 1900))) for n in range(12)]
    assert (await next(asyncio.as_completed(flood))).status == 429
    for _ in range(4):
        assert (await second.send(CHAT, chat(text(50), model="tiny"))).engine in addresses(engines["second"])
    assert [(await picker.of(name).state())["held"] for name in ("first", "second")] == [2, 0]
    assert [list(await picker.of(name).failing()) for name in ("gone", "second")] == [["membership"], []]
    for engine in engines["first"]:
        engine.gate.set()
    await asyncio.gather(*flood)


async def test_one_front_door_routes_by_model_and_the_metrics_say_which_pool(rig):
    port = free_port()
    engines, picker = await two_pools(rig, proxy_port=port)
    front = Client(rig.session, f"127.0.0.1:{port}")
    for model, pool in ((MODEL, "first"), ("tiny", "second"), ("poet", "second")):
        assert (await front.send(CHAT, chat("Hi", model=model))).engine in addresses(engines[pool])
        assert (await picker.send(f"/explain{CHAT}", chat("Hi", model=model))).json["pool"] == pool
    assert [(await front.send(CHAT, chat("Hi", model=name))).status for name in ("unknown", "gone")] == [404, 503]
    assert sorted(card["id"] for card in (await front.send("/v1/models")).json["data"]) == [MODEL, "poet", "tiny"]
    created = await front.send("/v1/responses", {"model": "tiny", "input": "Hi"})
    assert (await front.send(f"/v1/responses/{created.json['id']}")).engine == created.engine

    await picker.reaches('kvpick_refusals_total{pool="gone",reason="rejected-no-endpoints"}', 1)
    await picker.reaches('kvpick_pick_wait_seconds_count{pool="second"}', 4)
    families = list(text_string_to_metric_families((await picker.send("/metrics")).body.decode()))
    samples = {family.name: family.samples for family in families}
    assert len(samples) == len(families)
    assert {each.labels["pool"]: each.value for each in samples["kvpick_endpoints"]} == {
        "gone": 0,
        "first": 2,
        "second": 2,
    }
    assert [(each.labels, each.value) for each in samples["kvpick_ready"]] == [({}, 1)]


async def test_the_commands_say_which_pool(rig):
    engines, picker = await two_pools(rig)

    async def kvpick(command, *flags, stdin=b""):
        status, out, errors = await run(*KVPICK, command, f"--admin-port={picker.app.admin.port}", *flags, stdin=stdin)
        return status, out + errors

    _, shown = await kvpick("top")
    assert shown.index("Pool first") < shown.index(engines["first"][0].address) < shown.index("Pool second")
    assert engines["first"][0].address not in (await kvpick("top", "--pool=second"))[1]
    status, shown = await kvpick("doctor", "--json")
    assert (status, [each["pool"] for each in json.loads(shown)["checks"] if not each["ok"]]) == (1, ["gone"])
    status, shown = await kvpick("doctor", "--pool=second")
    assert (status, "second: token-ids" in shown, "first: " in shown) == (0, True, False)
    assert "Pool second." in (await kvpick("explain", "--pool=Second", stdin=json.dumps(chat("Hi")).encode()))[1]
    assert await kvpick("top", "--pool=third") == (
        1,
        "kvpick: there is no pool 'third'; this picker has gone, first, second\n",
    )


@pytest.mark.parametrize(
    ("pools", "option", "message"),
    [
        ((("a", 0), ("b", 0)), "", "needs an option such as pool=a"),
        ((("a", 0),), ",pool=b", "there is no --pool b"),
        ((), ",pool=b", "there is no --pool b"),
        ((("a", 1), ("a", 2)), "", "given twice"),
        ((("a", 1), ("b", 1)), "", "a port of its own"),
        ((("a", None),), "", "needs a port"),
    ],
)
async def test_a_mistake_in_the_pools_stops_start_up(rig, pools, option, message):
    with pytest.raises(SettingsError, match=message):
        await rig.picker([], endpoint=(f"127.0.0.1:1{option}",), pool=pools)


async def test_replicas_with_different_index_secrets_fail_a_check_and_an_unrelated_pool_does_not(rig, tmp_path):
    redis = await start_redis(rig, tmp_path)
    engines = await rig.engines(1)
    unrelated = await rig.picker(
        await rig.engines(1), **redis.settings | {"index_secret": "the secret of another pool"}
    )
    one = await rig.picker(engines, **redis.settings)
    other = await rig.picker(engines, **redis.settings | {"index_secret": "a secret of its own"})

    async def failing():
        return ["index-secret" in await each.failing() for each in (one, other, unrelated)]

    async def both_fail():
        return await failing() == [True, True, False]

    async def one_passes():
        return "index-secret" not in await one.failing()

    await until(both_fail)
    await other.app.__aexit__()
    await until(one_passes)


async def test_the_front_door_reads_a_forms_model_and_does_not_guess_that_of_a_slow_body(rig):
    port = free_port()
    engines, _ = await two_pools(rig, proxy_port=port, body_timeout=0.5)
    front = Client(rig.session, f"127.0.0.1:{port}")
    form = aiohttp.FormData({"file": "RIFF", "model": "tiny"}, default_to_multipart=True)
    assert (await front.send("/v1/audio/transcriptions", form)).engine in addresses(engines["second"])

    async def unfinished():
        yield b'{"messages": ['
        await asyncio.Future()

    assert (await front.send(CHAT, unfinished())).status == 503
