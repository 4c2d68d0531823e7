"""`kvpick replay`, on traces that are small enough to work out by hand."""

import json
import random
from xml.etree import ElementTree

import pytest

from extproc.replay.baselines import BASELINES
from extproc.replay.router import Fleet
from extproc.replay.simulation import POLICIES, simulate
from extproc.replay.trace import Call
from tests.support import RECORDINGS
from tests.support.command import KVPICK, run

# The trace goes three times through nine prompts that share nothing. All nine fit in one engine's cache.
PROMPTS = 9
BLOCKS = 32


def hit_rate_with(misses):
    """An engine always computes a prompt's last token, so a hit lacks the last block."""
    return pytest.approx((1 - misses / (3 * PROMPTS)) * (BLOCKS - 1) / BLOCKS)


@pytest.fixture
def replay(tmp_path):
    rows = [
        {"timestamp": 5000 * at, "input_length": 512 * BLOCKS, "output_length": 4, "hash_ids": [at % PROMPTS] * BLOCKS}
        for at in range(3 * PROMPTS)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))

    async def replay(*flags, hash_seed="0"):
        status, out, errors = await run(
            *KVPICK, "replay", tmp_path / "trace.jsonl", *flags, env={"PYTHONHASHSEED": hash_seed}
        )
        return json.loads(out) if "--json" in flags and not status else (status, out + errors)

    return replay


async def test_every_policy_runs_at_every_size_and_the_same_seed_gives_the_same_output(replay):
    report = await replay("--engines=1,2", "--json")
    runs = {(each["policy"], each["engines"]): each for each in report["runs"]}
    assert report["simulated"]
    assert runs.keys() == {(policy, engines) for policy in POLICIES for engines in (1, 2)}
    assert all(runs[policy, 1]["hit_rate"] == hit_rate_with(PROMPTS) for policy in POLICIES)
    # The number of prompts is odd, so round robin sends each of them to both engines.
    assert runs["round-robin", 2]["hit_rate"] == hit_rate_with(2 * PROMPTS)
    assert runs["kvpick", 2]["hit_rate"] == hit_rate_with(PROMPTS)
    assert runs["kvpick", 2]["ttft_mean"] < 0.6 * runs["round-robin", 2]["ttft_mean"]
    assert await replay("--engines=1,2", "--json", hash_seed="1") == report


async def test_the_engines_needed_are_the_fewest_that_meet_the_objective(replay):
    flags = ["--policy=kvpick", "--rate=5", "--json"]
    needed = (await replay(*flags, "--objective=p90=2s"))["engines_needed"]["kvpick"]
    fewer, enough = (await replay(*flags, f"--engines={needed - 1},{needed}"))["runs"]
    assert fewer["ttft_p90"] > 2 >= enough["ttft_p90"]
    assert enough["rate"] == pytest.approx(5)
    status, shown = await replay("--policy=Round-Robin", "--objective=p90 under 1ms")
    assert (status, shown.lower().count("simulated"), "no number is enough" in shown) == (0, 2, True)


async def test_the_engine_is_estimated_from_its_metrics_and_a_flag_wins(replay):
    flags = ["--policy=kvpick", f"--engine-metrics={RECORDINGS / 'metrics.txt'}", "--json"]
    engine = (await replay(*flags, "--step-time=5ms"))["engine"]
    assert (engine["cache_tokens"], round(engine["prefill_rate"]), engine["step_seconds"]) == (128 * 32, 203, 0.005)


async def test_what_the_metrics_lack_and_what_the_cache_cannot_hold_are_said(replay, tmp_path):
    page = (RECORDINGS / "metrics.txt").read_text().splitlines()
    (tmp_path / "metrics").write_text("\n".join(line for line in page if "cache_config_info" in line) + "\n")
    _, shown = await replay("--policy=kvpick", f"--engine-metrics={tmp_path / 'metrics'}", "--step-time=5ms")
    assert "do not give --prefill-rate, so" in shown
    assert f"{3 * PROMPTS} requests exceed an engine's cache" in shown


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("--policy=best", "there is no policy"),
        ("--engines=0", "from 1 to"),
        ("--rate=nan", "--rate"),
        ("--objective=fast", "p90=2s"),
        ("--block-size=16", "line 1"),
        ("missing.jsonl", "No such file"),
    ],
)
async def test_a_mistake_gets_one_line(replay, flag, problem):
    status, shown = await replay(flag)
    assert status
    assert (problem in shown, shown.count("\n")) == (True, 1)


def test_a_sessions_turn_waits_for_the_answer_before_it():
    turns = [Call([], 9000, 50, session="a"), Call([], 10, 50, session="a", delay=3), Call([], 10, 1, session="a")]
    first, second, third = simulate(POLICIES["kvpick"], [(0, call) for call in turns], Fleet(2, 512), seed=0)
    assert (second.arrived, third.arrived) == (first.ended + 3, second.ended)


def test_a_new_shared_prefix_does_not_pile_onto_one_engine():
    rng = random.Random(0)
    now = 0.0
    schedule = []
    for number in range(900):
        now += rng.expovariate(40)
        system = [2 * (number // 300) + 1, 2 * (number // 300) + 2]
        schedule.append((now, Call([*system, *range(100 + 4 * number, 104 + 4 * number)], 3072, 250)))

    def mean_wait(policy):
        flights = simulate(POLICIES[policy], schedule, Fleet(8, 512), seed=0)
        return sum(flight.first_token - flight.arrived for flight in flights) / len(flights)

    assert mean_wait("kvpick") < 1.25 * min(map(mean_wait, BASELINES))


async def test_a_plot_names_its_policies_and_says_that_it_is_simulated(replay, tmp_path):
    status, _ = await replay("--engines=1,2", "--policy=kvpick", "--policy=dynamo", f"--plot={tmp_path / 'runs.svg'}")
    assert status == 0
    texts = set(ElementTree.parse(tmp_path / "runs.svg").getroot().itertext())
    assert {"Simulated", "kvpick", "dynamo"} <= texts
