"""explain, top, the debug header, logs and traces."""

import asyncio
import contextlib
import json
import os
import pty
import re
import signal
import sys

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support import free_port, until
from tests.support.command import KVPICK, run, serve
from tests.support.redis import PASSWORD, SECRET, start_redis
from tests.support.rig import CHAT, chat, processor_of, spec, text


async def test_explain_shows_the_source_the_cache_each_term_and_who_is_ruled_out(rig, tmp_path):
    engines = await rig.engines(2) + await rig.engines(1, max_model_len=64)
    picker, body = await rig.picker(engines), chat(text(300))
    await rig.direct(engines[1]).send(CHAT, body)
    await picker.settled(*engines)
    cached = (await rig.direct(engines[1]).send(CHAT, body)).cached
    (path := tmp_path / "body.json").write_text(json.dumps(body), "utf-8-sig")
    command = [*KVPICK, "explain", f"--admin-port={picker.app.admin.port}"]
    status, out, _ = await run(*command, path, env={"COLUMNS": "80"})
    assert status == 0
    assert "from the picker's own tokenizer" in out
    assert re.search(rf"{engines[1].address} +{cached} +{cached} +0 +1.00x +picked", out)
    assert re.search(rf"{engines[2].address} .* its context is too", out)
    terms = (await picker.explain(CHAT, body))["endpoints"][0]["terms"]
    for engine in engines[:2]:
        assert re.search(rf"{engine.address} +\(" + r"\W+".join(rf"{term}=[\d,]+" for term in terms), out)
    assert "…" not in out
    _, out, _ = await run(*command, "--json", "-H", "Content-Length: 5", stdin=path.read_bytes())
    assert json.loads(out)["picked"] == engines[1].address
    _, out, _ = await run(*command, stdin=json.dumps(chat("Hi", model="\x1b[2J[bold]\ud800")).encode())
    assert r"Adapter: \x1b[2J[bold]\ud800" in out
    assert "No endpoint lists this model" in out
    assert "(invalid-body)" in (await run(*command, stdin=b'{"messages": 3}'))[1]
    assert await picker.metric("kvpick_fallbacks_total") == 0


async def test_top_prints_one_plain_table_with_failing_checks_first(rig):
    (loud,), (mute,) = await rig.engines(1), await rig.engines(1, events_port=None)
    picker = await rig.picker([loud, mute])
    front = await rig.front(picker)

    async def noticed():
        await front.send(CHAT, chat(text(100)))
        return "events" in await picker.failing()

    await until(noticed)
    status, out, _ = await run(*KVPICK, "top", f"--admin-port={picker.app.admin.port}")
    assert status == 0
    assert out.startswith(f"FAIL events: {mute.address}")
    assert re.search(rf"{mute.address} .* none\n{loud.address} +\d+% .* [1-9][\d,]* +ok\n", out)
    assert "\x1b" not in out
    assert max(map(len, out.splitlines())) <= 80


async def test_top_redraws_on_a_terminal_and_restores_it_on_ctrl_c(rig):
    (engine,), picker, _ = await rig.pool(1)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    # A shell that runs us in the background has SIGINT ignored, and Python would keep it so.
    script = "import signal, extproc.cli; signal.signal(2, signal.default_int_handler); extproc.cli.main()"
    command = [sys.executable, "-c", script, "top", f"--admin-port={picker.app.admin.port}"]
    process, screen = await asyncio.create_subprocess_exec(*command, stdout=theirs, env={"TERM": "xterm"}), bytearray()

    def drawn(wanted, times=1):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 2**16))
        return screen.count(wanted) >= times

    try:
        await until(lambda: drawn(engine.address.encode(), 3))
        await picker.app.admin.stop()
        await until(lambda: drawn(b"Waiting: no picker answers"))
    finally:
        process.send_signal(signal.SIGINT)
    assert await process.wait() == 130
    await until(lambda: drawn(b"\x1b[?1049l"))
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("response", ["FULL_DUPLEX_STREAMED", "NONE"])
async def test_the_debug_header_is_opt_in_and_predicts_the_engine(rig, response):
    engines, picker, front = await rig.pool(2, response=response, settings={"debug_header": True})
    body = chat(text(200))
    await front.send(CHAT, body)
    await picker.settled(*engines)
    reply = await front.send(CHAT, body)
    assert reply.cached
    assert reply.headers["x-kvpick"].startswith(f"endpoint={reply.engine}; cached_tokens={reply.cached}; ")
    assert "x-kvpick" not in (await (await rig.front(await rig.picker(engines))).send(CHAT, body)).headers


