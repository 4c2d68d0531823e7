"""Polls one engine over HTTP: its /metrics at the pool's pace, and its models and event ports at a tenth of that."""

import asyncio
from collections.abc import Sized
from dataclasses import replace
from functools import partial

from extproc.engines import gauges, info
from extproc.engines.client import EngineClient
from extproc.engines.schedule import ReadSchedule
from extproc.engines.sinks import EventSink, ScrapeSink
from extproc.engines.subscriber import Subscriber
from extproc.load.pace import scrape_seconds
from extproc.types import Endpoint, EngineError

_SCRAPES_BETWEEN_INFO = 10
_LARGE_PAGE_BYTES = 2**18  # Parsing a larger page could hold up the event loop, so it is done in a thread.


class Scraper:
    """Passes each answer to the sink, and tells the engine's subscriber where to listen and when it restarted."""

    def __init__(
        self,
        endpoint: Endpoint,
        pool: Sized,
        schedule: ReadSchedule,
        client: EngineClient,
        sink: ScrapeSink,
        events: EventSink,
        subscriber: Subscriber,
    ) -> None:
        self._endpoint = endpoint
        self._pool = pool
        self._schedule = schedule
        self._client = client
        self._sink = sink
        self._events = events
        self._subscriber = subscriber
        self._last: gauges.Gauges | None = None
        self._idle = False
        self._models_answer = False  # Whether the last call to /v1/models got any answer.
        self._is_loading = False
        self._reported_ranks: tuple[int, ...] = ()
        self._has_answered = False

    @property
    def period(self) -> float:
        """The seconds until the next scrape. An engine that does not answer is tried at the pace of a small pool."""
        return scrape_seconds(len(self._pool) if self._last else 1, self._idle)

    async def run(self) -> None:
        scrapes_until_info = 0
        while True:
            ports = None
            if scrapes_until_info:
                scrapes_until_info -= 1
            elif await self.read_models():
                ports = await info.read_ports(self._client, self._endpoint)
                self._reported_ranks = ports.ranks if ports else ()
                scrapes_until_info = _SCRAPES_BETWEEN_INFO
            self._subscriber.listen(await self._events.choose_source(self._endpoint, ports))
            await self.scrape()
            if not self._last:
                scrapes_until_info = (
                    0  # This shows whether only /metrics is broken, and a restart may change the models.
                )
            await asyncio.sleep(self._schedule.delay(self.period))

    async def scrape(self) -> None:
        try:
            page = (await self._client.fetch(self._endpoint, "/metrics")).decode(errors="replace")
        except EngineError as error:
            self._last = None
            self._sink.record_failure(self._endpoint, error, error.status is not None or self._models_answer)
            return
        spec = self._endpoint.spec
        parse = partial(gauges.parse, page, spec.rank if spec.shares_port else None)
        reading = parse() if len(page) <= _LARGE_PAGE_BYTES else await asyncio.to_thread(parse)
        if not reading.ranks and self._reported_ranks:
            reading = replace(reading, ranks=self._reported_ranks)  # The engine exports no metrics by rank.
        self._idle = reading == self._last and not reading.running and not reading.waiting and not reading.asleep
        self._last = reading
        if reading.started is not None:
            self._subscriber.set_start_time(reading.started)
        if not self._is_loading:
            self._report_answer()
        self._sink.record_gauges(self._endpoint, reading)

    async def read_models(self) -> bool:
        """Returns whether the engine answered as one that has started."""
        status: int | None = 200
        try:
            self._sink.record_info(self._endpoint, await info.read_info(self._client, self._endpoint))
        except EngineError as error:
            status = error.status
        self._models_answer = status is not None
        # A proxy or a sidecar answers with one of these while the engine behind it loads its weights.
        self._is_loading = status in (502, 503, 504)
        if status is None or self._is_loading:
            return False
        self._sink.record_api_key(self._endpoint, refused=status == 401)
        self._report_answer()
        return True

    def _report_answer(self) -> None:
        if not self._has_answered:
            self._has_answered = True
            self._sink.record_started(self._endpoint)
