"""What stands in for a model: its real tokenizer and chat template, and made-up answers.

A request that vLLM would refuse raises ValueError.
"""

import functools
import json
import random
import string
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

from extproc.sim.chat import Json, render_chat
from extproc.sim.demo import BYTE_LEVEL, WORDS

# transformers loads these with its generic class, whichever class their files declare.
GENERIC_MODEL_TYPES = {"granitemoehybrid", "olmo2"}


class Model:
    def __init__(self, name: str) -> None:
        text = _read(name, "tokenizer.json")
        if text is None:
            raise FileNotFoundError(f"{name} has no tokenizer.json")
        spec = json.loads(text) | {"truncation": None, "padding": None}
        settings = json.loads(_read(name, "tokenizer_config.json") or "{}")
        if (
            settings.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast")
            and json.loads(_read(name, "config.json") or "{}").get("model_type") not in GENERIC_MODEL_TYPES
        ):
            # That class keeps the file's vocabulary and builds its own pre-tokenizer.
            spec["pre_tokenizer"] = BYTE_LEVEL | {"add_prefix_space": settings.get("add_prefix_space", False)}
        tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.vocab_size: int = self._tokenizer.get_vocab_size()

        found = _read(name, "chat_template.jinja") or settings.get("chat_template")
        self._templates = {t["name"]: t["template"] for t in found} if isinstance(found, list) else {"default": found}
        self._special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        # Whole words, so that an answer sent back in the next turn encodes to the ids that were generated.
        self.answer_texts = self._single_tokens([f" {word}" for word in WORDS])
        self.answer_texts = self.answer_texts or self._single_tokens(list(string.ascii_lowercase))

    def encode(self, text: str, special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def spell(self, ids: list[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token) for token in ids]

    def answer(self, prompt: list[int], length: int) -> list[int]:
        return random.Random(repr(prompt)).choices(list(self.answer_texts), k=length)

    def chat_ids(self, body: Json, template: str | None, max_len: int) -> list[int]:
        template = template or (body.get("tools") and self._templates.get("tool_use")) or self._templates.get("default")
        if not template:
            raise ValueError("This model has no chat template.")
        text = render_chat(template, body, self._special_tokens)
        return self._text_ids(text, body, body.get("add_special_tokens", False), max_len)

    def completion_ids(self, body: Json, max_len: int) -> list[list[int]]:
        prompt = body.get("prompt")
        if body.get("suffix") is not None:
            raise ValueError("This model does not support `suffix`.")
        if not prompt or not isinstance(prompt, str | list):
            raise ValueError("`prompt` is missing or empty.")
        prompts: list[Any] = [prompt] if isinstance(prompt, str) or _is_ids(prompt) else prompt
        if all(isinstance(text, str) for text in prompts):
            return [self._text_ids(text, body, body.get("add_special_tokens", True), max_len) for text in prompts]
        if all(_is_ids(ids) for ids in prompts):
            return [_truncate(ids, body, max_len) for ids in prompts]
        raise ValueError("`prompt` must be a string, strings, token ids or lists of token ids.")

    def _text_ids(self, text: str, body: Json, special: bool, max_len: int) -> list[int]:
        ids = self.encode(text, special)
        if body.get("truncate_prompt_tokens") is None:
            return ids
        # The tokenizer truncates before it adds special tokens, so those survive.
        bare = self.encode(text, False)
        added = len(ids) - len(bare)
        lead = next(start for start in range(added + 1) if ids[start : start + len(bare)] == bare)
        return ids[:lead] + _truncate(bare, body, max_len, added) + ids[lead + len(bare) :]

    def _single_tokens(self, texts: list[str]) -> dict[int, str]:
        return {ids[0]: text for text in texts if len(ids := self.encode(text, False)) == 1}


def load_model(name: str) -> Model:
    """Loaded once per process, and again if a folder's files change."""
    folder = Path(name)
    return _load(name, tuple(sorted(file.stat().st_mtime_ns for file in folder.glob("*.j*"))))


@functools.lru_cache(maxsize=16)
def _load(name: str, _versions: tuple[int, ...]) -> Model:
    return Model(name)


def _read(model: str, filename: str) -> str | None:
    try:
        path = Path(model, filename) if Path(model).is_dir() else Path(hf_hub_download(model, filename))
        return path.read_text(encoding="utf-8")
    except (FileNotFoundError, EntryNotFoundError):
        return None


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _truncate(ids: list[int], body: Json, max_len: int, added: int = 0) -> list[int]:
    limit = body.get("truncate_prompt_tokens")
    if limit is None:
        return ids
    keep = max((max_len - 1 if limit == -1 else limit) - added, 0)
    return ids[:keep] if body.get("truncation_side") == "right" else ids[max(len(ids) - keep, 0) :]
