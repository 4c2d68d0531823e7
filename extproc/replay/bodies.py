"""Tokenizes the requests of a log, as the picker would."""

from typing import Any

import msgspec

from extproc.prompts import apis
from extproc.prompts.errors import LoadError, TokenizeError
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.replay.formats import BODY_BLOCK_SIZE
from extproc.tokenization.files import load_tokenizer


class BodyReader:
    """Without a tokenizer's name, it loads the one of the first request's model."""

    def __init__(self, tokenizer: str | None) -> None:
        self._name = tokenizer
        self._tokenizer: ChatTokenizer | None = None

    def read(self, body: dict[str, Any], path: str | None) -> tuple[list[tuple[int, list[int]]], int]:
        """Each prompt's length and the ids of its whole blocks, and the limit on the output. Raises ValueError."""
        api = (path and apis.find_api(path)) or apis.infer_api(msgspec.json.encode(body), {})
        if not api:
            raise ValueError("the request has no prompt")
        try:
            query = api.read(body, self._tokenizer)
            with apis.well_formed():
                prompt = query.given(None) if query.ids else query.tokenized(self._load(body.get("model")), None)
        except TokenizeError as error:
            raise ValueError(f"the request cannot be tokenized: {error}") from None
        except LoadError as error:
            raise ValueError(f"{error}; name the model's tokenizer with --tokenizer") from None
        # As in an engine, each model or adapter and each salt has blocks of its own.
        root = (prompt.model, prompt.salt)
        prompts = []
        for ids in prompt.sequences:
            blocks = ids[: len(ids) - len(ids) % BODY_BLOCK_SIZE].reshape(-1, BODY_BLOCK_SIZE)
            prompts.append((len(ids), [hash((root, block.tobytes())) for block in blocks]))
        return prompts, prompt.output

    def _load(self, model: Any) -> ChatTokenizer:
        if not self._tokenizer:
            name = self._name or model
            if not isinstance(name, str):
                raise LoadError("the request names no model")
            self._tokenizer = load_tokenizer(name)
        return self._tokenizer