async def test_logs_carry_the_request_id_and_no_prompt_or_credential(rig, tmp_path):
    (engine,), redis = await rig.engines(1, api_key="engine-key"), await start_redis(rig, tmp_path)
    (tmp_path / "key").write_text("engine-key")
    flags = [f"--endpoint={spec(engine)}", f"--engine-api-key-file={tmp_path / 'key'}", "--log-level=debug"]
    picker = await serve(rig, *flags, env=redis.env)
    front = await rig.front(picker)
    for number, body in enumerate([chat("private words"), {"messages": "private words"}, b"private words"]):
        await front.send(CHAT, body, headers={"x-request-id": f'id {number}"', "authorization": "Bearer engine-key"})
    _, writer = await asyncio.open_connection("127.0.0.1", picker.ports["admin_port"])
    writer.write(b"POST /explain/v1/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nprivate\r\n")
    await until(lambda: all(each in "".join(picker.log) for each in ("id_2_", "Error handling request")))
    writer.close()
    picks = [line for line in map(json.loads, picker.log) if line["event"] == "pick"]
    assert [(line["request_id"], line["endpoint"]) for line in picks] == [
        (f"id_{n}_", engine.address) for n in range(3)
    ]
    assert not any(secret in "".join(picker.log) for secret in ("private", "engine-key", PASSWORD, SECRET))


async def test_a_span_for_each_pick_continues_the_trace_of_a_real_envoy(rig):
    spans, port = [], free_port()

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        async def Export(self, request, _):
            spans.extend(span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    def traced(config):
        clusters = config["static_resources"]["clusters"]
        clusters.append(collector := json.loads(json.dumps(clusters[0]).replace('"picker"', '"collector"')))
        del collector["transport_socket"]
        collector["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]["address"]["socket_address"][
            "port_value"
        ] = port
        tracer = {"@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig"}
        tracer["grpc_service"] = {"envoy_grpc": {"cluster_name": "collector"}}
        processor_of(config)[0]["tracing"] = {
            "provider": {"name": "envoy.tracers.opentelemetry", "typed_config": tracer}
        }

    server = grpc.aio.server()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    rig.push_async_callback(server.stop, None)
    (engine,) = await rig.engines(1)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    front = await rig.front(await serve(rig, f"--endpoint={spec(engine)}", "--tracing", env=env), edit=traced)
    await front.send(CHAT, chat("private words"))

    (ours,) = await until(lambda: [span for span in spans if span.name == "kvpick.pick"])
    (parent,) = await until(lambda: [span for span in spans if span.span_id == ours.parent_span_id])
    assert parent.trace_id == ours.trace_id
    assert {each.key: each.value.string_value for each in ours.attributes}["kvpick.endpoint"] == engine.address
    assert "private" not in str(ours)


@pytest.mark.parametrize("command", ["", "serve", "demo", "doctor", "explain", "top"])
async def test_help_loads_no_heavy_library(command):
    status, out, imports = await run(sys.executable, "-X", "importtime", *KVPICK[1:], *command.split(), "--help")
    assert (status, out[:13]) == (0, "Usage: kvpick")
    assert not re.search(r"\| +(numpy|grpc|aiohttp|rich|asyncio|structlog)\b", imports)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ("tpo", b"", "No such command"),
        ("top --admin-prot=1", b"", "--admin-port"),
        ("top --admin-port=x", b"", "--admin-port"),
        ("top --admin-port=1", b"", "no picker answers on port 1"),
        ("doctor --admin-port=1", b"", "no picker answers on port 1"),
        ("doctor --hold-timeout=soon", b"", "--hold-timeout"),
        ("doctor --tokenizer=other", b"", "to try --tokenizer"),
        ("doctor --bind-address=127.0.0.1.1", b"", "--bind-address"),
        ("explain --admin-port=1 -H x:☃", b"{}", "--header"),
        ("serve --endpoint=127.0.0.1:1 --tracing", b"", "OTEL_"),
        ("explain /no/such/file", b"", "No such file"),
        ("explain --admin-port=1", b'{"prompt": ', "line 1 column 12"),
        ("explain --admin-port=1", b"[]", "--path"),
        ("explain --admin-port=1 -H oops", b"{}", "--header"),
        ("explain --admin-port=1 --path=é", b"{}", "kvpick: "),
    ],
)
async def test_a_mistake_gets_one_line(arguments, stdin, message):
    env = {"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"}
    status, out, err = await run(*KVPICK, *arguments.split(), stdin=stdin, env=env)
    assert status
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
