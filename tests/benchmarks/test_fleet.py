import gzip
import json
import sys

import pytest

from benchmarks.fleet.__main__ import main

ROW = {"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2]}


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["fleet", "--generated", "--engines=2", "--seeds=1", *map(str, arguments)])
    main()


def test_every_policy_is_compared_on_a_trace_of_the_users_own(tmp_path, monkeypatch, capsys):
    rows = [
        ROW | {"timestamp": 1000 * number, "input_length": 32_768, "hash_ids": [number % 8] * 64}
        for number in range(24)
    ]
    (path := tmp_path / "mine.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    run(monkeypatch, "--trace", path)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("mine (simulated)", "| Dynamo |", "| kvpick, holding |", "three replicas"))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b"\n", "no requests"),
        (b"\x1f\x8b\x08", "ended before"),
        (b"time,tokens", "line 1"),
        (json.dumps(ROW).encode() + b'\n{"timestamp": 1}', "line 2.*input_length"),
        (json.dumps(ROW | {"hash_ids": []}).encode(), "hash_ids"),
    ],
)
def test_a_bad_trace_gets_one_line(tmp_path, monkeypatch, content, problem):
    path = tmp_path / "bad.jsonl"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"\A.*bad\.jsonl.*{problem}.*\Z"):
        run(monkeypatch, "--trace", path)
