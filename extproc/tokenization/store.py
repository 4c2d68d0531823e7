"""The tokenizers of one process, which all of its pools and models share."""

import asyncio
import concurrent.futures
import hashlib
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from extproc.prompts.encoder import Encoder
from extproc.prompts.errors import LoadError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.tokenization.files import load_tokenizer


@dataclass(frozen=True, slots=True)
class TokenizerSource:
    """All that decides which tokenizer is loaded. The router sends it to the workers, which load their own copies."""

    name: str  # A folder or a hub repository.
    revision: str | None = None
    chat_template: str | None = None  # Text to use in place of the model's own templates.
    as_written: bool = False  # Whether tokenizer.json is used unchanged, as transformers 4 does.


class TokenizerStore:
    """Holds a tokenizer only for as long as a model uses it. Models with an equal vocabulary share one encoder."""

    def __init__(self, template_kwargs: Mapping[str, Any] | None = None) -> None:
        self._template_kwargs = template_kwargs
        self._tokenizers: WeakValueDictionary[TokenizerSource, ChatTokenizer] = WeakValueDictionary()
        self._encoders: WeakValueDictionary[bytes, Encoder] = WeakValueDictionary()
        self._building = threading.Lock()
        self._loads: dict[TokenizerSource, asyncio.Future[ChatTokenizer]] = {}

    def loaded(self, source: TokenizerSource) -> ChatTokenizer | None:
        return self._tokenizers.get(source)

    async def load(self, source: TokenizerSource) -> ChatTokenizer:
        """Raises LoadError. A load goes on if its caller is cancelled, because another may be waiting for it too."""
        if tokenizer := self.loaded(source):
            return tokenizer
        if source not in self._loads:
            self._loads[source] = self._load_on_daemon_thread(source)
            self._loads[source].add_done_callback(lambda _: self._finish(source))
        return await asyncio.shield(self._loads[source])

    def _finish(self, source: TokenizerSource) -> None:
        load = self._loads.pop(source)
        if not load.exception():
            self._tokenizers[source] = load.result()

    def _load_on_daemon_thread(self, source: TokenizerSource) -> asyncio.Future[ChatTokenizer]:
        """Python waits for an executor's threads at exit, so with one, a hub that never answers would block that."""
        future: concurrent.futures.Future[ChatTokenizer] = concurrent.futures.Future()

        def work() -> None:
            try:
                tokenizer = load_tokenizer(
                    source.name,
                    source.chat_template,
                    self._template_kwargs,
                    revision=source.revision,
                    as_written=source.as_written,
                    build_encoder=self._shared_encoder,
                )
                future.set_result(tokenizer)
            except LoadError as error:
                future.set_exception(error)
            except Exception as error:
                future.set_exception(LoadError(f"loading it raised {error!r}"))

        threading.Thread(target=work, name="load-model", daemon=True).start()
        return asyncio.wrap_future(future)

    def _shared_encoder(self, spec: dict[str, Any]) -> Encoder:
        with self._building:
            digest = hashlib.sha256(json.dumps(spec).encode()).digest()
            encoder = self._encoders.get(digest) or Encoder(spec)
            self._encoders[digest] = encoder
            return encoder
