"""All that we parse, fed nearly-right input. Nothing may raise, be routed as an error of ours, or touch a neighbour."""

import asyncio
import json
import math
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.engines import gauges
from extproc.gateway.exchange import Buffer, Exchange, Rules
from extproc.gateway.messages import DESTINATION
from extproc.gateway.wire import ProcessingRequest, ProcessingResponse
from extproc.index import decoding
from extproc.index.decoding import decode
from extproc.index.snapshot import Position, Snapshot
from extproc.replication.client import Envelope
from extproc.replication.messages import PeerMessage
from extproc.types import Outcome, Request, Route
from tests.fuzz.strategies import NUMBERS, TEXTS, damaged, mutated, values
from tests.support import RECORDINGS, recorded
from tests.support.fleets import Bench, hashes_of, removed, stored

PROMPT = list(range(100, 165))
PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/generate"]
FIELDS = ["truncate_prompt_tokens", "cache_salt", "tools", "echo", "max_tokens", "features", "image_data", "system"]
FIELDS += ["continue_final_message", "chat_template_kwargs", "kv_transfer_params", "content", "type", "lora_path"]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,a"}}
FEATURES = {"mm_placeholders": {"image": [{"offset": 3}]}, "mm_hashes": {"image": ["a"]}}
REQUESTS = [
    *([case["path"], case["body"]] for name in ("cases", "agents") for case in recorded(f"tokenize-{name}.jsonl")),
    [PATHS[0], {"messages": [{"role": "user", "content": [IMAGE, {"type": "text", "text": "What?"}]}]}],
    ["/inference/v1/generate", {"token_ids": PROMPT, "features": FEATURES}],
    ["/generate", {"text": ["a", "b"], "image_data": "a"}],
]


def bench_with_a_neighbour(model=None):
    bench = Bench(2, model)
    bench.feed(1, stored(PROMPT))
    return bench


def assert_undisturbed(bench):
    async def pick():
        assert (await bench.cached(PROMPT))[1] == 64
        (await bench.pick(PROMPT)).finish(Outcome.DONE)
        costs = (await bench.choose(Request("/"))).costs.total
        assert all(map(math.isfinite, costs))

    asyncio.run(pick())
    bench.wait(3)
    assert not bench.metrics.registry.get_sample_value("kvpick_fallbacks_total", {"reason": "error"})


@pytest.mark.parametrize("with_tokenizer", [True, False])
@given(data=st.data())
def test_request_bodies(smol, with_tokenizer, data):
    path, body = data.draw(st.sampled_from(REQUESTS))
    bodies = mutated([body], values(st.just("\ud800")), st.sampled_from(FIELDS))
    raw = data.draw(damaged(bodies.map(lambda each: json.dumps(each).encode())))
    headers = data.draw(st.sampled_from([{}, {}, {"x-llm-d-model-name-rewrite": "other"}]))
    request = Request(data.draw(st.just(path) | st.sampled_from(PATHS)), raw, headers)
    bench = bench_with_a_neighbour(smol if with_tokenizer else None)
    asyncio.run(bench.send(request)).finish(Outcome.DONE)
    assert headers or request.body == raw
    assert bench.load(0) == bench.load(1) == [0, 0, 0]
    assert_undisturbed(bench)


HASHES = hashes_of(PROMPT)
EVENTS = [
    stored(PROMPT, extra_keys=[["lora", "salt"], None, ["lora", ["image", 0]], None], lora_name="lora", group_idx=0),
    stored(PROMPT[:32], HASHES[:2]),
    stored(PROMPT[32:], HASHES[2:], HASHES[1]),
    stored([], HASHES, medium="CPU"),
    list(stored(PROMPT).values()),
    removed(HASHES[1:]),
    {"type": "AllBlocksCleared"},
]
BATCHES = st.lists(mutated(EVENTS, values(st.binary(max_size=9), st.sampled_from(HASHES))), max_size=4)


@given(
    st.lists(damaged(BATCHES.map(lambda events: msgspec.msgpack.encode([1.0, events]))), max_size=4),
    st.sampled_from([decoding.SMALL_BYTES, 40]),  # So that small batches also take the way of large ones.
)
def test_events(payloads, small):
    bench = bench_with_a_neighbour()
    pick = asyncio.run(bench.pick([7, *PROMPT], on=0))
    for payload in payloads:
        with mock.patch.object(decoding, "SMALL_BYTES", small):
            bench.caches.apply(bench.endpoints[0], decode(payload).events)
    pick.finish(Outcome.DONE)
    assert_undisturbed(bench)


