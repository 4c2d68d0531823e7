"""Outlier detection in virtual time: who is ejected, who is left alone, and when an endpoint returns."""

import random

import pytest

from extproc.engines.gauges import Gauges
from extproc.types import EndpointSpec, EngineError, Outcome, Stalled
from tests.support.fleets import Bench, ids, request, stored


class Fleet(Bench):
    """Each request is answered as `behaviour` says, and every engine is scraped once a second."""

    def __init__(self, endpoints=4, counters=False, **options):
        super().__init__(endpoints, **options)
        self.scrapes = self.recorder()
        self.generated = [0] * endpoints
        self.counters = counters
        self.unreachable = set()
        self._next_scrape = self.clock.now
        self.pass_time(0)

    def pass_time(self, seconds):
        end = self.clock.now + seconds
        while self._next_scrape <= end:
            self.wait(self._next_scrape - self.clock.now)
            self._next_scrape += 1
            for endpoint in self.endpoints:
                if endpoint.slot in self.unreachable:
                    self.scrapes.record_failure(endpoint, EngineError("/metrics did not answer"), answers=False)
                else:
                    self.scrapes.record_gauges(
                        endpoint, Gauges(generated=self.generated[endpoint.slot] * self.counters)
                    )
        self.clock.now = end

    async def serve(self, behaviour, prompt=None, **more):
        pick = await self.pick(prompt or ids(100), **more)
        self.answer(pick, behaviour(pick.endpoint.slot))
        return pick.endpoint.slot

    def answer(self, pick, how):
        if isinstance(how, int):
            pick.responded(how, None)
            return
        if how not in ("hangs", "slow prefill"):
            pick.responded(200, None)
        if how in ("works", "resets", "errs", "stalls", "slow stream", "unseen"):
            self.generated[pick.endpoint.slot] += 1
        if how in ("works", "resets", "errs", "stalls", "slow stream"):
            pick.first_token()
        if how == "slow prefill":
            self.generated[pick.endpoint.slot] += 1
        self.pass_time(0.05 if how in ("works", "resets", "errs") else 1)
        if how == "errs":
            pick.responded(500, None)
        if how == "stalls":
            self.picker.observe(pick.reservation, Stalled())
        pick.finish(Outcome.DONE if how == "works" else Outcome.UNSEEN if "unseen" in how else Outcome.ABORTED)

    @property
    def ejected(self):
        return sorted(self.outliers.out_of_service())

    @property
    def ejections(self):
        (family,) = self.metrics.ejections.collect()
        return {sample.labels["cause"]: sample.value for sample in family.samples if sample.value}


def only(sick, how, others="works"):
    return lambda slot: how if slot in sick else others


@pytest.mark.parametrize(
    ("how", "cause"),
    [(500, "errors"), (429, "errors"), (401, "errors"), (404, "errors"), ("errs", "errors"), ("resets", "resets")]
    + [(how, "silence") for how in ("hangs", "hangs after headers", "stalls")],
)
@pytest.mark.parametrize("size", [2, 8])
async def test_a_sick_endpoint_is_ejected_gets_few_trials_and_returns_when_it_heals(how, cause, size):
    fleet = Fleet(size, counters=True)
    sent = [await fleet.serve(only({0}, how)) for _ in range(10 * size)]
    assert sent.count(0) <= 8
    assert (fleet.ejected, fleet.ejections) == ([0], {cause: 1})
    sent = [await fleet.serve(only({0}, how)) for _ in range(400)]
    assert 2 <= sent.count(0) <= 4
    assert fleet.ejections == {cause: 1}
    fleet.pass_time(15)
    sent = [await fleet.serve(only({}, how)) for _ in range(10 * size)]
    assert (fleet.ejected, sent.count(0)) == ([], 10)


@pytest.mark.parametrize("sick", [{0, 1}, {0, 1, 2}])
async def test_several_sick_endpoints_do_not_excuse_each_other(sick):
    fleet = Fleet()
    for _ in range(40):
        await fleet.serve(only(sick, 500))
    assert fleet.ejected == sorted(sick)


