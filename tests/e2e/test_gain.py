"""Shadow mode, recording, the report, and the record of each request."""

import asyncio
import json
from pathlib import Path

import pytest

from extproc.demo.chats import run_chats
from extproc.gateway.envoy_config import round_robin_config
from tests.support import free_port, until
from tests.support.command import KVPICK, run, serve
from tests.support.redis import SECRET
from tests.support.rig import CHAT, COMPLETIONS, MODEL, Client, chat, completion, processor_of, spec, text

SPEED = {"seconds_per_prefill_token": 2e-5, "seconds_per_output_token": 1e-3}


async def shadowing(rig, engines, **settings):
    picker = await rig.picker(engines, shadow_port=0, **settings)
    return picker, Client(rig.session, f"127.0.0.1:{picker.app.gain.shadow_server.port}")


async def round_robin_with_mirror(rig, engines, shadow_port):
    port = free_port()
    config = round_robin_config("127.0.0.1", port, [("127.0.0.1", engine.port) for engine in engines])
    (mirror,) = round_robin_config("127.0.0.1", port, [("127.0.0.1", shadow_port)])["static_resources"]["clusters"]
    config["static_resources"]["clusters"].append(mirror | {"name": "mirror"})
    manager = config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    manager["route_config"]["virtual_hosts"][0]["request_mirror_policies"] = [{"cluster": "mirror"}]
    return await rig.envoy(config, port)


async def report_of(picker, requests):
    async def counted():
        report = (await picker.send("/report")).json
        return report["requests"] == requests and report

    return await until(counted)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_the_report_and_a_replay_of_mirrored_traffic_foretell_the_hit_rate(rig, tmp_path):
    def chats(client):
        return run_chats(client.url, MODEL, chats=20, turns=5, at_once=3, words=900, seed=1)

    engines = await rig.engines(4, **SPEED)
    trace = tmp_path / "trace.jsonl"
    picker, _ = await shadowing(rig, engines, record_trace=trace)
    round_robin = await chats(await round_robin_with_mirror(rig, engines, picker.app.gain.shadow_server.port))
    await picker.reaches("kvpick_observed_prompt_tokens_total", round_robin.prompt_tokens)
    await picker.reaches('kvpick_trace_rows_total{result="written"}', 100)
    report = json.loads((await run(*KVPICK, "report", f"--admin-port={picker.app.admin.port}", "--json"))[1])
    assert (report["mode"], report["requests"], report["hit_rate"]) == ("shadow", 100, round_robin.hit_rate)
    assert sum(len(engine.requests) for engine in engines) == 100
    assert await picker.metric("kvpick_requests_total") == await picker.metric("kvpick_saved_tokens_total") == 0
    assert await picker.failing_after_next_check() == {}

    _, live, front = await rig.pool(4, **SPEED)
    really = await chats(front)
    flags = ["--engines=4", "--policy=kvpick", "--cache-tokens=65536", "--prefill-rate=50000", "--step-time=1ms"]
    (replayed,) = json.loads((await run(*KVPICK, "replay", trace, *flags, "--json"))[1])["runs"]
    print(f"round robin {round_robin.hit_rate}, kvpick {really.hit_rate}", report, replayed)
    assert really.hit_rate > round_robin.hit_rate + 0.2
    assert report["available_hit_rate"] == pytest.approx(really.hit_rate, abs=0.05)
    assert replayed["hit_rate"] == pytest.approx(really.hit_rate, abs=0.05)
    assert (await report_of(live, 100))["saved_tokens"] == really.cached_tokens


