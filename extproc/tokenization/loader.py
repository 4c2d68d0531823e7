"""Finds and loads one model's tokenizer in the background. Until it has one, an engine tokenizes."""

import asyncio
import re

import structlog

from extproc.prompts.errors import HubUnreachableError, LoadError
from extproc.telemetry.checks import Checks
from extproc.tokenization.flags import TokenizerFlags
from extproc.tokenization.sources import TokenizerState
from extproc.tokenization.store import TokenizerSource, TokenizerStore
from extproc.types import EngineInfo

log = structlog.get_logger()

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 300.0
_FIRST_HUB_RETRY_SECONDS = 2.0
_MAX_HUB_RETRY_SECONDS = 30.0
_HUB_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class TokenizerLoader:
    """Loads the tokenizer that a flag names, or else the one that the model's engines report.

    --tokenizer may suit only one of several models. A model whose engines give other ids then gets its own.
    """

    def __init__(
        self, info: EngineInfo, state: TokenizerState, flags: TokenizerFlags, store: TokenizerStore, checks: Checks
    ) -> None:
        self._info = info
        self._state = state
        self._flags = flags
        self._store = store
        self._checks = checks
        self._given = flags.source(info)
        self._hub_retry_seconds = _FIRST_HUB_RETRY_SECONDS
        flags.note_model(info)
        if self._given and (tokenizer := store.loaded(self._given)):
            state.use(self._given, tokenizer)
        elif self._given:
            state.unavailable_reason = f"The hub has not yet given {self._given.name}."
            checks.report("tokenizer", state.unavailable_reason)
        elif info.root:
            state.unavailable_reason = f"The tokenizer of {info.root} is being loaded."

    async def run(self) -> None:
        while self._given and not self._state.tokenizer:
            if error := await self._load_first_of([self._given]):
                self._report(f"The tokenizer is not loaded yet: {error}.", hint=False)
                await asyncio.sleep(self._delay_after(error))

        template = self._flags.template(self._info)
        own = [TokenizerSource(name, None, template) for name in candidates(self._info)]
        while True:
            delay = _POLL_SECONDS
            if self._needs_its_own(own) and (error := await self._load_first_of(own)):
                remedy = "Set --tokenizer (Helm: tokenizer.hubName or tokenizer.volume)"
                if self._flags.has_several_models:
                    remedy = f"Set --model-tokenizer {min(self._info.models, default='MODEL')}="
                problem = f"The engines run {self._info.root}, but {error}. {remedy} to its hub name or to its files."
                self._report(problem, hint=True)
                delay = self._delay_after(error)
            await asyncio.sleep(delay)

    def _needs_its_own(self, own: list[TokenizerSource]) -> bool:
        source = self._state.source
        if not own or source is None:
            return bool(own)
        is_doubted = self._flags.has_several_models and self._state.is_wrong
        return is_doubted and not self._flags.names_its_own(self._info) and source.name not in candidates(self._info)

    async def _load_first_of(self, sources: list[TokenizerSource]) -> LoadError | None:
        """Returns the first error if all fail, or rather one that may pass."""
        errors = []
        for source in sources:
            try:
                self._state.use(source, await self._store.load(source))
            except LoadError as error:
                errors.append(error)
            else:
                log.info("tokenizer loaded", model=source.name)
                self._checks.report("tokenizer", None)
                return None
        return next((error for error in errors if isinstance(error, HubUnreachableError)), errors[0])

    def _report(self, problem: str, hint: bool) -> None:
        self._state.unavailable_reason = problem
        self._state.settled.set()
        self._checks.report("tokenizer", problem, hint=hint)

    def _delay_after(self, error: LoadError) -> float:
        if not isinstance(error, HubUnreachableError):
            return _RETRY_SECONDS
        delay = self._hub_retry_seconds
        self._hub_retry_seconds = min(2 * delay, _MAX_HUB_RETRY_SECONDS)
        return delay


def candidates(engine: EngineInfo) -> list[str]:
    """The names under which to look for an engine's tokenizer, best first.

    /v1/models gives the model's `root`, which is often a path that exists only in the engine's pod. A path inside a hub
    cache still contains the hub name, and a served model name may be one too.
    """
    if not engine.root:
        return []
    from_path = ["/".join(match.groups()) for match in _HUB_CACHE_FOLDER.finditer(engine.root)]
    served_names = sorted(name for name in engine.models if _HUB_NAME.fullmatch(name))
    return list(dict.fromkeys([engine.root, *from_path, *served_names[:2]]))
