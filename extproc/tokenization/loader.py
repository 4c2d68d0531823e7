"""With no --tokenizer: finds the model from what the engines say, and loads its tokenizer in the background."""

import asyncio
import concurrent.futures
import re
import threading
import time
from collections import Counter
from collections.abc import Callable

import structlog

from extproc.fleet import Fleet
from extproc.prompts.errors import LoadError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.tokenization.sources import TokenizerState
from extproc.types import EngineFacts

log = structlog.get_logger()
_LOOK_SECONDS = 0.1
_RETRY_SECONDS = 300.0
_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class TokenizerLoader:
    def __init__(
        self, fleet: Fleet, local: TokenizerState, load: Callable[[str], ChatTokenizer], checks: Checks
    ) -> None:
        self._fleet, self._local, self._load, self._checks = fleet, local, load, checks
        self._root: str | None = None
        self._retry_at = 0.0

    async def run(self) -> None:
        while True:
            await self._look()
            await asyncio.sleep(_LOOK_SECONDS * (10 if self._root else 1))

    async def _look(self) -> None:
        facts = [endpoint.facts for endpoint in self._fleet.pool if endpoint.facts.root]
        votes = Counter(each.root for each in facts)
        # In a rollout to another model, we change when most engines have.
        root = max(votes, key=lambda name: (votes[name], name == self._root), default=None)
        if root is None or (root == self._root and (self._local.model or time.monotonic() < self._retry_at)):
            return
        if root != self._root:
            self._root, self._local.model, self._local.lack = root, None, f"The tokenizer of {root} is being loaded."
        errors, self._local.given_up = [], False
        for name in candidates(next(each for each in facts if each.root == root)):
            try:
                self._local.model = await _in_background(self._load, name)
            except LoadError as error:
                errors.append(error)
            else:
                log.info("tokenizer loaded", model=name)
                self._checks.report("tokenizer", None)
                return
        self._retry_at, self._local.given_up = time.monotonic() + _RETRY_SECONDS, True
        self._local.lack = (
            f"The engines run {root}, but {errors[0]}. "
            "Set --tokenizer (Helm: tokenizer.hubName or tokenizer.volume) to its hub name or to a copy of its files."
        )
        self._checks.report("tokenizer", self._local.lack, only_a_hint=True)


def candidates(facts: EngineFacts) -> list[str]:
    """Where to look. A local path is often no path here, but it or the served name may give the hub's name away."""
    assert facts.root
    cached = ["/".join(match.groups()) for match in _HUB_CACHE.finditer(facts.root)]
    return list(dict.fromkeys([facts.root, *cached, *sorted(filter(_HUB_NAME.fullmatch, facts.models))[:2]]))


async def _in_background(load: Callable[[str], ChatTokenizer], name: str) -> ChatTokenizer:
    """On a daemon thread: a hub that never answers must not keep the process from exiting."""
    future: concurrent.futures.Future[ChatTokenizer] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(load(name))
        except Exception as error:
            future.set_exception(error if isinstance(error, LoadError) else LoadError(f"loading it raised {error!r}"))

    threading.Thread(target=work, name="load-model", daemon=True).start()
    return await asyncio.wrap_future(future)