async def test_a_requests_own_blocks_do_not_count_even_if_they_come_before_its_copy(rig, monkeypatch):
    (engine,) = await rig.engines(1)
    picker, mirror = await shadowing(rig, [engine])
    body = completion([7] * 161)
    await rig.direct(engine).send(COMPLETIONS, body)
    await picker.settled(engine)
    assert (await mirror.send(COMPLETIONS, body)).status == 204
    assert (await report_of(picker, 1))["available_hit_rate"] == 0
    await mirror.send(COMPLETIONS, body)
    assert (await report_of(picker, 2))["available_hit_rate"] == 160 / 322

    # Blocks that an engine has had for a while count, whoever sent them.
    await rig.direct(engine).send(COMPLETIONS, completion([8] * 161))
    await picker.settled(engine)
    shadow = picker.served.shadow
    for _ in range(2):
        monkeypatch.setattr(shadow, "_period_ends", 0)
        shadow.maintain()
    await mirror.send(COMPLETIONS, completion([8] * 161))
    assert (await report_of(picker, 3))["available_hit_rate"] == 320 / 483


async def test_an_answer_that_the_next_turn_repeats_counts_at_once(rig):
    (engine,) = await rig.engines(1)
    picker, mirror = await shadowing(rig, [engine])
    body = completion([7] * 160, max_tokens=65, return_token_ids=True)
    await mirror.send(COMPLETIONS, body)
    answer = (await rig.direct(engine).send(COMPLETIONS, body)).json["choices"][0]["token_ids"]
    await picker.settled(engine)
    await mirror.send(COMPLETIONS, completion([7] * 160 + answer + [8] * 75))
    assert (await report_of(picker, 2))["available_hit_rate"] == (160 + 64) / (160 + 300)


@pytest.mark.parametrize(("max_tokens", "chunk"), [(1, 512), (3000, 2048)])
async def test_the_first_chunk_of_a_turns_own_prefill_is_not_taken_for_an_answer(rig, max_tokens, chunk):
    (engine,) = await rig.engines(1)
    picker, mirror = await shadowing(rig, [engine])
    await mirror.send(COMPLETIONS, completion([7] * 320, max_tokens=max_tokens))
    turn = [7] * 320 + [8] * 2000
    await rig.direct(engine).send(COMPLETIONS, completion(turn[:chunk], max_tokens=1))
    await picker.settled(engine)
    await mirror.send(COMPLETIONS, completion(turn))
    assert (await report_of(picker, 2))["available_hit_rate"] == 320 / (320 + 2320)


async def test_mirrored_and_routed_requests_are_both_reported(rig):
    picker, mirror = await shadowing(rig, await rig.engines(1))
    front = await rig.front(picker)
    await mirror.send(COMPLETIONS, completion([7] * 161))
    await report_of(picker, 1)
    for _ in range(2):
        await front.send(COMPLETIONS, completion([8] * 161, stream=True))
    report = await report_of(picker, 2)
    assert (report["saved_tokens"], report["also"]["mode"], report["also"]["requests"]) == (160, "shadow", 1)
    _, shown, _ = await run(*KVPICK, "report", f"--admin-port={picker.app.admin.port}")
    assert all(part in shown for part in ("2 routed", "2 requests are predicted", "1 mirrored"))


@pytest.mark.parametrize(
    ("secret", "rows", "warned"), [(None, "{}\n", True), (None, "", False), (SECRET, "{}\n", False)]
)
async def test_appending_to_a_trace_with_a_new_random_secret_is_warned_of(rig, tmp_path, secret, rows, warned):
    (tmp_path / "trace.jsonl").write_text(rows)
    picker = await rig.picker(await rig.engines(1), index_secret=secret, record_trace=tmp_path / "trace.jsonl")
    assert ("trace" in picker.served.checks.failing_for("--index-secret")) == warned


async def test_a_copy_that_cannot_be_counted_is_still_answered(rig):
    picker, mirror = await shadowing(rig, await rig.engines(1, max_model_len=100), max_body_bytes=5000)
    bodies = [None, b"{", chat("Hi", model="other"), chat(text(300)), chat("x" * 6000)]
    assert [(await mirror.send(CHAT, body)).status for body in bodies] == [204] * 5
    await picker.reaches('kvpick_shadow_requests_total{result="skipped"}', 5)


