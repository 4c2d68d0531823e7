"""Load means what it says: what counts as prompt tokens, when a pool is saturated, and which refusal is given."""

import pytest

from extproc.types import Outcome, RefusedError, Request
from tests.support.fleets import Bench, ids, request, stored

SHEDDABLE = {"x-llm-d-inference-objective": "low"}
OBJECTIVES = {"objective": (("low", -1), ("high", 1))}


@pytest.mark.parametrize(("size", "busy", "sheds"), [(4, 1, False), (2, 1, False), (4, 2, False), (4, 3, True)])
async def test_long_prompts_saturate_a_pool_only_if_most_endpoints_have_one(size, busy, sheds):
    bench = Bench(size, settings=OBJECTIVES)
    for _ in range(busy):
        await bench.pick(ids(50_000))
    if sheds:
        with pytest.raises(RefusedError, match="saturated"):
            await bench.pick(ids(100), headers=SHEDDABLE)
        assert bench.saturation.mean() == pytest.approx(0.75 * 50_000 / 8192)
    else:
        await bench.pick(ids(100), headers=SHEDDABLE)
        assert bench.saturation.mean() < 0.6


async def test_an_upload_is_one_request_and_no_prompt_tokens():
    bench = Bench(1, settings=OBJECTIVES)
    prompt = ids(1601)
    bench.feed(0, stored(prompt))
    hit = await bench.pick(prompt)
    hit.responded(200, None)
    hit.finish(Outcome.DONE)
    (await bench.send(Request("/v1/audio/transcriptions", bytes(10 * 2**20)))).responded(200, None)
    assert (bench.load(0), bench.saturation.mean()) == ([1, 0, 0], 0)
    assert bench.metrics.hit_rate.value > 0.99
    await bench.pick(ids(100), headers=SHEDDABLE)


@pytest.mark.parametrize(
    ("http", "tokens"),
    [
        (Request("/v1/completions", bytes(4000)), 1000),
        (Request("/v1/completions", bytes(10 * 2**20)), 131_072),
        (Request("/v1/completions", skip_reason="body-mode", declared_bytes=400_000), 100_000),
        (request("word " * 4000), None),
    ],
    ids=["damaged", "huge", "unseen", "approximate"],
)
async def test_a_length_that_was_guessed_from_bytes_counts_as_load_and_teaches_no_rate(http, tokens):
    bench = Bench(1)
    before = (bench.tracker[bench.endpoints[0]].prefill_rate, bench.tracker.typical_prefill)
    pick = await bench.send(http)
    assert bench.load(0)[1] == (tokens or pick.route.tokens) >= 1000
    bench.clock.now += 0.001
    pick.first_token()
    pick.finish(Outcome.DONE)
    assert (bench.tracker[bench.endpoints[0]].prefill_rate, bench.tracker.typical_prefill) == before


async def queued(bench, size, priority=None):
    """Returns the list in which the request's refusal will appear."""
    results = []
    tokenized = await bench.picker.prepare(request(ids(10), {"x-llm-d-inference-objective": priority or ""}))
    tokenized.body_bytes = size
    bench.flow_control.enqueue(tokenized, results.append)
    return results


@pytest.mark.parametrize(("held", "size"), [(0, 2001), (900, 1200)])
async def test_a_body_that_cannot_fit_in_the_queue_is_refused_alone(held, size):
    bench = Bench(1, settings={"hold": True, "hold_max_bytes": 2000, **OBJECTIVES})
    waiting = [await queued(bench, 10) for _ in range(100)] + [await queued(bench, held, "high")]
    (refusal,) = await queued(bench, size, "high")
    assert (refusal.status, any(waiting), len(bench.flow_control.queue)) == (429, False, 101)


async def test_a_full_queue_answers_503_while_the_pool_is_empty():
    bench = Bench(0, settings={"hold_for_endpoints": True, "hold_max_requests": 1})
    await queued(bench, 10)
    (refusal,) = await queued(bench, 10)
    assert (refusal.status, refusal.reason) == (503, "rejected-no-endpoints")
