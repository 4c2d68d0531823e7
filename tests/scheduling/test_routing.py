import random
import re
from collections import Counter

import pytest

from extproc.diagnostics.explain import Explainer
from extproc.types import EndpointSpec, Outcome, RefusedError, Request
from tests.support import ROOT
from tests.support.fleets import Bench, hashes_of, ids, removed, request, stored


async def serve(bench, prompt, status=200):
    """One whole request, with the events that the engine would send."""
    pick = await bench.pick(prompt)
    number = bench.endpoints.index(pick.endpoint)
    if status == 200:
        bench.feed(number, stored(prompt))
    pick.responded(status, None)
    pick.finish(Outcome.DONE)
    return number


async def test_the_cost_is_the_formula_in_the_manual():
    """The formula is read from the manual, and each term is worked out here from its description there."""
    bench = Bench(2)
    warm = ids(1000)
    bench.caches.set_size(bench.endpoints[1], 16, 100)
    bench.endpoints[1].metrics.max_adapters = 1
    bench.feed(0, stored(warm[:640], lora_name="poet"))
    (await bench.pick(warm[:640] + ids(320), model="poet")).finish(Outcome.ABORTED)
    await bench.pick(ids(320), on=1)

    def attention(start, end):
        return (end**2 - start**2) / 2 / 32_768

    idle = dict.fromkeys(("queued", "overflow", "stall", "decode", "adapter", "repeat"), 0)
    idle |= {"uncached": 360, "attention": attention(640, 1000), "drawn": 320 / 16, "crowding": 1000**0.5}
    avoidable = 640 + attention(0, 640)
    busy = {
        "queued": 320,
        "uncached": 1000,
        "attention": attention(0, 320) + attention(0, 1000),
        "overflow": (320 + 1000 + 2 * 256 - 0.95 * 1600) * (1 + 1 / 10),
        "stall": avoidable * (1 + avoidable / 16_384 + 20 * ((320 + 2 * 256) / 1600) ** 2),
        "decode": 0,
        "drawn": 0,
        "adapter": 1024,
        "repeat": 0,
        "crowding": (2 * 1320) ** 0.5,
    }
    (formula,) = re.findall(r"^    (\(queued .*)$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    explainer = Explainer(bench.picker, bench.pool, bench.caches, bench.tracker)
    rows = (await explainer.explain(request(warm, model="poet")))["endpoints"]
    for row, terms in zip(rows, (idle, busy), strict=True):
        assert row["terms"] == pytest.approx(terms)
        assert row["cost"] == pytest.approx(eval(formula, {}, terms))


@pytest.mark.parametrize(("blocks", "chosen"), [(10_000, 0), (500, 1)])
async def test_a_prefix_is_computed_again_elsewhere_when_its_endpoint_has_no_room(blocks, chosen):
    bench, warm = Bench(2), ids(2000)
    for number, capacity in enumerate([blocks, 10_000]):
        bench.caches.set_size(bench.endpoints[number], 16, capacity)
        (await bench.pick(ids(8000), on=number)).first_token()
    bench.feed(0, stored(warm[:640]))
    assert (await bench.choose(request(warm))).endpoint is bench.endpoints[chosen]


async def test_tokens_queued_deep_in_a_long_prompt_weigh_more():
    bench, context = Bench(2), ids(32_000)
    for number, more in enumerate([context + ids(4000), ids(5000)]):
        bench.feed(number, stored(context))
        await bench.pick(more, on=number)
        (await bench.pick(context, on=number)).first_token()
    assert (await bench.choose(request(ids(100)))).endpoint is bench.endpoints[1]


async def test_a_short_prefix_is_kept_on_a_busy_endpoint_beside_an_idle_one():
    bench, history = Bench(2), ids(400)
    for endpoint in bench.endpoints:
        bench.caches.set_size(endpoint, 32, 128)
    bench.feed(0, stored(history, size=32))
    (await bench.pick(ids(475), on=0)).first_token()
    assert (await bench.choose(request(history + ids(75)))).endpoint is bench.endpoints[0]


async def test_an_unused_endpoint_takes_a_prefix_from_a_busy_one():
    """No prefix is popular, and the busy endpoint has too few requests to outweigh the recompute penalty."""
    bench, openings = Bench(2), [ids(848) for _ in range(12)]
    for endpoint in bench.endpoints:
        bench.caches.set_size(endpoint, 16, 10_000)
    for opening in openings:
        bench.feed(0, stored(opening))
    for opening in openings[:4]:
        (await bench.pick(opening + ids(224), on=0)).first_token()
    homes = [await serve(bench, opening + ids(224)) for opening in openings * 2]
    assert homes[:12] == [0] * 12
    assert 1 in homes[12:]


async def test_a_queue_shrinks_with_time_between_events_but_by_at_most_one_step():
    bench = Bench(1)
    await bench.pick(ids(20_000))
    queued = []
    for seconds in (0, 0.1, 60):
        bench.clock.now += seconds
        queued.append((await bench.choose(request(ids(10)))).costs.queued[0])
    assert queued == pytest.approx([20_000, 19_000, 20_000 - 8192])


async def test_ties_are_shared_evenly_at_concurrency_one():
    bench, opening = Bench(4), ids(100)
    for _ in range(3):
        await serve(bench, opening + ids(100))
    assert set(Counter([await serve(bench, ids(20)) for _ in range(40)]).values()) == {10}


async def test_conversations_under_one_system_prompt_come_to_use_every_cache():
    bench, system = Bench(3), ids(1024)
    homes = Counter()
    for _ in range(150):
        first = system + ids(1024)
        homes[home := await serve(bench, first)] += 1
        assert await serve(bench, first + ids(256)) == home
    assert min(homes[number] for number in range(3)) >= 25


async def test_a_burst_with_one_new_prefix_stays_together_and_unrelated_ones_spread():
    bench, prefix = Bench(4), ids(8000)
    for number in list(range(4)) * 6:  # On an idle endpoint, computing the prefix again would delay nobody.
        await bench.pick(ids(2000), on=number)
    assert len({(await bench.pick(prefix + ids(20))).endpoint for _ in range(4)}) == 1
    bench = Bench(4)
    assert len({(await bench.pick(ids(8000))).endpoint for _ in range(4)}) == 4


async def test_shared_blocks_count_once_and_events_count_prefill_down():
    bench, prefix = Bench(1), ids(320)
    a, b = prefix + ids(160), prefix + ids(80)
    await bench.pick(a)
    await bench.pick(b)
    assert bench.load(0) == [2, 560, 560]
    bench.feed(0, stored(a[:160]))
    assert bench.load(0) == [2, 560, 400]
    bench.feed(0, stored(a), stored(b))
    assert bench.load(0) == [2, 560, 0]


async def test_a_prefix_passes_to_the_next_request_when_the_first_is_aborted():
    bench, prefix = Bench(1), ids(320)
    first = await bench.pick(prefix + ids(160))
    for _ in range(2):
        await bench.pick(prefix + ids(80))
    first.finish(Outcome.ABORTED)
    assert bench.load(0) == [2, 480, 480]


async def test_without_events_prefill_ends_at_the_first_token_or_decays():
    bench = Bench(1, publishes=False)
    pick = await bench.pick(ids(8000))
    pick.responded(200, None)
    assert bench.load(0)[2] == 8000
    pick.first_token()
    assert bench.load(0)[2] == 0
    await bench.pick(ids(8000))
    bench.wait(0.4)
    assert 0 < bench.load(0)[2] < 8000
    bench.wait(10)
    assert bench.load(0) == [2, 16000, 0]


@pytest.mark.parametrize("publishes", [True, False])
@pytest.mark.parametrize("status", [None, 307, 400, 500])
async def test_an_aborted_or_rejected_request_leaves_nothing(publishes, status):
    bench, prompt = Bench(1, publishes=publishes), ids(161)
    pick = await bench.pick(prompt)
    assert await bench.expected(prompt) == [160]
    if status:
        pick.responded(status, None)
    pick.finish(Outcome.DONE if status else Outcome.ABORTED)
    for seconds in (0, 5):
        bench.wait(seconds)
        assert (bench.load(0), await bench.expected(prompt)) == ([0, 0, 0], [0])


async def test_a_prompt_counts_while_its_events_are_on_their_way_and_an_eviction_is_believed_at_once():
    bench, prompt = Bench(1), ids(161)
    (await bench.pick(prompt)).finish(Outcome.DONE)
    assert (await bench.cached(prompt), await bench.expected(prompt)) == ([0], [160])
    bench.feed(0, stored(prompt), removed(hashes_of(prompt)))
    for seconds in (0, 5):
        bench.wait(seconds)
        assert await bench.expected(prompt) == [0]


async def test_a_late_release_does_not_touch_an_endpoint_that_rejoined():
    bench = Bench(1)
    pick = await bench.pick(ids(100))
    bench.pool.update([])
    bench.pool.update([EndpointSpec("127.0.0.1", 8000)])
    bench.endpoints = list(bench.pool)
    pick.responded(500, None)
    pick.finish(Outcome.DONE)
    assert bench.load(0) == [0, 0, 0]


@pytest.mark.parametrize("seed", range(3))
async def test_the_load_returns_to_zero_whatever_the_order(seed):
    rng, bench, picks = random.Random(seed), Bench(1), []
    for _ in range(300):
        prompt = [token for _ in range(rng.randrange(1, 6)) for token in [rng.randrange(2)] * 16]
        picks.append((await bench.pick(prompt), prompt))
        while picks and rng.random() < 0.45:
            pick, _ = picks.pop(rng.randrange(len(picks)))
            for _ in range(2):
                pick.finish(rng.choice(list(Outcome)))
        assert bench.load(0)[:2] == [len(picks), 16 * len({h for _, prompt in picks for h in hashes_of(prompt)})]
    for pick, _ in picks:
        pick.finish(Outcome.DONE)
    assert bench.load(0) == [0, 0, 0]


async def test_the_whole_pool_is_never_ejected():
    bench = Bench(2)
    assert {await serve(bench, ids(20), status=500) for _ in range(20)} == {0, 1}


async def test_an_error_of_ours_routes_on_load_and_is_counted(monkeypatch):
    bench = Bench(1)
    monkeypatch.setattr("extproc.index.keys.BlockHasher.extend", lambda *_: 1 / 0)
    assert (await bench.pick(ids(100))).endpoint is bench.endpoints[0]
    assert bench.metrics.registry.get_sample_value("kvpick_fallbacks_total", {"reason": "error"}) == 1


@pytest.mark.parametrize(
    ("subset", "ports"),
    [(["127.0.0.1"], {1, 2}), (["127.0.0.1:2", "192.0.2.1"], {2}), (["[0::1]:3"], {3}), (["0:0::1"], {3}), ([], None)],
)
async def test_subset_hints(subset, ports):
    bench = Bench(0)
    bench.pool.update([EndpointSpec("127.0.0.1", 1), EndpointSpec("127.0.0.1", 2), EndpointSpec("::1", 3)])
    hinted = Request("/", subset=frozenset(subset))
    if ports is None:
        with pytest.raises(RefusedError):
            await bench.send(hinted)
    else:
        assert {(await bench.send(hinted)).endpoint.spec.port for _ in range(6)} == ports


async def test_a_model_that_no_endpoint_knows_ejects_none():
    bench = Bench(2)
    for _ in range(20):
        (await bench.pick(ids(20), model="unknown")).responded(404, None)
    assert bench.outliers.out_of_service() == []


async def test_a_large_batch_is_reserved_whole_with_few_parts():
    bench, prefix = Bench(1), ids(32)
    tracked = []
    bench.tracker.on_change = tracked.append
    await bench.pick([prefix + ids(17) for _ in range(1000)])
    assert len(tracked[0].prompts) < 20
    assert bench.load(0)[1] > 48_000


async def test_history_is_bounded_by_the_cache_evicts_tails_first_and_expires():
    bench, prompts = Bench(1, publishes=False), [ids(641) for _ in range(3)]
    bench.caches.set_size(bench.endpoints[0], 16, 100)
    for prompt in prompts:
        (await bench.pick(prompt)).finish(Outcome.DONE)
        bench.wait(3)
    assert [(await bench.expected(prompt))[0] for prompt in prompts] == [320, 640, 640]
    assert await bench.cached(prompts[2]) == [0]
    bench.wait(3600)
    assert await bench.expected(prompts[2]) == [0]


@pytest.mark.parametrize("clear", [True, False])
async def test_events_override_history(clear):
    bench, prompt = Bench(1), ids(161)
    (await bench.pick(prompt)).finish(Outcome.DONE)
    bench.wait(3)
    assert await bench.expected(prompt) == [160]
    bench.feed(0, *[{"type": "AllBlocksCleared"}] if clear else [stored(prompt), removed(hashes_of(prompt))])
    assert await bench.expected(prompt) == [0]