async def test_replicas_record_equal_keyed_ids_and_no_text_up_to_the_limit(rig, tmp_path):
    engines = await rig.engines(1)
    trace = tmp_path / "trace.jsonl"
    settings = {"record_trace": trace, "record_trace_max_bytes": 1500}
    pickers = [await rig.picker(engines, index_secret=secret, **settings) for secret in (SECRET, SECRET, "x" * 16)]
    fronts = [await rig.front(picker) for picker in pickers]
    for number, front in enumerate(fronts, 1):
        await front.send(COMPLETIONS, completion([777] * 100, max_tokens=3))
        await until(lambda number=number: len(rows_of(trace)) == number)
    one, same, other = rows_of(trace)
    assert one | {"timestamp": 0, "hash_ids": len(one["hash_ids"])} == {
        "timestamp": 0,
        "input_length": 100,
        "output_length": 3,
        "block_size": 16,
        "hash_ids": 6,
    }
    assert one["hash_ids"] == same["hash_ids"]
    assert not set(one["hash_ids"]) & set(other["hash_ids"])
    assert (await fronts[0].send(COMPLETIONS, completion([777] * 2000))).status == 200
    await pickers[0].reaches('kvpick_trace_rows_total{result="dropped"}', 1)
    assert len(rows_of(trace)) == 3


async def test_a_full_disk_fails_a_check_and_no_request(rig):
    _, picker, front = await rig.pool(1, settings={"record_trace": Path("/dev/full")})
    assert (await front.send(CHAT, chat(text(50)))).status == 200
    await picker.reaches('kvpick_trace_rows_total{result="dropped"}', 1)
    assert "No space left" in (await picker.failing())["trace"]
    assert (await front.send(CHAT, chat(text(50)))).status == 200


async def test_savings_count_only_what_was_routed_and_accepted(rig):
    (engine,), picker, front = await rig.pool(1, max_model_len=1000)
    body = completion([5] * 161)
    for client in (rig.direct(engine), rig.direct(engine), front):
        await client.send(COMPLETIONS, body)
    assert (await front.send(COMPLETIONS, completion([5] * 5000))).status == 400
    await picker.reaches("kvpick_responses_total", 2)
    report = await report_of(picker, 1)
    assert (report["mode"], report["prompt_tokens"], report["saved_tokens"]) == ("live", 161, 160)
    assert [await picker.metric(f"kvpick_{name}_tokens_total") for name in ("prompt", "saved")] == [161, 160]


async def test_a_held_requests_record_and_its_log_line_say_why_it_was_slow(rig):
    engines = await rig.engines(2, num_blocks=128)
    picker = await serve(rig, *(f"--endpoint={spec(engine)}" for engine in engines), "--hold", "--access-log")
    await picker.listening(*engines)
    front = await rig.front(
        picker, edit=lambda config: processor_of(config)[0].update(preserve_external_request_id=True)
    )
    for engine in engines:
        engine.gate.clear()
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    sent = []
    for number, name in enumerate(["one", "two", "slow/one"]):
        body = completion([9 + number] * 1900, **usage)
        sent.append(asyncio.create_task(front.send(COMPLETIONS, body, headers={"x-request-id": name})))

        async def has_arrived(number=number):
            state = await picker.state()
            return state["held"] + sum(row["in_flight"] for row in state["endpoints"]) == number + 1

        await until(has_arrived)
    for engine in engines:
        engine.gate.set()
    *_, reply = await asyncio.gather(*sent)
    (line,) = await until(lambda: [json.loads(line) for line in picker.log if '"slow/one"' in line])
    record = (await picker.send("/requests/slow/one")).json
    assert record.items() <= line.items()
    assert {record["picked"], record["runner_up"]} == {engine.address for engine in engines}
    assert (record["picked"], record["cached_tokens"], record["actual_cached_tokens"]) == (reply.engine, 0, 0)
    assert 0 < record["queued_seconds"] < record["first_token_seconds"] <= record["total_seconds"]
    assert record["cost"] <= record["runner_up_cost"]

    command = [*KVPICK, "explain", f"--admin-port={picker.ports['admin_port']}", "--request-id"]
    assert f"{record['queued_seconds']:.3f} s" in (await run(*command, "slow/one"))[1]
    status, _, errors = await run(*command, "other")
    assert (status, "no such request" in errors, (await picker.send("/requests/other")).status) == (1, True, 404)
