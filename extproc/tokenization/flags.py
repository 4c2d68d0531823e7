"""What the flags say about each model's tokenizer and chat template."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from extproc.prompts.errors import HubUnreachableError, LoadError
from extproc.prompts.template import ChatTemplate
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.settings import Settings, SettingsError
from extproc.settings.resources import read_file
from extproc.tokenization.store import TokenizerSource, TokenizerStore
from extproc.types import EngineInfo

_HUB_WAIT_SECONDS = 10.0  # Start-up waits this long for a download, which then goes on in the background.


class TokenizerFlags:
    """A flag for one model wins over the flag for all. Raises SettingsError if a template cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._template = _read_template("--chat-template", settings.chat_template) if settings.chat_template else None
        self._templates = {
            model: _read_template("--model-chat-template", Path(path)) for model, path in settings.model_chat_template
        }
        self._names = dict(settings.model_tokenizer)
        self._checked: list[ChatTokenizer] = []  # The store keeps only what is in use, and no model is known yet.
        self._roots: set[tuple[str | None, frozenset[str]]] = set()

    @property
    def has_several_models(self) -> bool:
        """Whether the engines have reported more than one model, so that --tokenizer may not suit them all."""
        return len(self._roots) > 1

    def note_model(self, info: EngineInfo) -> None:
        if info.root and not self.has_several_models:
            self._roots.add((info.root, info.models))

    def names_its_own(self, info: EngineInfo) -> bool:
        return _value_for(info, self._names) is not None

    def template(self, info: EngineInfo) -> str | None:
        return _value_for(info, self._templates) or self._template

    def source(self, info: EngineInfo) -> TokenizerSource | None:
        """The tokenizer that the flags give this model, if any."""
        if name := _value_for(info, self._names):
            return TokenizerSource(name, None, self.template(info))
        if name := self._settings.tokenizer:
            return TokenizerSource(name, self._settings.tokenizer_revision, self.template(info))
        return None

    async def check(self, store: TokenizerStore) -> None:
        """Load each tokenizer that a flag names. A mistake raises SettingsError, and a hub that is away does not."""
        infos = [EngineInfo(), *(EngineInfo(frozenset([model])) for model in self._names)]
        await asyncio.gather(*(self._check(store, source) for source in map(self.source, infos) if source))

    async def _check(self, store: TokenizerStore, source: TokenizerSource) -> None:
        try:
            async with asyncio.timeout(None if Path(source.name).exists() else _HUB_WAIT_SECONDS):
                self._checked.append(await store.load(source))
        except (HubUnreachableError, TimeoutError):
            pass
        except LoadError as error:
            raise SettingsError(f"cannot use --tokenizer or --chat-template: {error}") from error


def _value_for(info: EngineInfo, by_model: Mapping[str, str]) -> str | None:
    return next((value for model, value in by_model.items() if model == info.root or model in info.models), None)


def _read_template(flag: str, path: Path) -> str:
    text = read_file(flag, path)
    if not text.strip():
        raise SettingsError(f"{flag} {path} is empty")
    try:
        ChatTemplate(text)  # A mistake in it should stop start-up, even if the tokenizer is loaded later.
    except LoadError as error:
        raise SettingsError(f"cannot use {flag} {path}: {error}") from error
    return text
