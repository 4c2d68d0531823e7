"""What an engine's metrics page may do to routing, with no socket."""

from unittest.mock import AsyncMock

import pytest

from extproc.engines.schedule import ReadSchedule
from extproc.engines.scraper import Scraper
from extproc.types import EngineError, Outcome
from tests.support import RECORDINGS
from tests.support.fleets import Bench, ids, request, stored

AWAKE = (RECORDINGS / "metrics.txt").read_text()
FULL = "vllm:num_requests_running 40\nvllm:num_requests_waiting 9\nvllm:kv_cache_usage_perc 0.99\n"


def asleep(state=None):
    return AWAKE.replace('"awake"} 1.0', '"awake"} 0.0').replace(f'"{state}"}} 0.0', f'"{state}"}} 1.0')


class Scraped(Bench):
    """The first endpoint holds `prompt`, and is the one that is scraped."""

    def __init__(self, endpoints=2):
        super().__init__(endpoints)
        self.prompt, self._client = ids(321), AsyncMock()
        self.feed(0, stored(self.prompt, size=32))
        parts = (self.pool, ReadSchedule(self.pool), self._client, self.recorder(), None, self.subscriber(0))
        self._scraper = Scraper(self.endpoints[0], *parts)

    async def scrape(self, page):
        self._client.fetch.side_effect = [page.encode() if page else EngineError("/metrics did not answer")]
        await self._scraper.scrape()
        self.wait(1)

    async def chosen(self):
        return self.endpoints.index((await self.choose(request(self.prompt))).endpoint)


@pytest.mark.parametrize(("state", "kept"), [(None, 320), ("weights_offloaded", 0), ("discard_all", 0)])
async def test_a_sleeping_engine_gets_no_requests_and_loses_its_cache_without_any_event(state, kept):
    bench = Scraped()
    await bench.scrape(AWAKE)
    assert await bench.chosen() == 0
    await bench.scrape(asleep(state))
    assert await bench.expected(bench.prompt) == [kept, 0]
    assert {(await bench.pick(bench.prompt)).endpoint for _ in range(4)} == {bench.endpoints[1]}
    await bench.scrape(AWAKE)
    assert (await bench.pick(ids(100))).endpoint is bench.endpoints[0]


async def test_sleep_never_empties_the_pool_and_is_not_believed_without_a_fresh_page():
    alone = Scraped(1)
    await alone.scrape(asleep())
    assert await alone.chosen() == 0
    bench = Scraped()
    await bench.scrape(asleep())
    assert await bench.chosen() == 1
    await bench.scrape(None)
    assert await bench.chosen() == 0


async def test_a_sleeping_engine_does_not_hide_that_the_others_are_saturated():
    bench = Scraped()
    await bench.scrape(asleep())
    await bench.pick(ids(10_000))
    assert bench.saturation.mean() > 1


async def test_stale_gauges_mean_unknown_and_never_full():
    bench = Scraped()
    await bench.scrape(FULL)
    assert await bench.chosen() == 1
    for _ in range(4):
        await bench.scrape(None)
    assert (await bench.chosen(), bench.saturation.mean()) == (0, 0)


@pytest.mark.parametrize(("tokens_a_second", "chosen"), [(0, 0), (500, 1)])
async def test_an_engine_whose_gauges_froze_at_full_gets_a_request_and_a_busy_one_does_not(tokens_a_second, chosen):
    bench = Scraped()
    for second in range(15):
        await bench.scrape(page := f"{FULL}vllm:generation_tokens_total {second * tokens_a_second}")
    pick = await bench.pick(bench.prompt)
    assert pick.endpoint is bench.endpoints[chosen]
    await bench.scrape(page)
    pick.finish(Outcome.ABORTED)
    assert await bench.chosen() == 1  # Gauges that a request has not moved are believed again.


async def test_a_large_pool_is_scraped_less_often_and_its_readings_last_until_the_next_ones():
    small, large = Scraped(), Scraped(64)
    periods = []
    for page in (AWAKE, AWAKE, None, FULL, FULL):
        for bench in (small, large):
            await bench.scrape(page)
        periods.append((small._scraper.period, large._scraper.period))
    assert periods == [(1, 4), (1, 8), (1, 1), (1, 4), (1, 4)]
    large.wait(8)
    assert await large.chosen() != 0
    large.wait(4)
    assert await large.chosen() == 0
