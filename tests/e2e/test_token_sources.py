"""Where token ids come from when nothing is set, and when something is wrong."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from huggingface_hub import hf_hub_download

from extproc.tokenization.loader import candidates
from extproc.types import EngineInfo
from tests.support import SMOL, until
from tests.support.fleets import hashes_of, ids, stored
from tests.support.rig import CHAT, COMPLETIONS, chat, completion, text
from tests.support.scripted import ScriptedEngine

BODY = chat("Hello", "Hi.", "When is high tide?", chat_template_kwargs={"unused": 1})


async def becomes(picker, source, path=CHAT, body=BODY):
    async def explained():
        reply = await picker.explain(path, body)
        return reply if reply["token_source"] == source else None

    return await until(explained)


async def check(picker, name):
    return next(each for each in (await picker.state())["checks"] if each["name"] == name)


async def truth(rig, engine, body=BODY):
    return [(await rig.direct(engine).send(f"{CHAT}/render", body)).json["token_ids"]]


async def elsewhere(rig, tmp_path, **config):
    """Engines that loaded their model from a folder that the picker does not have."""
    shutil.copytree(rig.model, folder := tmp_path / "model")
    engines = await rig.engines(2, model=str(folder), **config)
    shutil.rmtree(folder)
    return engines


async def test_with_no_settings_the_model_is_found_on_the_hub(rig):
    (engine,) = await rig.engines(1, model=SMOL)
    picker = await rig.picker([engine], tokenizer=None)
    assert (await becomes(picker, "local"))["prompts"] == await truth(rig, engine)
    assert await picker.failing() == {}


def test_a_path_may_give_the_hub_name_away():
    root = "/cache/models--Qwen--Qwen3-8B/snapshots/abc"
    assert candidates(EngineInfo(frozenset(["chat", "org/name"]), root=root)) == [root, "Qwen/Qwen3-8B", "org/name"]


@pytest.mark.parametrize("config", [{}, {"render": False}, {"api_key": "key"}], ids=str)
async def test_a_model_that_we_cannot_load_is_tokenized_by_the_engine_with_a_hint(rig, tmp_path, config):
    (key := tmp_path / "key").write_text("key\n")
    (reference,), engines = await rig.engines(1), await elsewhere(rig, tmp_path, **config)
    picker = await rig.picker(engines, tokenizer=None, engine_api_key_file=key)

    async def hinted():
        return "no folder" in (await check(picker, "tokenizer"))["detail"]

    await until(hinted)
    assert (await becomes(picker, "engine"))["prompts"] == await truth(rig, reference)
    batch = await becomes(picker, "engine", COMPLETIONS, completion(["a b", "c"]))
    assert len(batch["prompts"]) == 2
    assert await picker.failing() == {}
    assert await picker.metric('kvpick_token_source_switches_total{to="engine"}') == 2


async def test_a_refused_key_is_a_state_of_its_own(rig, tmp_path):
    engines = await elsewhere(rig, tmp_path, api_key="key", tokenize=False)
    picker = await rig.picker(engines, wait=False, tokenizer=None)
    await becomes(picker, "approximate")

    async def named():
        return ["--engine-api-key-file" in detail for detail in (await picker.failing()).values()] == [True, True]

    await until(named)


async def test_an_engine_that_does_not_tokenize_leaves_that_to_the_others(rig, tmp_path):
    engines = [*await elsewhere(rig, tmp_path, api_key="key"), *await elsewhere(rig, tmp_path)]
    picker = await rig.picker(engines, wait=False, tokenizer=None)
    sources = [(await picker.explain(CHAT, chat("Hi")))["token_source"] for _ in range(20)]
    assert sources.count("engine") >= 20 - len(engines) // 2


async def test_with_no_tokenizer_at_all_approximate_keys_keep_conversations_together(rig, tmp_path):
    picker = await rig.picker(await elsewhere(rig, tmp_path, render=False, tokenize=False), tokenizer=None)
    front = await rig.front(picker)
    for opening in [text(300) for _ in range(4)]:
        first = await front.send(CHAT, chat(opening))
        for _ in range(2):
            await picker.settled()  # A prompt this short would rather move than share a busy engine.
            assert (await front.send(CHAT, chat(opening, "Yes.", text(9)))).engine == first.engine
    assert (await becomes(picker, "approximate"))["prompts"] == []
    assert "--enable-scale-out" in (await picker.failing())["tokenizer"]


async def test_a_model_with_no_template_sends_only_chats_to_the_engine(rig, tmp_path):
    shutil.copy(Path(rig.model, "tokenizer.json"), tmp_path)
    picker = await rig.picker(await rig.engines(1), tokenizer=str(tmp_path))
    await becomes(picker, "engine")
    await becomes(picker, "local", COMPLETIONS, completion("a b"))
    assert "has no chat template" in (await check(picker, "tokenizer"))["detail"]


async def test_a_dispute_over_one_kind_of_request_lasts_until_that_request_agrees(rig):
    own = json.loads(Path(rig.model, "tokenizer_config.json").read_text())["chat_template"]
    (engine,) = await rig.engines(1, chat_template="{{ 'Today ' if unused }}" + own)
    picker = await rig.picker([engine])
    assert (await becomes(picker, "engine"))["prompts"] == await truth(rig, engine)
    assert list(await picker.failing()) == ["token-ids"]
    engine.config = replace(engine.config, chat_template=None)
    await engine.restart()
    await becomes(picker, "local")
    assert await picker.failing() == {}
    assert await picker.metric("kvpick_token_source_switches_total") == 2


async def test_an_engine_that_runs_the_file_as_it_is_gets_that_tokenizer(rig, tmp_path):
    shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (engine,), body = await rig.engines(1, model=str(tmp_path)), completion("a    12\n\n    7")
    picker = await rig.picker([engine], tokenizer=SMOL)
    (theirs,) = (await rig.direct(engine).send(f"{COMPLETIONS}/render", body)).json

    async def same():
        reply = await picker.explain(COMPLETIONS, body)
        return (reply["token_source"], reply["prompts"]) == ("local", [theirs["token_ids"]])

    await until(same)


async def test_engines_that_fail_to_tokenize_are_soon_left_alone(rig):
    calls, engine = [], ScriptedEngine()

    async def render(request):
        calls.append(request)
        return web.Response(status=500)

    engine.routes = [web.post(f"{CHAT}/render", render)]
    await rig.enter_async_context(engine)
    picker = await rig.picker([], endpoint=(engine.spec(),), tokenizer=None)
    assert {(await picker.explain(CHAT, BODY))["token_source"] for _ in range(20)} == {"approximate"}
    assert 3 <= len(calls) < 8
    assert "answered 500" in (await picker.failing())["tokenizer"]


@pytest.mark.parametrize("newer", [True, False])
async def test_an_sglang_engine_with_pages_of_one_token(rig, newer):
    engine = ScriptedEngine(replay_buffer=9, tells_start=False)
    events, replay = (int(option.partition("=")[2]) for option in engine.spec().split(",")[1:])
    info = {"kv_events_config": json.dumps({"endpoint": f"tcp://*:{events}", "replay_endpoint": f"tcp://*:{replay}"})}
    info = {"kv_events": {"endpoint_port_base": events, "replay_endpoint_port_base": replay}} if newer else info

    async def server_info(_):
        return web.json_response(info)

    engine.routes = [web.get("/server_info", server_info)]
    await rig.enter_async_context(engine)
    tokens = ids(50)
    hashes = hashes_of(tokens, 1)
    pages = [
        stored([[token, token + 1]] if newer else [token], [own], parent, 1, cache_salt="t")
        for token, own, parent in zip(tokens, hashes, [None, *hashes], strict=False)
    ]
    await engine.publish(*pages)
    picker = await rig.picker([], endpoint=(engine.address,))
    await picker.settled(engine)
    assert await picker.holds("/generate", {"input_ids": tokens, "cache_salt": "t"}) == {engine.address: 49}
    assert await picker.holds("/generate", {"input_ids": tokens}) == {engine.address: 0}


@pytest.mark.parametrize(("render", "source"), [(True, "engine"), (False, "approximate")])
async def test_chats_of_gpt_oss_are_never_tokenized_by_its_template(rig, tmp_path, render, source):
    folder = shutil.copytree(rig.model, tmp_path / "gpt-oss-20b")
    (folder / "config.json").write_text('{"model_type": "gpt_oss"}')
    _, picker, _ = await rig.pool(1, model=str(folder), render=render, settings={"tokenizer": str(folder)})

    async def sources():
        bodies = {CHAT: chat(text(20)), COMPLETIONS: completion(text(20))}
        return [(await picker.explain(*each))["token_source"] for each in bodies.items()] == [source, "local"]

    await until(sources)
