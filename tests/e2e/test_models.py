"""Several base models in one pool, the pool's model list, and the client's name for a model."""

import json
import shutil
import weakref

import pytest

from extproc.scheduling.policies import Rewrite
from tests.support import RECORDINGS, until
from tests.support.rig import CHAT, DUPLEX, MODEL, chat, spec, text

TINY = str(RECORDINGS / "tiny-bos")
REWRITE = "x-gateway-model-name-rewrite"


async def assert_exact(picker, front, engines, model):
    """A new chat is tokenized in process, and its next turn hits as predicted. Returns the engine that served it."""
    body = chat(text(300), model=model, max_tokens=2)

    async def is_local():
        return "token_source=local" in (await front.send(CHAT, chat("Hi", model=model))).headers["x-kvpick"]

    await until(is_local)
    first = await front.send(CHAT, body)
    await picker.settled(*engines)
    again = await front.send(CHAT, body)
    assert (again.engine, again.cached > 0) == (first.engine, True)
    assert f"cached_tokens={again.cached};" in again.headers["x-kvpick"]
    return first.engine


async def tokenizers_are(picker, *names):
    async def check():
        return sorted(str(each["tokenizer"]) for each in (await picker.state())["models"]) == sorted(names)

    await until(check)


@pytest.mark.parametrize("with_flag", [False, True])
async def test_each_model_of_a_pool_is_tokenized_in_process(rig, with_flag):
    engines = [*await rig.engines(2), *await rig.engines(2, model=TINY, served_names=("tiny",), adapters=("poet",))]
    picker = await rig.picker(engines, tokenizer=rig.model if with_flag else None, debug_header=True)
    front = await rig.front(picker)
    await tokenizers_are(picker, rig.model, TINY)
    for model in (MODEL, "tiny", "poet"):
        await assert_exact(picker, front, engines, model)
    assert await picker.failing_after_next_check() == {}
    assert (await picker.send("/doctor", b"")).json["ok"]


async def test_a_flag_names_the_tokenizer_or_the_template_of_one_model(rig, tmp_path):
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    (tmp_path / "plain.jinja").write_text(template)
    copy = str(shutil.copytree(TINY, tmp_path / "copy"))
    engines = [*await rig.engines(1), *await rig.engines(1, model=TINY, served_names=("tiny",), chat_template=template)]
    flags = {"model_tokenizer": (("tiny", copy),), "model_chat_template": (("tiny", str(tmp_path / "plain.jinja")),)}
    picker = await rig.picker(engines, tokenizer=None, debug_header=True, **flags)
    front = await rig.front(picker)
    await tokenizers_are(picker, rig.model, copy)
    for model in (MODEL, "tiny"):
        await assert_exact(picker, front, engines, model)


async def test_a_mismatch_names_its_model_and_leaves_the_other_alone(rig):
    odd = await rig.engines(1, model=TINY, served_names=("tiny",), chat_template="{{ messages[0].content }}")
    engines = [*await rig.engines(1), *odd]
    picker = await rig.picker(engines, tokenizer=None, debug_header=True)

    async def fails():
        return (await picker.failing()).get("token-ids")

    assert (await until(fails)).startswith("tiny ")
    await assert_exact(picker, await rig.front(picker), engines, MODEL)


async def test_a_rollout_to_another_model_under_the_same_name_is_exact_on_both_and_drops_the_old(rig, tmp_path):
    old, new = await rig.engines(2), await rig.engines(2, model=TINY)
    listed = tmp_path / "endpoints"
    listed.write_text("\n".join(map(spec, old)))
    picker = await rig.picker([], endpoints_file=listed, tokenizer=None, debug_header=True)
    front = await rig.front(picker)
    await tokenizers_are(picker, rig.model)
    encoder = weakref.ref(picker.served.models.commonest.state.tokenizer.encoder)

    listed.write_text("\n".join(map(spec, old + new)))
    await picker.listening(*old, *new)
    await tokenizers_are(picker, rig.model, TINY)
    used = set()

    async def both_are_used():
        used.add(await assert_exact(picker, front, old + new, MODEL))
        return used & {each.address for each in old} and used & {each.address for each in new}

    await until(both_are_used)
    listed.write_text("\n".join(map(spec, new)))
    await tokenizers_are(picker, TINY)
    await assert_exact(picker, front, new, MODEL)
    await until(lambda: encoder() is None)


async def test_the_model_list_has_the_whole_pool_but_only_for_a_client_with_the_key(rig, tmp_path):
    (tmp_path / "key").write_text("ours")
    engines = [
        *await rig.engines(1, api_key="ours", adapters=("poet",)),
        *await rig.engines(1, api_key="ours", adapters=("critic",)),
        *await rig.engines(1, api_key="ours", served_names=("large",)),
    ]
    picker = await rig.picker(engines, engine_api_key_file=tmp_path / "key")
    picker.served.parts.policies.rewrites = [Rewrite(frozenset(["latest"]), ("large",), (1,))]
    front = await rig.front(picker)

    async def lists_all():
        reply = await front.send("/v1/models", headers={"authorization": "Bearer ours"})
        return sorted(card["id"] for card in reply.json["data"]) == ["critic", MODEL, "large", "latest", "poet"]

    await until(lists_all)
    for headers in ({}, {"authorization": "Bearer wrong"}):
        assert (await front.send("/v1/models", headers=headers)).status == 401


@pytest.mark.parametrize("mode", [DUPLEX, "BUFFERED", "STREAMED"])
async def test_the_clients_model_name_comes_back_after_a_rewrite(rig, mode):
    (engine,), _, front = await rig.pool(1, response=mode, responses_store=True)
    name = 'my "model" é'

    async def send(path, body):
        reply = await front.send(path, body | {"model": name}, headers={REWRITE: MODEL})
        assert json.loads(engine.requests[-1].body)["model"] == MODEL
        if not body.get("stream"):
            return [reply.json]
        return [json.loads(line[5:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]

    for stream in (False, True):
        assert {each["model"] for each in await send(CHAT, chat("Hi", stream=stream))} == {name}
        last = (await send("/v1/responses", {"input": "Hi", "metadata": {"model": MODEL}, "stream": stream}))[-1]
        response = last.get("response", last)
        assert (response["model"], response["metadata"]) == (name, {"model": MODEL})
