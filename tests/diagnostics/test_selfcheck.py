import pytest

from extproc.diagnostics.selfcheck import SelfCheck
from extproc.types import Outcome
from tests.support.fleets import Bench, ids, stored


class Checked(Bench):
    def __init__(self, endpoints=1, **options):
        super().__init__(endpoints, **options)
        self.selfcheck = SelfCheck(
            self.pool,
            self.index,
            self.tracker,
            self.outliers,
            self.reservations.gateway_faults,
            self.metrics,
            self.checks,
            self.clock,
        )

    def failing(self, lag=0.0):
        self.wait(3)
        self.selfcheck.run(lag)
        return [check.name for check in self.checks.all() if not check.ok]


async def test_silence_counts_only_after_traffic_with_new_blocks_and_ends_with_the_next_event():
    bench, hot = Checked(), ids(161)
    bench.feed(0, stored(hot))
    bench.wait(86_400)
    for _ in range(10):
        (await bench.pick(hot)).finish(Outcome.DONE)
    assert bench.failing() == []
    for _ in range(3):
        (await bench.pick(ids(161))).finish(Outcome.DONE)
    assert bench.failing() == ["events"]
    bench.feed(0, stored(ids(16)))
    assert bench.failing() == []


def test_block_sizes_that_differ_give_a_hint():
    bench, details = Checked(2), []
    for number, size in enumerate((32, 48)):
        bench.feed(number, stored(ids(size), size=size))
        assert bench.failing() == []
        details += [check.detail for check in bench.checks.all() if check.name == "block-size"]
    assert details[0] == ""
    assert "[32, 48]" in details[1]


@pytest.mark.parametrize("by_usage", [True, False])
async def test_predictions_are_compared_with_usage_or_else_with_the_counters(by_usage):
    bench, hot = Checked(), ids(161)
    bench.feed(0, stored(hot))
    counters = bench.endpoints[0].metrics
    for found, bypassing, failing in [(160, 0, []), (0, 0, ["predictions"]), (160, 0, []), (160, 9000, [])]:
        for _ in range(1 if by_usage else 2):
            for _ in range(20):
                pick = await bench.pick(hot)
                if by_usage:
                    pick.reported(found)
                pick.finish(Outcome.DONE)
            counters.queried_tokens += 20 * 161 + bypassing
            counters.hit_tokens += 20 * found
            seen = bench.failing()
        assert seen == failing


async def test_counters_that_lag_behind_our_requests_raise_nothing():
    bench, hot = Checked(), ids(161)
    bench.feed(0, stored(hot))
    counters = bench.endpoints[0].metrics
    for hits in (14, 20, 20):  # The first reading has six cold prompts from before the window.
        for _ in range(20):
            (await bench.pick(hot)).finish(Outcome.DONE)
        counters.queried_tokens += 20 * 161
        counters.hit_tokens += hits * 160
        assert bench.failing() == []


def test_a_full_index_is_reported_until_it_has_room():
    bench = Checked(max_bytes=10_000)
    bench.feed(0, stored(ids(3200)))
    assert bench.failing() == ["index-memory"]
    bench.wait(60)
    assert bench.failing() == []


def test_only_lasting_loop_lag_is_reported():
    bench = Checked()
    assert bench.failing(lag=5) == []
    assert [bench.failing(lag=0.3) for _ in range(6)][-1] == ["event-loop"]


async def test_silence_is_no_fault_when_the_engine_already_held_what_was_new_to_us():
    bench = Checked()
    for _ in range(5):
        (await bench.pick(ids(161))).finish(Outcome.DONE)
    bench.endpoints[0].metrics.computed_tokens = 5
    assert bench.failing() == []
