"""Reads trace files. docs/gain.md lists the formats."""

import contextlib
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec

from extproc.replay.rows import Row, TraceError
from extproc.replay.timestamps import Timestamps
from extproc.types import TYPICAL_OUTPUT_TOKENS

Json = dict[str, Any]
# This takes a request's body and its path if that is known, and returns each prompt's length and block ids.
# Beside those it returns the request's limit on its output, or 0.
ReadBody = Callable[[Json, str | None], tuple[list[tuple[int, list[int]]], int]]

BODY_BLOCK_SIZE = 16
_BAILIAN_BLOCK_SIZE = 16
_TESTER_BLOCK_SIZE = 64
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_BODY_FIELDS = ("messages", "prompt", "input")
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log", ".gz"}

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**24)]
_BlockSize = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_Pause = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Ids = list[int | str]


class _Mooncake(msgspec.Struct):
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: _Ids
    timestamp: float | str | None = None
    block_size: _BlockSize | None = None
    session_id: int | str | None = None
    delay: _Pause | None = None
    delay_ms: _Pause | None = None
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None
    pool: str | None = None


class _DynamoReplay(msgspec.Struct):
    trace_block_size: _BlockSize
    input_length: _Tokens
    input_sequence_hashes: _Ids


class _Dynamo(msgspec.Struct):
    request_received_ms: float
    replay: _DynamoReplay
    output_tokens: _Tokens | None = None


class _TesterRequest(msgspec.Struct):
    length: _Tokens = msgspec.field(name="in")
    out: _Tokens
    hash_ids: _Ids
    think_time: _Pause | None = None


