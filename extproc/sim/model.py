"""A model without its weights: the real tokenizer and chat template, and made-up answers.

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

# transformers loads these model types with its generic tokenizer class, whichever class their files declare.
GENERIC_MODEL_TYPES = {"granitemoehybrid", "olmo2"}


class Model:
    """Turns request bodies into token ids as vLLM does, and answers each prompt with random words."""

    def __init__(self, name: str) -> None:
        tokenizer_json = _read(name, "tokenizer.json")
        if tokenizer_json is None:
            raise FileNotFoundError(f"{name} has no tokenizer.json")
        settings = json.loads(_read(name, "tokenizer_config.json") or "{}")
        self._tokenizer = _build_tokenizer(name, tokenizer_json, settings)
        self._templates = _chat_templates(name, settings)
        self._special_tokens = _special_tokens(settings)
        self.vocab_size: int = self._tokenizer.get_vocab_size()

        # Answers are made of words that are one token each. A client that sends an answer back in its next turn then
        # produces the ids that were generated, and hits their blocks. Letters serve if no word is a single token.
        self.answer_texts = self._single_tokens([f" {word}" for word in WORDS])
        if not self.answer_texts:
            self.answer_texts = self._single_tokens(list(string.ascii_lowercase))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def token_id(self, text: str) -> int:
        ids = self.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            raise ValueError(f"{text!r} is not a single token of this model.")
        return ids[0]

    def token_strings(self, ids: list[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token) for token in ids]

    def answer(self, prompt: list[int], length: int) -> list[int]:
        """Return random output tokens, which are always the same for the same prompt."""
        return random.Random(repr(prompt)).choices(list(self.answer_texts), k=length)

    def chat_ids(self, body: Json, template: str | None, max_len: int, image_token: str | None = None) -> list[int]:
        """Tokenize a chat request. A `template` overrides the model's own. Each image becomes one `image_token`."""
        if not template and body.get("tools"):
            template = self._templates.get("tool_use")
        if not template:
            template = self._templates.get("default")
        if not template:
            raise ValueError("This model has no chat template.")
        text = render_chat(template, body, self._special_tokens, image_token)
        return self._text_ids(text, body, body.get("add_special_tokens", False), max_len)

    def completion_ids(self, body: Json, max_len: int) -> list[list[int]]:
        """Tokenize each prompt of a completion request."""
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

    def _text_ids(self, text: str, body: Json, add_special_tokens: bool, max_len: int) -> list[int]:
        ids = self.encode(text, add_special_tokens)
        if body.get("truncate_prompt_tokens") is None:
            return ids
        # A tokenizer truncates the text before it adds special tokens, so the special tokens at both ends are kept.
        text_ids = self.encode(text, add_special_tokens=False)
        special_count = len(ids) - len(text_ids)
        start = next(at for at in range(special_count + 1) if ids[at : at + len(text_ids)] == text_ids)
        end = start + len(text_ids)
        return ids[:start] + _truncate(text_ids, body, max_len, special_count) + ids[end:]

    def _single_tokens(self, texts: list[str]) -> dict[int, str]:
        """Return the texts that are one token each, by token id."""
        by_id = {}
        for text in texts:
            ids = self.encode(text, add_special_tokens=False)
            if len(ids) == 1:
                by_id[ids[0]] = text
        return by_id


def load_model(name: str) -> Model:
    """Return a model that the whole process shares. A model in a folder is loaded again if its files change."""
    modified_times = sorted(file.stat().st_mtime_ns for file in Path(name).glob("*.j*"))  # JSON and Jinja files.
    return _load_cached(name, tuple(modified_times))


@functools.lru_cache(maxsize=16)
def _load_cached(name: str, _modified_times: tuple[int, ...]) -> Model:
    return Model(name)


def _build_tokenizer(name: str, tokenizer_json: str, settings: Json) -> Any:
    spec = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
    if settings.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        model_type = json.loads(_read(name, "config.json") or "{}").get("model_type")
        if model_type not in GENERIC_MODEL_TYPES:
            # transformers' GPT-2 class keeps the file's vocabulary, but builds its own pre-tokenizer.
            spec["pre_tokenizer"] = BYTE_LEVEL | {"add_prefix_space": settings.get("add_prefix_space", False)}
    tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
    # The benchmarks also run this module on vLLM's release of tokenizers, which has no `compile`.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _chat_templates(name: str, settings: Json) -> dict[str, str | None]:
    """Return a model's chat templates by name. Most models have only the one named "default"."""
    found = _read(name, "chat_template.jinja") or settings.get("chat_template")
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found}


def _special_tokens(settings: Json) -> dict[str, str]:
    """Return the texts of `bos_token`, `eos_token` and the like, which templates use as variables."""
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _read(model: str, filename: str) -> str | None:
    try:
        path = Path(model, filename) if Path(model).is_dir() else Path(hf_hub_download(model, filename))
        return path.read_text(encoding="utf-8")
    except (FileNotFoundError, EntryNotFoundError):
        return None


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _truncate(ids: list[int], body: Json, max_len: int, special_count: int = 0) -> list[int]:
    """Apply `truncate_prompt_tokens`, leaving room for the special tokens that will be added."""
    limit = body.get("truncate_prompt_tokens")
    if limit is None:
        return ids
    if limit == -1:  # This asks for the longest prompt that leaves room for one output token.
        limit = max_len - 1
    keep = max(limit - special_count, 0)
    if body.get("truncation_side") == "right":
        return ids[:keep]
    return ids[max(len(ids) - keep, 0) :]
