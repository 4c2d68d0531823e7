"""Each way to break a set-up, and what doctor says of it."""

import json
import shutil
from dataclasses import replace

import pytest

from extproc.app import diagnose
from extproc.diagnostics import probe
from extproc.settings import Settings
from tests.support import RECORDINGS, free_port
from tests.support.command import KVPICK, run
from tests.support.redis import start_redis
from tests.support.rig import spec

OTHER_TOKENIZER = str(RECORDINGS / "tiny-bos")


def trouble(report):
    found = {each["name"]: (each["level"], each["detail"]) for each in report["checks"] if each["level"] != "ok"}
    assert report["ok"] == all(level == "warning" for level, _ in found.values())
    return found


async def test_a_sound_set_up_passes_and_nothing_is_left_in_redis(rig, tmp_path):
    engines, redis = await rig.engines(2), await start_redis(rig, tmp_path)
    flags = [f"--endpoint={engine.address}" for engine in engines]
    status, out, err = await run(*KVPICK, "doctor", *flags, "--json", env=redis.env)
    assert (status, trouble(json.loads(out)), err) == (0, {}, "")
    names = ["membership", "http", "prefix-caching", "events", "replay", "layout", "token-ids"]
    names += ["chat-template", "redis"]
    assert [each["name"] for each in json.loads(out)["checks"]] == names
    assert await redis.client.keys() == []


@pytest.mark.parametrize(
    ("config", "settings", "name", "level", "remedy"),
    [
        ({"api_key": "k"}, {}, "http", "failure", "--engine-api-key-file (Helm: engineApiKeySecret.name)"),
        ({"prefix_caching": False}, {}, "prefix-caching", "failure", "--enable-prefix-caching"),
        ({"events_port": None}, {}, "events", "failure", '--kv-events-config \'{"enable_kv_cache_events": true'),
        ({}, {"kv_events_port": 1}, "events", "failure", "fix or drop --kv-events-port"),
        ({"event_sources": False}, {"kv_events_port": 1}, "events", "failure", "Nothing answers on event port 1"),
        ({"replay_port": None}, {}, "replay", "warning", '"replay_endpoint"'),
        ({}, {"kv_replay_port": 1}, "replay", "failure", "--kv-replay-port"),
        ({}, {"tokenizer": OTHER_TOKENIZER}, "token-ids", "failure", "--tokenizer (Helm: tokenizer.hubName)"),
        ({}, {"tokenizer": "/no/such/folder"}, "settings", "failure", "--tokenizer"),
        ({}, {"cert_path": RECORDINGS}, "settings", "failure", "--cert-path"),
        ({}, {"engine_api_key_file": RECORDINGS / "README.md"}, "settings", "failure", "must hold one line"),
        ({"chat_template": "{{ messages[-1].content }}"}, {}, "chat-template", "failure", "--chat-template"),
        ({"render": False, "tokenize": False}, {}, "token-ids", "warning", "--enable-scale-out"),
    ],
)
async def test_a_fault_of_an_engine_is_named_with_its_remedy(rig, config, settings, name, level, remedy):
    (engine,) = await rig.engines(1, **config)
    found = trouble(await diagnose(Settings(endpoint=(engine.address,), **settings)))
    assert found.keys() == {name}
    assert found[name][0] == level
    assert remedy in found[name][1]


async def test_an_event_port_of_another_engine_is_found_by_a_test_prompt(rig, monkeypatch):
    monkeypatch.setattr(probe, "_EVENT_TIMEOUT_SECONDS", 2)
    ours, other = await rig.engines(2, event_sources=False)
    found = trouble(await diagnose(Settings(endpoint=(f"{ours.address},events={other.events_port}",))))
    assert "did not announce a test prompt" in found["events"][1]


async def test_a_replay_port_of_another_engine_is_named(rig):
    ours, other = await rig.engines(2)
    found = trouble(await diagnose(Settings(endpoint=(f"{ours.address},replay={other.replay_port}",))))
    assert "not the one that it reports" in found["replay"][1]


@pytest.mark.parametrize(("tokenizing", "effect"), [(True, "exact but slower"), (False, "only approximately")])
async def test_a_missing_template_is_named_whether_or_not_the_engine_tokenizes(rig, tmp_path, tokenizing, effect):
    (engine,) = await rig.engines(1, render=tokenizing, tokenize=tokenizing)
    shutil.copy(f"{rig.model}/tokenizer.json", tmp_path)
    _, detail = trouble(await diagnose(Settings(endpoint=(engine.address,), tokenizer=str(tmp_path))))["chat-template"]
    assert "has no chat template" in detail
    assert effect in detail


async def test_a_model_that_only_the_engines_have_is_a_warning_with_a_hint(rig):
    (engine,) = await rig.engines(1)
    engine.config.model = "/models/only-there"
    found = trouble(await diagnose(Settings(endpoint=(engine.address,))))
    assert found.keys() == {"tokenizer"}
    assert "tokenizer.volume" in found["tokenizer"][1]


async def test_redis_faults_are_told_apart(rig, tmp_path):
    (engine,), redis = await rig.engines(1), await start_redis(rig, tmp_path)
    sound = Settings(endpoint=(spec(engine),), **redis.settings)

    async def said(settings):
        (finding,) = trouble(report := await diagnose(settings)).values()
        assert "pa55" not in json.dumps(report)
        return finding[1]

    assert "--redis-password" in await said(replace(sound, redis_password="pa55 but wrong"))
    assert "cannot be reached" in await said(replace(sound, redis_url=f"redis://127.0.0.1:{free_port()}"))
    assert "not answer as Redis does" in await said(replace(sound, redis_url=f"redis://{engine.address}"))
    await redis.client.config_set("maxmemory", 1)
    assert "maxmemory" in await said(sound)
    await redis.client.config_set("maxmemory", 0)
    await redis.client.execute_command("ACL", "SETUSER", "default", "-publish")
    assert "denies a command" in await said(sound)


async def test_it_asks_a_running_picker_and_names_only_the_endpoint_at_fault(rig):
    (good, bad), picker, _ = await rig.pool(2)
    command = [*KVPICK, "doctor", f"--admin-port={picker.app.admin.port}"]
    assert (await run(*command))[0] == 0
    await bad.stop()
    status, out, _ = await run(*command, env={"COLUMNS": "400"})
    (line,) = [line for line in out.splitlines() if line.startswith("FAIL")]
    assert status == 1
    assert bad.address in line
    assert good.address not in line
    assert "pool.targetPorts" in line
