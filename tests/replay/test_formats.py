"""Each trace format, as users really save it."""

import gzip
import json
import random

import pytest

from extproc.replay.bodies import BodyReader
from extproc.replay.formats import read_rows
from extproc.replay.rows import TraceError
from extproc.replay.trace import build_trace

WORDS = "harbour tide boat " * 40


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def mooncake(stamp, length, ids, **more):
    return {"timestamp": stamp, "input_length": length, "output_length": 5, "hash_ids": ids, **more}


def dynamo(stamp, length, ids):
    replay = {"trace_block_size": 64, "input_length": length, "input_sequence_hashes": ids}
    request = {"request_received_ms": stamp, "output_tokens": 5, "replay": replay}
    return {"event": {"schema": "dynamo.request.trace.v1", "request": request}}


def turn(length, ids, pause):
    return {"in": length, "out": 5, "hash_ids": ids, "think_time": pause}


# Each file has two requests, two seconds apart. The values are its text, its block size and their shared tokens.
FILES = {
    "mooncake": (lines(mooncake(0, 600, [1, 2]), mooncake(2000, 1100, [1, 3, 4])), 512, 512),
    "small blocks": (lines(mooncake(0, 100, [1, 2, 3]), mooncake(2000, 200, [1, 2, 4, 5, 6, 7])), 32, 64),
    "sessions": (
        lines(mooncake(0, 600, [1, 2], session_id="a"), mooncake(None, 1100, [1, 3, 4], session_id="a", delay_ms=2000)),
        512,
        512,
    ),
    "dynamo": (lines(dynamo(7, 130, [2**63, 2]), {"event": {"tool": {}}}, dynamo(2007, 140, [2**63, 3, 4])), 64, 64),
    "bailian": (
        lines(
            mooncake(1.5, 32, [1, 2], chat_id=1, parent_chat_id=-1),
            mooncake(3.5, 40, [1, 2, 3], chat_id=2, parent_chat_id=1),
        ),
        16,
        32,
    ),
    "tester": (
        json.dumps({"block_size": 64, "requests": [turn(128, [1, 2], 0), turn(200, [1, 2], 2)]}, indent=1),
        64,
        128,
    ),
    "azure": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:46.6805900,600,5\n2023-11-16 18:15:48.6805900,700,5\n",
        512,
        0,
    ),
    "bodies": (
        lines(
            {"timestamp": "2026-01-01T00:00:00Z", "body": {"prompt": list(range(40)), "max_tokens": 5}},
            {
                "timestamp": "2026-01-01T00:00:02Z",
                "body": {"prompt": list(range(70))},
                "usage": {"completion_tokens": 5},
            },
        ),
        16,
        32,
    ),
}
SAVED_AS = {
    "clean": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "title": lambda text: f"Traffic of May\n{text}".encode(),
}


def load(tmp_path, content, tokenizer=None, **options):
    path = tmp_path / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return build_trace("trace", read_rows(path, BodyReader(tokenizer).read), **options)


def shared_tokens(trace):
    return trace.block_size * len(set(trace.calls[0].blocks) & set(trace.calls[1].blocks))


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", FILES)
def test_each_format_loads_however_it_was_saved(tmp_path, name, saved_as):
    text, block_size, shared = FILES[name]
    trace = load(tmp_path, SAVED_AS[saved_as](text))
    (first_at, first), (second_at, second) = trace.schedule(random.Random(0), None)
    assert (trace.block_size, shared_tokens(trace), first.output, second.output) == (block_size, shared, 5, 5)
    assert (second.delay or second_at - first_at) == pytest.approx(2)
    assert (first.session is not None and first.session == second.session) == (
        name in ("sessions", "bailian", "tester")
    )


@pytest.mark.parametrize(
    "edit", [str.upper, str.lower, *(lambda text, s=s: text.replace(",", s) for s in (";", "\t", ", "))]
)
def test_a_csv_may_have_another_separator_or_letter_case(tmp_path, edit):
    assert load(tmp_path, edit(FILES["azure"][0])) == load(tmp_path, FILES["azure"][0])


def test_json_may_be_one_array_with_other_letter_case_and_quoted_numbers(tmp_path):
    rows = [json.loads(line) for line in FILES["mooncake"][0].upper().splitlines()]
    rows[0]["INPUT_LENGTH"] = "600"
    assert load(tmp_path, json.dumps(rows, indent=2)) == load(tmp_path, FILES["mooncake"][0])


def test_logged_chats_are_tokenized_and_a_salt_separates_them(tmp_path, demo_model):
    def body(question, **more):
        return {"messages": [{"role": "system", "content": WORDS}, {"role": "user", "content": question}], **more}

    assert shared_tokens(load(tmp_path, lines(body("When?"), body("Where?")), demo_model)) >= 112
    assert shared_tokens(load(tmp_path, lines(body("When?"), body("When?", cache_salt="x")), demo_model)) == 0


def test_the_ids_of_each_session_file_are_its_own(tmp_path):
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps({"block_size": 64, "requests": [turn(128, [1, 2], 0)]}))
    assert shared_tokens(build_trace("folder", read_rows(tmp_path, None))) == 0