def read_rows(path: Path, read_body: ReadBody) -> Iterator[Row]:
    """Read a file, or each trace file in a folder. Raises TraceError."""
    if path.is_dir():
        for each in sorted(path.iterdir()):
            # A rotated file has its number after its usual suffix.
            if _SUFFIXES.intersection(map(str.lower, each.suffixes)) and not each.name.startswith("."):
                yield from read_rows(each, read_body)
        return
    try:
        with path.open("rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]))
            lines = ((f"{path}, line {number}", line.strip()) for number, line in enumerate(text, 1))
            yield from _read_lines(str(path), (each for each in lines if each[1].strip(",;")), read_body)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeError:
        raise TraceError(f"{path}: it is not UTF-8 or UTF-16 text") from None


def _read_lines(name: str, lines: Iterator[tuple[str, str]], read_body: ReadBody) -> Iterator[Row]:
    """The first line may be a title, unless it looks like part of a JSON row."""
    first_place = None
    for place, line in lines:
        if line.startswith(("{", "[")) or ('":' in line and not line.startswith("#")):
            reader = _JsonReader(read_body)
            for value_place, value in _json_values(name, chain([(place, line)], lines)):
                with _blamed_on(value_place):
                    yield from reader.rows(value_place, value)
            return
        if all(column in re.sub(r"[\s_]", "", line.lower()) for column in _AZURE_COLUMNS):
            yield from _azure_rows(place, line, lines)
            return
        if first_place and not line.startswith("#"):
            break
        first_place = first_place or place
    if first_place:
        wanted = "JSON, or a CSV header with TIMESTAMP, ContextTokens and GeneratedTokens"
        raise TraceError(f"{first_place}: this is no known trace format; expected {wanted}")


@contextlib.contextmanager
def _blamed_on(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError, csv.Error) as error:
        raise TraceError(f"{place}: {error}") from None


def _json_values(name: str, lines: Iterator[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """Each line's value, or each entry if the whole file is one JSON document."""
    place, first = next(lines)
    try:
        value = msgspec.json.decode(first)
    except (ValueError, RecursionError) as error:
        places, texts = zip((place, first), *lines, strict=True)
        try:
            value = json.loads("\n".join(texts))
        except (ValueError, RecursionError) as whole_error:
            if first.endswith(("{", "[", ",")) and isinstance(whole_error, json.JSONDecodeError):
                raise TraceError(f"{places[whole_error.lineno - 1]}: {whole_error.msg}") from None
            raise TraceError(f"{place}: {error}") from None
    if isinstance(value, list):
        yield from ((f"{name}, entry {number}", each) for number, each in enumerate(value, 1))
    else:
        yield place, value
    for place, line in lines:
        if not line.startswith("#"):
            with _blamed_on(place):
                value = json.loads(line) if "\\ud" in line else msgspec.json.decode(line)
            yield place, value


class _JsonReader:
    """Tells each value's format by its fields."""

    def __init__(self, read_body: ReadBody) -> None:
        self._read_body = read_body
        self._timestamps = Timestamps()

    def rows(self, place: str, value: Any) -> Iterator[Row]:
        fields = _fields(value)
        event = _fields(fields["event"]) if isinstance(fields.get("event"), dict) else fields
        is_dynamo = event is not fields or "dynamo." in str(fields.get("schema"))
        body = next((fields[name] for name in ("body", "request", "request_body") if name in fields), value)
        body = msgspec.json.decode(body) if isinstance(body, str) else body
        if isinstance(body, dict) and any(name in body for name in _BODY_FIELDS):
            yield from self._logged_request(place, fields, body)
        elif "hash_ids" in fields or not (is_dynamo or "requests" in fields):
            # A row of no known format is read as Mooncake's too, so that the error names the field that it lacks.
            yield self._mooncake_row(place, _convert(fields, _Mooncake))
        elif is_dynamo:
            if event.get("request"):  # The capture also has events about tools.
                yield self._dynamo_row(place, _convert(event["request"], _Dynamo))
        else:
            yield from _tester_rows(place, fields, _TESTER_BLOCK_SIZE)

    def _mooncake_row(self, place: str, given: _Mooncake) -> Row:
        delay = given.delay if given.delay_ms is None else given.delay_ms
        row = Row(place, None, given.input_length, given.output_length, given.hash_ids, given.block_size)
        row.pool = given.pool
        if given.chat_id is not None and given.parent_chat_id is not None:
            row.seconds = self._timestamps.seconds(given.timestamp, unit=1)
            row.block_size = given.block_size or _BAILIAN_BLOCK_SIZE
            row.session = given.chat_id
            row.parent = given.parent_chat_id
        else:
            row.seconds = self._timestamps.seconds(given.timestamp, unit=0.001)
            row.session = given.session_id
            row.delay = None if delay is None else delay / 1000
        return row

    def _logged_request(self, place: str, fields: Json, body: Json) -> Iterator[Row]:
        stamp = next((fields[name] for name in ("timestamp", "time", "created") if name in fields), None)
        seconds = self._timestamps.seconds(stamp, unit=0.001)
        usage = _usage(fields)
        path = fields.get("path") or fields.get("url")
        prompts, limit = self._read_body(body, path if isinstance(path, str) else None)
        # Most answers end long before a generous limit.
        likely = min(limit or TYPICAL_OUTPUT_TOKENS, TYPICAL_OUTPUT_TOKENS)
        output = usage.get("completion_tokens") or usage.get("output_tokens") or likely
        for length, ids in prompts:
            yield Row(place, seconds, length, _number(output), ids, BODY_BLOCK_SIZE)

    def _dynamo_row(self, place: str, given: _Dynamo) -> Row:
        replay = given.replay
        seconds = self._timestamps.seconds(given.request_received_ms, unit=0.001)
        output = given.output_tokens or 1
        return Row(place, seconds, replay.input_length, output, replay.input_sequence_hashes, replay.trace_block_size)


def _usage(fields: Json) -> Json:
    """It is beside the request, in its response, or in the response's body as in the output of OpenAI's Batch API."""
    for name in ("response", "body"):
        if not fields.get("usage") and isinstance(fields.get(name), dict):
            fields = _fields(fields[name])
    return _fields(fields.get("usage") or {})


def _tester_rows(place: str, session: Json, block_size: int) -> Iterator[Row]:
    """One session of kv-cache-tester. A sub-agent is a session within it."""
    block_size = msgspec.convert(session.get("block_size", block_size), _BlockSize, strict=False)
    scope = None if session.get("hash_id_scope") == "global" else place
    for number, entry in enumerate(msgspec.convert(session["requests"], list[Json]), 1):
        its_place = f"{place}, request {number}"
        with _blamed_on(its_place):
            if "requests" in entry:
                yield from _tester_rows(its_place, entry, block_size)
                continue
            given = _convert(entry, _TesterRequest)
        # Its lengths are counted apart from its ids, so the two differ a little.
        count = given.length // block_size
        ids = [*given.hash_ids[:count], *(object() for _ in range(count - len(given.hash_ids)))]
        yield Row(its_place, None, given.length, given.out, ids, block_size, scope, place, given.think_time or 0)


def _azure_rows(place: str, header: str, lines: Iterator[tuple[str, str]]) -> Iterator[Row]:
    separator = max(",;\t|", key=header.count)
    names = [re.sub(r"[\s_\"]", "", name) for name in header.lower().split(separator)]
    if missing := [column for column in _AZURE_COLUMNS if column not in names]:
        raise TraceError(f"{place}: there is no column {missing[0]}; separate columns with commas, semicolons or tabs")
    timestamps = Timestamps()
    for place, line in lines:
        with _blamed_on(place):
            cells = dict(zip(names, next(csv.reader([line], delimiter=separator, skipinitialspace=True)), strict=False))
            if not all(column in cells for column in _AZURE_COLUMNS):
                raise ValueError("the row has too few columns")
            stamp, length, output = (cells[column].strip() for column in _AZURE_COLUMNS)
            yield Row(place, timestamps.seconds(stamp, unit=1), _number(length), _number(output), None)


def _fields(value: Any) -> Json:
    if not isinstance(value, dict):
        raise TypeError("expected a JSON object")
    return {name.strip().lower(): each for name, each in value.items()}


def _convert(value: Any, kind: Any) -> Any:
    return msgspec.convert(_fields(value), kind, strict=False)


def _number(value: Any) -> int:
    try:
        return int(msgspec.convert(value, _Tokens, strict=False))
    except msgspec.ValidationError:
        raise ValueError(f"{str(value)[:40]!r} is not a number of tokens") from None