async def test_an_endpoint_that_fails_every_other_request_is_ejected():
    fleet = Fleet(3)
    for number in range(60):
        await fleet.serve(only({0}, 500 if number % 2 else "works"))
    assert fleet.ejected == [0]


async def test_with_response_bodies_off_a_hung_engine_is_found_by_its_counters():
    fleet = Fleet(2, counters=True)
    for _ in range(10):
        await fleet.serve(only({}, "", others="unseen"))
    assert fleet.ejected == []
    for _ in range(14):
        await fleet.serve(only({0}, "unseen and hung", others="unseen"))
    assert fleet.ejections == {"silence": 1}
    fleet.generated[0] += 1
    fleet.pass_time(1)
    assert fleet.ejected == []


async def test_a_hung_engine_is_ejected_although_its_clients_never_give_up():
    fleet = Fleet(2)
    for _ in range(2):
        await fleet.pick(ids(100), on=0)
    for _ in range(12):
        await fleet.serve(only({0}, "hangs"))
        fleet.pass_time(1)
    assert fleet.ejections == {"silence": 1}


async def test_one_stuck_request_is_noticed_and_ejects_nobody():
    fleet = Fleet(2)
    await fleet.pick(ids(100), on=0)
    for _ in range(30):
        await fleet.serve(only({0}, "hangs"))
        fleet.pass_time(1)
    assert (fleet.ejections, fleet.outliers.is_stuck(fleet.endpoints[0])) == ({}, True)


@pytest.mark.parametrize("tie", ["prompt", "prefix", "session"])
@pytest.mark.parametrize("how", ["hangs", "stalls"])
async def test_whatever_ties_a_request_to_a_silent_engine_gives_way(tie, how):
    fleet = Fleet(2, settings={"session_header": "session"})
    prefix = ids(4096)
    fleet.feed(0, stored(prefix))
    fleet.pass_time(1)
    headers = {"session": "one"} if tie == "session" else {}
    prompts = [prefix + ids(40 * (tie != "prompt")) for _ in range(3)]
    assert [await fleet.serve(only({0}, how), prompt, headers=headers) for prompt in prompts] == [0, 0, 1]


async def test_an_endpoint_that_fails_distinct_requests_is_ejected_although_its_peers_are_idle():
    fleet = Fleet(2)
    prefix = ids(4096)
    fleet.feed(0, stored(prefix))
    assert [await fleet.serve(only({0}, 500), prefix + ids(40)) for _ in range(6)] == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("how", [500, "errs", "hangs"])
async def test_one_poisonous_body_ejects_nobody_and_moves_no_other_conversation(how):
    fleet = Fleet()
    prompt = ids(1601)
    fleet.feed(0, stored(prompt))
    for _ in range(5):
        for _ in range(6):
            await fleet.serve(lambda _: how, prompt[:800] + [1] * 800)
        assert await fleet.serve(lambda _: "works", prompt) == 0
    assert fleet.ejections == {}


@pytest.mark.parametrize("how", [500, "resets", "hangs", "stalls", "slow stream", 400])
@pytest.mark.parametrize("share", [0.03, 0.3, 0.7, 1])
@pytest.mark.parametrize("size", [2, 8])
async def test_what_goes_wrong_everywhere_alike_ejects_nobody(how, share, size):
    """This covers impatient clients, bad bodies, and a failure of the whole pool."""
    fleet = Fleet(size)
    rng = random.Random(1)
    for number in range(500):
        await fleet.serve(lambda _, number=number: how if number > 50 and rng.random() < share else "works")
    assert fleet.ejections == {}
    fleet.pass_time(1)
    if share == 1:
        assert fleet.outliers.all_failing == (how == 500)


async def test_a_failure_of_the_whole_pool_brings_back_the_endpoint_that_showed_it_first():
    fleet = Fleet(2)
    for _ in range(4):
        await fleet.serve(lambda _: 500, on=0)
    assert fleet.ejected == [0]
    for _ in range(4):
        await fleet.serve(lambda _: 500)
    fleet.pass_time(1)
    assert (fleet.ejected, fleet.outliers.all_failing) == ([], True)


