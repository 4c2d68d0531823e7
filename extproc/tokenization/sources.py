"""Which source of token ids is in use for each API, and why. Every switch is counted, and logged once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import structlog

from extproc.prompts.apis import Api
from extproc.prompts.query import Query
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.types import Tokens, TokenSource

log = structlog.get_logger()


class Renderer(Protocol):
    """Tokenizing by an engine."""

    @property
    def trouble(self) -> str | None:
        """Why it last could not be used, if that still holds."""

    async def tokenize(self, api: Api, query: Query, body: bytes, deadline: float | None = None) -> Sequence[Tokens]:
        """Raises TokenizeError. `deadline` is on the event loop's clock."""


@dataclass(slots=True)
class TokenizerState:
    """What we have for tokenizing in process. It changes as models are found and as engines dispute our ids."""

    model: ChatTokenizer | None = None
    lack: str = "No engine has named its model yet."  # Why there is no model, and what to do.
    given_up: bool = False  # For now.
    context: int | None = None


class Sources:
    def __init__(self, local: TokenizerState, metrics: Metrics, checks: Checks) -> None:
        self.local, self._metrics, self._checks = local, metrics, checks
        self.disputed: set[str] = set()
        self._in_use: dict[tuple[str, bool], TokenSource] = {}  # By API, and whether the requests are chats.

    def model_for(self, api: Api, query: Query) -> ChatTokenizer | None:
        return None if self._why_not_local(api.name, query.is_chat) else self.local.model

    def used(self, api: str, is_chat: bool, source: TokenSource, trouble: str | None = None) -> None:
        if source == self._in_use.get((api, is_chat), "local"):
            return
        why_not = self._why_not_local(api, is_chat)
        if source != "local" and not why_not:
            return  # The cause ended while this request was with an engine.
        self._in_use[api, is_chat] = source
        cause = " ".join(filter(None, [why_not, trouble]))
        self._metrics.switches.labels(source).inc()
        log.info("token source switched", api=api, to=source, cause=cause or "Local ids are available again.")
        detail = None if source == "local" else f"{cause} Meanwhile {_MEANWHILE[source]}."
        self._checks.report("tokenizer", detail, api, only_a_hint=source == "engine")

    def refresh(self) -> None:
        """Undo switches whose cause has ended, even for an API that gets no more requests."""
        for api, is_chat in list(self._in_use):
            if not self._why_not_local(api, is_chat):
                self.used(api, is_chat, "local")

    def _why_not_local(self, api: str, is_chat: bool) -> str | None:
        model = self.local.model
        if model is None:
            return self.local.lack
        if api in self.disputed:
            return "Our token ids differ from the engine's."
        if is_chat and not model.has_template:
            return f"{model.name} has no chat template; if the engines use one, give it with --chat-template."
        return None


_MEANWHILE = {
    "engine": "an engine tokenizes each request, which is exact but slower",
    "approximate": "prompts are matched by their bytes and routing history, which is approximate",
}
