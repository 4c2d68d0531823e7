"""The state that the service, the loader and the verifier share: the tokenizer, and which source each API is using."""

import asyncio

import structlog

from extproc.engine_rules import VLLM, EngineRules
from extproc.prompts.apis import Api
from extproc.prompts.query import Query
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.telemetry.metrics import Metrics
from extproc.tokenization.store import TokenizerSource
from extproc.types import TokenSource

log = structlog.get_logger()

_EFFECT_OF_SOURCE = {
    "engine": "an engine tokenizes each request, which is exact but slower",
    "approximate": "prompts are matched by their bytes and routing history, which is approximate",
}


class TokenizerState:
    """One model's local tokenizer, or the reason why there is none.

    Only the event loop writes to this object. Tokenizing threads read it.
    """

    def __init__(self) -> None:
        self.tokenizer: ChatTokenizer | None = None
        self.source: TokenizerSource | None = None
        self.is_wrong = False  # Whether an engine gave other ids for the probes.
        self.unavailable_reason = "No engine has named its model yet."  # This tells the operator what to do.
        self.settled = asyncio.Event()  # It is set once a tokenizer is loaded, or an attempt has failed.
        self.context: int | None = None  # The longest context length, to which a request may ask to be truncated.
        self.rules: EngineRules = VLLM

    def follow(self, context: int | None, rules: EngineRules) -> None:
        """Take what the engines' model lists say."""
        self.context = context
        self.rules = rules

    def use(self, source: TokenizerSource | None, tokenizer: ChatTokenizer | None) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.is_wrong = False
        self.settled.set()


class TokenSources:
    """Decides whether an API may be tokenized locally, and reports when its source of token ids changes.

    Each switch is counted, logged and shown in the `tokenizer` check once, rather than for every request.
    """

    def __init__(self, state: TokenizerState, metrics: Metrics, checks: Checks) -> None:
        self._state = state
        self._metrics = metrics
        self._checks = checks
        self.mismatched_apis: set[str] = set()  # The verifier lists the APIs whose local ids differ from an engine's.
        # The key is an API's name and whether the request is a chat, since one API may take both chats and texts.
        self._in_use: dict[tuple[str, bool], TokenSource] = {}

    def tokenizer_for(self, api: Api, query: Query) -> ChatTokenizer | None:
        """The local tokenizer, or None if it must not be used for this request."""
        return None if self._why_not_local(api.name, query.is_chat) else self._state.tokenizer

    def record(self, api_name: str, is_chat: bool, source: TokenSource, why_not_remote: str | None = None) -> None:
        """Note the source that a request used, and report it if it differs from the last one."""
        if source == self._in_use.get((api_name, is_chat), "local"):
            return
        why_not_local = self._why_not_local(api_name, is_chat)
        if source != "local" and not why_not_local:
            return  # Local tokenizing became possible while this request was waiting for an engine.
        self._in_use[api_name, is_chat] = source
        cause = " ".join(filter(None, [why_not_local, why_not_remote]))
        self._metrics.switches.labels(source).inc()
        log.info("token source switched", api=api_name, to=source, cause=cause or "Local ids are available again.")
        detail = None if source == "local" else f"{cause} Meanwhile {_EFFECT_OF_SOURCE[source]}."
        self._checks.report("tokenizer", detail, api_name, hint=source == "engine")

    def refresh(self) -> None:
        """Switch back to local wherever that is possible again, so that the check clears even if no request comes."""
        for api_name, is_chat in list(self._in_use):
            if not self._why_not_local(api_name, is_chat):
                self.record(api_name, is_chat, "local")

    def _why_not_local(self, api_name: str, is_chat: bool) -> str | None:
        tokenizer = self._state.tokenizer
        if tokenizer is None:
            return self._state.unavailable_reason
        if api_name in self.mismatched_apis:
            return "Our token ids differ from the engine's."
        if is_chat and self._state.rules.ignores_template(tokenizer.model_type):
            return f"The engines build the chat prompts of {tokenizer.name} without its chat template."
        if is_chat and not tokenizer.has_template:
            return f"{tokenizer.name} has no chat template; if the engines use one, give it with --chat-template."
        return None