def test_rows_with_two_block_sizes_are_compared_at_the_larger(tmp_path):
    trace = load(tmp_path, lines(mooncake(0, 64, [1, 2, 3, 4], block_size=16), mooncake(1, 64, [2, 5], block_size=32)))
    assert (trace.block_size, shared_tokens(trace)) == (32, 32)


ROW = mooncake(0, 600, [1, 2])


@pytest.mark.parametrize(
    ("first", "step"), [(0, 1e3), (1e9 - 500, 1e3), (1.7e9, 1), (1.7e12, 1e3), (1.7e15, 1e6), (1.7e18, 1e9)]
)
def test_a_file_has_one_unit_of_time(tmp_path, first, step):
    trace = load(tmp_path, lines(*(ROW | {"timestamp": first + at * step} for at in range(3))))
    assert [when for when, _ in trace.schedule(random.Random(0), None)] == pytest.approx([0, 1, 2], abs=1e-5)


def test_requests_that_all_have_one_time_come_at_random(tmp_path):
    schedule = load(tmp_path, lines(*[ROW] * 100)).schedule(random.Random(0), None)
    assert 70 < schedule[-1][0] < 130


@pytest.mark.parametrize("name", ["mooncake", "bailian", "dynamo", "bodies"])
def test_the_newest_row_may_come_first(tmp_path, name):
    text = FILES[name][0]
    assert load(tmp_path, "\n".join(reversed(text.splitlines()))) == load(tmp_path, text)


@pytest.mark.parametrize(
    ("more", "output"),
    [
        ({}, 256),
        ({"response": {"usage": {"output_tokens": 900}}}, 900),
        ({"response": {"body": {"usage": {"completion_tokens": 900}}}}, 900),
        ({"response": {"status": 200}, "usage": {"completion_tokens": 900}}, 900),
    ],
)
@pytest.mark.parametrize("limit", [32_000, 2**31 - 1, -1, None])
def test_a_generous_max_tokens_is_not_taken_for_the_answers_length(tmp_path, more, output, limit):
    (call,) = load(tmp_path, lines({"body": {"prompt": [1, 2], "max_tokens": limit}, **more})).calls
    assert call.output == output


@pytest.mark.parametrize(
    ("path", "body", "output"),
    [
        ("/v1/completions", {"prompt": [1, 2]}, 16),
        ("/v1/completions", {"prompt": [1, 2], "max_tokens": "50"}, 50),
        ("/v1/completions", {"prompt": [1, 2], "max_tokens": 50.0}, 50),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 50}, 50),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}, 50),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 50}, 50),
    ],
)
def test_each_apis_limit_on_output_is_read(tmp_path, demo_model, path, body, output):
    (call,) = load(tmp_path, lines({"path": path, "body": body}), tokenizer=demo_model).calls
    assert call.output == output


def test_no_row_of_a_folder_is_left_out(tmp_path):
    for name in ("trace.jsonl", "trace.jsonl.1", "more.NDJSON"):
        (tmp_path / name).write_text(lines(ROW, ROW | {"event": {"kind": "chat"}}))
    (tmp_path / "README.md").write_text("These are traces.")
    assert len(build_trace("folder", read_rows(tmp_path, None)).calls) == 6


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\n", "no requests"),
        (b"\x1f\x8b\x08", "ended before"),
        (b"caf\xe9 \xe9\xe9", "not UTF-8"),
        ("time,tokens\n1,2", "line 1: this is no known trace format"),
        (lines(ROW, {"timestamp": 1}), "line 2.*input_length"),
        (lines(ROW) + '\n{"timestamp": 1, "inp', "line 3.*truncated"),
        (lines(ROW, 7), "line 2: expected a JSON object"),
        (lines(ROW | {"input_length": -1}), "line 1.*input_length"),
        (lines(ROW | {"timestamp": "soon"}), "line 1: the time 'soon'"),
        (lines(ROW, ROW | {"timestamp": None}), "line 2: it has no timestamp"),
        (lines(ROW | {"hash_ids": []}), "line 1.*hash_ids"),
        (lines(ROW, ROW | {"hash_ids": list(range(38))}), "line 2.*fit no block size"),
        (lines(ROW | {"block_size": 16}), "line 1: 600 tokens in blocks of 16 need 38"),
        (lines(mooncake(0, 700, [1])), "from 351 to 4096 tokens; say how many with --block-size"),
        (lines(ROW | {"pool": "a"}, ROW | {"pool": "b"}), "choose one with --pool"),
        (FILES["azure"][0] + "2023-11-16 18:16:00,many,5", "line 4: 'many' is not a number"),
        (FILES["azure"][0] + "16/11/2023,1", "line 4: the row has too few columns"),
        (lines({"prompt": "Hi"}), "line 1.*--tokenizer"),
        (lines({"messages": 5}), "line 1"),
        (lines(ROW, ROW)[1:], "line 1"),
        (lines(dynamo("nan", 130, [1, 2])), "line 1: the time nan"),
        (lines({"timestamp": 10**400, "prompt": [1]}), "line 1"),
        (lines(ROW | {"timestamp": 1.7e9}, ROW | {"timestamp": 1.7e12}), "line 2.*another unit"),
        ('[\n\n  {"input_length": 600,\n   "output_length" 5}\n]', "line 4: Expecting ':'"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_the_cause(tmp_path, content, problem):
    with pytest.raises(TraceError, match=problem):
        load(tmp_path, content)
