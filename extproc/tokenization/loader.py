"""Loads the tokenizer of the model that the engines report, when --tokenizer is not set."""

import asyncio
import concurrent.futures
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable

import structlog

from extproc.prompts.errors import LoadError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.tokenization.sources import TokenizerState
from extproc.types import Endpoint, EngineInfo

log = structlog.get_logger()

_FIRST_POLL_SECONDS = 0.1  # This applies until an engine has reported a model.
_POLL_SECONDS = 1.0
_RETRY_SECONDS = 300.0
_HUB_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class TokenizerLoader:
    """Keeps `state.tokenizer` in step with the model that most engines run.

    An engine's /v1/models gives the `root` of its model: the hub name or the path from which it was loaded. Requests
    never wait for loading. Until it succeeds, they are tokenized by an engine.
    """

    def __init__(
        self, pool: Iterable[Endpoint], state: TokenizerState, load: Callable[[str], ChatTokenizer], checks: Checks
    ) -> None:
        """`pool` is iterated again on every poll. `load` may block, and raises LoadError."""
        self._pool = pool
        self._state = state
        self._load = load
        self._checks = checks
        self._root: str | None = None  # The model that we have loaded, or last tried to load.
        self._retry_at = 0.0

    async def run(self) -> None:
        while True:
            await self._poll()
            await asyncio.sleep(_POLL_SECONDS if self._root else _FIRST_POLL_SECONDS)

    async def _poll(self) -> None:
        engine = self._engine_with_commonest_model()
        if engine is None:
            return
        if engine.root != self._root:
            self._root = engine.root
            self._state.tokenizer = None
            self._state.unavailable_reason = f"The tokenizer of {engine.root} is being loaded."
        elif self._state.tokenizer or time.monotonic() < self._retry_at:
            return
        await self._load_first_of(candidates(engine))

    def _engine_with_commonest_model(self) -> EngineInfo | None:
        """A tie goes to the current model, so a rollout changes the tokenizer only once most engines have changed."""
        engines = [endpoint.info for endpoint in self._pool if endpoint.info.root]
        counts = Counter(engine.root for engine in engines)
        return max(engines, key=lambda engine: (counts[engine.root], engine.root == self._root), default=None)

    async def _load_first_of(self, names: list[str]) -> None:
        self._state.settled.clear()
        errors = []
        for name in names:
            try:
                self._state.tokenizer = await load_on_daemon_thread(self._load, name)
            except LoadError as error:
                errors.append(error)
            else:
                log.info("tokenizer loaded", model=name)
                self._checks.report("tokenizer", None)
                return
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._state.unavailable_reason = (
            f"The engines run {self._root}, but {errors[0]}. "
            "Set --tokenizer (Helm: tokenizer.hubName or tokenizer.volume) to its hub name or to a copy of its files."
        )
        self._state.settled.set()
        self._checks.report("tokenizer", self._state.unavailable_reason, hint=True)


def candidates(engine: EngineInfo) -> list[str]:
    """The names under which to look for an engine's tokenizer, best first.

    The root is often a path that exists only in the engine's pod. A path inside a hub cache still contains the hub
    name, and a served model name may be one too.
    """
    assert engine.root
    from_path = ["/".join(match.groups()) for match in _HUB_CACHE_FOLDER.finditer(engine.root)]
    served_names = sorted(name for name in engine.models if _HUB_NAME.fullmatch(name))
    return list(dict.fromkeys([engine.root, *from_path, *served_names[:2]]))


async def load_on_daemon_thread(load: Callable[[str], ChatTokenizer], name: str) -> ChatTokenizer:
    """Python waits for an executor's threads at exit, so with one, a hub that never answers would block shutdown."""
    future: concurrent.futures.Future[ChatTokenizer] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(load(name))
        except LoadError as error:
            future.set_exception(error)
        except Exception as error:
            future.set_exception(LoadError(f"loading it raised {error!r}"))

    threading.Thread(target=work, name="load-model", daemon=True).start()
    return await asyncio.wrap_future(future)
