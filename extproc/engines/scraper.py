"""Polls one engine over HTTP: its /metrics every second, and its models and event ports about every ten."""

import asyncio

from extproc.engines import gauges, info
from extproc.engines.client import EngineClient
from extproc.engines.ports import EventPorts
from extproc.engines.recorder import EngineRecorder
from extproc.engines.subscriber import Subscriber
from extproc.telemetry.checks import Checks
from extproc.types import Endpoint, EngineError

_SCRAPE_SECONDS = 1.0
_SCRAPES_BETWEEN_INFO = 10
_LARGE_PAGE_BYTES = 2**18  # Parsing a larger page could hold up the event loop, so it is done in a thread.


class Scraper:
    """Passes each answer to the recorder, and tells the engine's subscriber where to listen and when it restarted."""

    def __init__(
        self,
        endpoint: Endpoint,
        client: EngineClient,
        ports: EventPorts,
        recorder: EngineRecorder,
        subscriber: Subscriber,
        checks: Checks,
    ) -> None:
        self._endpoint = endpoint
        self._client = client
        self._ports = ports
        self._recorder = recorder
        self._subscriber = subscriber
        self._checks = checks

    async def run(self) -> None:
        scrapes_until_info = 0
        while True:
            if scrapes_until_info:
                scrapes_until_info -= 1
            elif await self._read_info():
                scrapes_until_info = _SCRAPES_BETWEEN_INFO
            self._subscriber.listen(self._ports.choose(self._endpoint))
            await self.scrape()
            await asyncio.sleep(_SCRAPE_SECONDS)

    async def scrape(self) -> None:
        try:
            page = (await self._client.fetch(self._endpoint, "/metrics")).decode(errors="replace")
        except EngineError as error:
            self._recorder.record_failure(self._endpoint, error)
            return
        reading = gauges.parse(page) if len(page) <= _LARGE_PAGE_BYTES else await asyncio.to_thread(gauges.parse, page)
        if reading.started is not None:
            self._subscriber.set_start_time(reading.started)
        self._recorder.record_gauges(self._endpoint, reading)

    async def _read_info(self) -> bool:
        """Returns whether the engine answered at all."""
        problem = None
        try:
            self._recorder.record_info(self._endpoint, await info.read_info(self._client, self._endpoint))
        except EngineError as error:
            if error.status is None:
                return False
            if error.status == 401:
                problem = "The engine refuses our API key, so its models are unknown. Set --engine-api-key-file."
        self._checks.report("engine-api-key", problem, self._endpoint.address)
        self._ports.set_reported(self._endpoint, await info.read_ports(self._client, self._endpoint))
        return True