PAGES = [(RECORDINGS / name).read_text() for name in ("metrics.txt", "metrics-lora.txt")]
LINES = [line for page in PAGES for line in page.splitlines() if gauges.parse(line) != gauges.Gauges()]
VALUES = NUMBERS.map(str) | TEXTS | st.sampled_from(["+Inf", "1e17", "999999999", "1e-320"])
LABELS = {"block_size": "32", "num_gpu_blocks": "128", "max_lora": "1"}


@given(st.data())
def test_metrics_pages(data):
    bench = bench_with_a_neighbour()
    recorder = bench.recorder()
    for _ in range(2):
        lines = [data.draw(st.just(line) | VALUES.map(f"{line.rpartition(' ')[0]} ".__add__)) for line in LINES]
        page = "\n".join(lines)
        for name, recorded_value in LABELS.items():
            label = f'{name}="{recorded_value}"'
            assert label in page
            page = page.replace(label, label.replace(recorded_value, data.draw(st.just(recorded_value) | VALUES)))
        reading = gauges.parse(data.draw(damaged(st.just(page.encode()))).decode(errors="replace"))
        recorder.record_gauges(bench.endpoints[0], reading)
        assert_undisturbed(bench)


def test_the_lines_that_are_fuzzed_describe_a_cache_and_its_adapters():
    reading = gauges.parse("\n".join(LINES))
    assert (reading.block_size, reading.blocks, reading.max_adapters) == (32, 128, 1)


@st.composite
def messages(draw):
    message = ProcessingRequest()
    phase = draw(
        st.sampled_from([f"{a}_{b}" for a in ("request", "response") for b in ("headers", "body", "trailers")])
    )
    part = getattr(message, phase)
    part.SetInParent()
    if phase.endswith("headers"):
        names = st.sampled_from([":path", ":status", "content-length", "content-type", DESTINATION])
        texts = st.binary(max_size=24) | st.sampled_from([b"200", b"503", b"text/event-stream", b"9" * 30])
        for name, value in draw(st.dictionaries(names, texts)).items():
            part.headers.headers.add(key=name, raw_value=value)
    elif phase.endswith("body"):
        part.body = draw(st.binary(max_size=8) | st.sampled_from([b"x" * 70_000, b'"cached_tokens": 5']))
    if not phase.endswith("trailers"):
        part.end_of_stream = draw(st.booleans())
    if not draw(st.integers(0, 5)):
        message.protocol_config.request_body_mode, message.protocol_config.response_body_mode = draw(
            st.tuples(*[st.integers(0, 5)] * 2)
        )
    return message


@given(st.lists(messages() | st.none(), max_size=8), st.sampled_from([0, 2**20]))
def test_ext_proc_messages_in_any_order(sequence, room):
    buffer, asked = Buffer(room), 0
    exchange = Exchange(Rules(200_000, debug_header=True), buffer)
    for message in sequence:
        if message is None:
            steps = exchange.give_up("slow-body") if exchange.collecting else []
        else:
            steps = exchange.receive(message)
        for step in steps:
            if isinstance(step, Request):
                asked += 1
                steps += exchange.route(Route(["10.0.0.1:80"]))
            elif isinstance(step, ProcessingResponse):
                assert len(step.SerializeToString()) < 64_000
    exchange.release()
    assert asked <= 1
    assert buffer.free == room


def shared_values():
    bench, news = bench_with_a_neighbour(), PeerMessage("peer", 1.0)
    bookings = bench.shared_load("peer")
    asyncio.run(bench.pick([7, *PROMPT], on=0))
    bookings.fill(news, heartbeat=True)
    return news, bench.index[bench.endpoints[1]].snapshot(Position(1.0, 5, 1.0, 0), 1.0)


ENVELOPE, (NEWS, SNAPSHOT) = Envelope(b"a secret for these tests"), shared_values()


@given(st.sampled_from([NEWS, SNAPSHOT]), st.sampled_from([PeerMessage, Snapshot, Position]), st.data())
def test_redis_entries_open_only_as_they_were_written(value, kind, data):
    """Without the secret nobody can make one that opens, so this is all that Redis itself can do to us."""
    sealed = ENVELOPE.encrypt(value, "key")
    found, place = (
        data.draw(damaged(st.just(sealed)) | st.binary(max_size=40)),
        data.draw(st.sampled_from(["key", "moved"])),
    )
    intact = found == sealed and place == "key" and isinstance(value, kind)
    assert ENVELOPE.decrypt(found, place, kind) == (value if intact else None)