@pytest.mark.parametrize("how", ["slow prefill", "slow stream"])
async def test_a_slow_engine_that_works_stays_although_every_client_leaves_it(how):
    fleet = Fleet(counters=True)
    sent = [await fleet.serve(only({0}, how)) for _ in range(120)]
    assert (fleet.ejections, sent.count(0)) == ({}, 30)


async def test_a_client_that_leaves_every_stream_does_not_eject_the_endpoint_that_has_its_prefix():
    fleet = Fleet()
    prefix = ids(4096)
    fleet.feed(0, stored(prefix))
    for _ in range(40):
        assert await fleet.serve(lambda _: "resets", prefix + ids(40)) == 0
        await fleet.serve(lambda _: "works", on=1)
    assert fleet.ejections == {}


async def test_an_engine_that_answers_no_scrape_is_ejected_unless_it_serves_or_all_are_like_that():
    fleet = Fleet(3)
    fleet.unreachable = {0, 1}
    for _ in range(20):
        await fleet.serve(lambda _: "works", on=1)
        fleet.pass_time(0.2)
    assert fleet.ejected == [0]
    fleet.unreachable = set()
    fleet.pass_time(1)
    assert fleet.ejected == []
    fleet.unreachable = {0, 1, 2}
    fleet.pass_time(5)
    assert fleet.ejected == []


async def test_an_ejected_endpoint_does_not_hide_that_the_others_are_saturated():
    fleet = Fleet(2)
    for _ in range(4):
        await fleet.serve(lambda _: 500, on=0)
    await fleet.pick(ids(10_000))
    assert fleet.saturation.mean() > 1


class Disaggregated(Fleet):
    """The first endpoints prefill, and the last two decode."""

    def __init__(self, prefillers=2):
        super().__init__(0)
        roles = ["prefill"] * prefillers + ["decode"] * 2
        self.pool.update(EndpointSpec("127.0.0.1", 8000 + n, role=role) for n, role in enumerate(roles))
        self.endpoints = list(self.pool)
        self.generated = [0] * len(roles)

    async def prefiller_for(self, prompt, **more):
        choice = await self.choose(request(prompt, **more))
        return choice.prefill and choice.prefill.endpoint.slot


@pytest.mark.parametrize("how", [500, "hangs"])
@pytest.mark.parametrize(("prefillers", "sick"), [(2, 0), (2, 3), (1, 0), (1, 2)])
async def test_of_a_prefiller_and_a_decoder_only_the_one_that_fails_is_ejected(how, prefillers, sick):
    fleet = Disaggregated(prefillers)
    failures = 0
    for _ in range(40):
        pick = await fleet.pick(ids(1024))
        fails = fleet.endpoints[sick].address in (
            pick.endpoint.address,
            pick.route.headers.get("x-prefiller-host-port"),
        )
        fleet.answer(pick, how if fails else "works")
        failures += fails
    assert (fleet.ejected, sum(fleet.ejections.values())) == ([sick], 1)
    assert failures <= 10


@pytest.mark.parametrize("by_events", [True, False])
async def test_a_prefillers_load_ends_with_its_prefill_and_not_with_the_response(by_events):
    fleet = Disaggregated(1)
    prompt = ids(1025)
    pick = await fleet.pick(prompt)
    assert fleet.load(0) == [1, 1025, 1025]
    if by_events:
        fleet.feed(0, stored(prompt))
    else:
        fleet.wait(1)
    assert (fleet.load(0), fleet.load(pick.endpoint.slot)[0]) == ([0, 0, 0], 1)


async def test_a_prefiller_that_lacks_the_model_the_adapter_or_the_context_is_not_named():
    fleet = Disaggregated(1)
    fleet.serves(0, models=frozenset(["base"]), context=4096)
    for decoder in (1, 2):
        fleet.serves(decoder, models=frozenset(["base", "other"]), adapters=frozenset(["poet"]), context=32_768)
    assert await fleet.prefiller_for(ids(4000), model="base", max_tokens=4000) == 0
    assert await fleet.prefiller_for(ids(8000), model="base") is None
    assert await fleet.prefiller_for(ids(4000), model="poet") is None
    assert await fleet.prefiller_for(ids(4000), model="other") is None
