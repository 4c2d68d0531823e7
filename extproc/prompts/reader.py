"""Reads the prompt of any request, within a deadline, and never fails: at worst it gives a length and no keys."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import structlog

from extproc.prompts import apis
from extproc.prompts.errors import TokenizeError
from extproc.prompts.model import Model
from extproc.prompts.threads import pool_size
from extproc.telemetry.metrics import Metrics
from extproc.values import Prompt, Request

log = structlog.get_logger()

DEADLINE_SECONDS = 2.0
_SMALL_BODY = 64 * 1024  # About 2 ms of work. Below it, a hand-over to a thread costs more than it spares the loop.


def keyless(request: Request) -> Prompt:
    return Prompt("none", (), max(len(request.body) // 4, 1))


class PromptReader:
    def __init__(self, model: Model | None, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self._threads = ThreadPoolExecutor(pool_size(), "tokenize")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def read(self, request: Request) -> Prompt:
        try:
            if (api := apis.find_api(request.path)) is None:
                reason = "other-path"
            elif len(request.body) <= _SMALL_BODY:
                return self._tokenize(api, request)
            else:
                async with asyncio.timeout(min(DEADLINE_SECONDS, request.patience or DEADLINE_SECONDS)):
                    return await asyncio.get_running_loop().run_in_executor(self._threads, self._tokenize, api, request)
        except TokenizeError as error:
            reason = error.reason
        except TimeoutError:
            reason = "deadline"
        except Exception:
            log.exception("tokenizing failed; routing on load")
            reason = "error"
        self._metrics.fallbacks.labels(reason).inc()
        return keyless(request)

    def _tokenize(self, api: apis.Api, request: Request) -> Prompt:
        return apis.tokenize(api, apis.parse(request.body), self._model)
