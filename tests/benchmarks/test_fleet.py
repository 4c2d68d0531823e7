"""The routing benchmark, run as a command on a trace that is small enough to work out by hand."""

import gzip
import json
import math
import os
import subprocess
import sys

import pytest

from benchmarks.fleet.__main__ import main
from tests.support import ROOT

ROW = {"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2]}
FLAGS = ["--generated", "--engines=2", "--seeds=1"]
BASELINES = ["round robin", "least requests", "llm-d chart", "llm-d affinity", "Dynamo", "SGLang"]
OURS = ["kvpick", "kvpick, holding"]

# The trace goes three times through nine prompts that share nothing. All nine fit in one engine's cache.
PROMPTS = 9
REQUESTS = 3 * PROMPTS
BLOCKS = 64
WARM_UP_REQUESTS = REQUESTS // 10  # The benchmark does not measure these. They are all misses.


def hit_rate_with(misses):
    """The hit rate in percent. An engine always computes a prompt's last token, so a hit lacks the last block."""
    hits = REQUESTS - misses
    return round(100 * hits * (BLOCKS - 1) / BLOCKS / (REQUESTS - WARM_UP_REQUESTS))


def run_command(trace, hash_seed):
    """Run the benchmark in a new process, because it caches its results within one."""
    command = [sys.executable, "-m", "benchmarks.fleet", *FLAGS, "--trace", trace]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True)


def table(output, title):
    """The rows of the Markdown table whose title contains these words, each as a dict by column."""
    paragraphs = output.strip().split("\n\n")
    [index] = [index for index, paragraph in enumerate(paragraphs) if title in paragraph]
    header, _, *rows = [line.strip("| ").split(" | ") for line in paragraphs[index + 1].splitlines()]
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    lines = []
    for number in range(REQUESTS):
        row = {
            "timestamp": 1000 * number,
            "input_length": 512 * BLOCKS,
            "output_length": 4,
            "hash_ids": [number % PROMPTS] * BLOCKS,
        }
        lines.append(json.dumps(row))
    path = tmp_path_factory.mktemp("trace") / "mine.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    return path


@pytest.fixture(scope="module")
def output(trace):
    return run_command(trace, hash_seed="1")


@pytest.fixture(scope="module")
def figures(output):
    """The numbers in the first table, by policy and column."""
    by_policy = {}
    for row in table(output, "mine (simulated)"):
        policy = row.pop("Policy")
        by_policy[policy] = {column: float(cell.removesuffix("%")) for column, cell in row.items()}
    return by_policy


def test_every_policy_has_a_row_of_finite_figures(figures):
    assert list(figures) == BASELINES + OURS
    for policy, row in figures.items():
        assert all(0 < value < math.inf for value in row.values()), policy
        assert row["p90"] <= row["p99"], policy


def test_hit_rates_lie_within_what_the_trace_allows(figures):
    # Nothing is evicted, so each prompt misses at least once, and at most once on each of the two engines.
    best = hit_rate_with(misses=PROMPTS)
    worst = hit_rate_with(misses=2 * PROMPTS)
    for policy, row in figures.items():
        assert worst <= row["Hit rate"] <= best, policy
    # The number of prompts is odd, so round robin sends each of them to both engines.
    assert figures["round robin"]["Hit rate"] == worst
    for policy in OURS:
        assert figures[policy]["Hit rate"] > worst


def test_the_summary_divides_our_figures_by_the_best_baselines(output, figures):
    rows = table(output, "Against the best baseline")
    assert [row["Policy"] for row in rows] == OURS
    for row in rows:
        for ratio_column, column in [("Mean TTFT at 90% load", "Mean TTFT, s"), ("p99", "p99")]:
            best = min(figures[policy][column] for policy in BASELINES)
            ratio = float(row[ratio_column].split()[0])
            assert ratio == pytest.approx(figures[row["Policy"]][column] / best, abs=0.01)


def test_three_replicas_are_compared_with_one(output):
    [row] = table(output, "three replicas")
    for policy in OURS:
        assert 0 < float(row[policy].split()[0]) < math.inf


def test_the_same_seed_gives_the_same_output(trace, output):
    assert run_command(trace, hash_seed="2") == output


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
    monkeypatch.setattr(sys, "argv", ["benchmark", *FLAGS, "--trace", str(path)])
    with pytest.raises(SystemExit, match=rf"\A.*bad\.jsonl.*{problem}.*\Z"):
        main()
