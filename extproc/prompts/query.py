"""A request in one of the two shapes that all APIs reduce to, and the ways to get its ids without an engine."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from extproc.prompts import limits, media
from extproc.prompts.chat import Json
from extproc.prompts.encoder import Encoder
from extproc.prompts.errors import invalid
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.types import Prompt, Tokens, TokenSource


@dataclass(slots=True)
class Query:
    options: Json  # Under the names of the completions and chat APIs. A chat's messages are here too.
    texts: Sequence[str] = ()
    ids: Sequence[Tokens] = ()
    items: Sequence[tuple[int, str]] = ()  # Media outside any message: a position among the ids, and a digest.

    @classmethod
    def of_prompts(cls, options: Json, given: Any, items: Sequence[tuple[int, str]] = ()) -> Self:
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int | float) else given
        if not isinstance(prompts, list):
            raise invalid("the prompt is not a text, token ids or a list of them")
        if len(prompts) > limits.PROMPTS or len(prompts) * len(items) > limits.MEDIA_ITEMS:
            raise limits.too_large("prompts or media items")
        if all(isinstance(each, str) and each for each in prompts):
            if sum(map(len, prompts)) > limits.CHARACTERS:
                raise limits.too_large("characters")
            return cls(options, texts=prompts, items=items)
        return cls(options, ids=list(map(as_ids, prompts)), items=items)

    @classmethod
    def of_chat(cls, body: Json) -> Self:
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if ids and not body.get("echo") and not (body.get("messages") and cls(body).has_media()):
            return cls(body | {"truncate_prompt_tokens": None}, ids=[as_ids(ids)])
        if not body["messages"] or not isinstance(body["messages"], list):
            raise invalid("there are no messages")
        return cls(body)

    def __post_init__(self) -> None:
        for name in map(self.options.get, ("model", "cache_salt")):
            if name is not None and not (isinstance(name, str) and len(name) <= limits.NAME_CHARACTERS):
                raise invalid("the model or the cache salt is not a short text")

    @property
    def is_chat(self) -> bool:
        return not (self.texts or self.ids)

    def has_media(self) -> bool:
        contents = (message.get("content") for message in self.options["messages"]) if self.is_chat else ()
        count = sum(media.is_media(part) for each in contents if isinstance(each, list) for part in each)
        if count > limits.MEDIA_ITEMS:
            raise limits.too_large("media items")
        return bool(self.items or count)

    def prompt(self, source: TokenSource, sequences: Sequence[Tokens], exact: bool = True) -> Prompt:
        options = self.options
        # The engine computes the whole prompt again when it must report on each of its tokens.
        echoed = options.get("echo") and (self.is_chat or options.get("logprobs") is not None)
        reads_cache = not echoed and options.get("prompt_logprobs") is None
        if (length := max(sum(map(len, sequences)), 1)) > limits.TOKENS:
            raise limits.too_large("tokens")
        output = options.get("max_completion_tokens") or options.get("max_tokens")
        model, salt = options.get("model"), options.get("cache_salt") or None
        return Prompt(
            source,
            sequences,
            length,
            model,
            salt,
            reads_cache,
            exact,
            output if type(output) is int and output < limits.TOKENS else 0,
        )

    def given(self, context: int | None) -> Prompt:
        return self.prompt(
            "given", [self._with_items(self.truncated(ids, context)) for ids in self.ids], not self.items
        )

    def tokenized(self, model: ChatTokenizer, context: int | None) -> Prompt:
        has_media, texts = self.has_media(), self.texts or [model.chat_text(self.options)]
        encoded = (self._encoded(model.encoder, text, has_media) for text in texts)
        sequences = limits.collect(self._finished(model.encoder, ids, context) for ids in encoded)
        return self.prompt("local", sequences, not has_media)

    def approximated(self) -> Prompt:
        """Four bytes for a token. A conversation's next turn begins with the same bytes, and that is all we need."""
        texts = self.texts or [self._transcript()]
        raws = [text.encode("utf-8", "surrogatepass") for text in texts]
        sequences = [self._with_items(np.frombuffer(raw, np.uint32, len(raw) // 4)) for raw in raws]
        return self.prompt("approximate", sequences, exact=False)

    def truncated(self, ids: Tokens, context: int | None, reserved: int = 0) -> Tokens:
        options = self.options
        limit = options.get("truncate_prompt_tokens")
        if limit is not None and (limit := int(limit)) < 0:
            # One token is left for any output that is asked for. To a completion, null means the default amount.
            output = options.get("max_completion_tokens") or options.get("max_tokens", 0)
            limit = context and context - (bool(output) if self.is_chat else output != 0)
        if limit is None or len(ids) <= (limit := max(limit - reserved, 0)):
            return ids
        return ids[:limit] if options.get("truncation_side") == "right" else ids[len(ids) - limit :]

    def _encoded(self, encoder: Encoder, text: str, has_media: bool) -> Tokens:
        salt = self.options.get("cache_salt")
        if not (has_media and self.is_chat):
            return encoder.encode(text, salt)
        # A template that drops the items must not make different ones look equal.
        pieces = (text if media.MARK in text else media.marked(self.options["messages"]) + text).split(media.MARK)
        return np.concatenate(
            limits.collect(media.stand_in(p) if n % 2 else encoder.encode(p, salt) for n, p in enumerate(pieces))
        )

    def _finished(self, encoder: Encoder, ids: Tokens, context: int | None) -> Tokens:
        special = self.options.get("add_special_tokens", not self.is_chat)
        if special and (added := len(encoder.before) + len(encoder.after)):
            # The tokenizer truncates around its special tokens. Given a side, the engine truncates afterwards.
            if self.options.get("truncation_side") is None:
                ids = self.truncated(ids, context, added)
            ids = np.concatenate([encoder.before, ids, encoder.after])
        return self._with_items(self.truncated(ids, context))

    def _with_items(self, ids: Tokens) -> Tokens:
        for position, digest in sorted(self.items, reverse=True):
            ids = np.insert(ids, position, media.stand_in(digest)[:16])  # The given ids already have its length.
        return ids

    def _transcript(self) -> str:
        options = self.options
        lines = [json.dumps([options.get(key) for key in ("tools", "documents", "chat_template_kwargs")])]
        for message in options["messages"]:
            content = message.get("content")
            parts = [content] if isinstance(content, str) else content or []
            texts = [
                p if isinstance(p, str) else media.digest(p) if media.is_media(p) else p.get("text") or ""
                for p in parts
            ]
            lines += [message["role"], *texts, json.dumps(message.get("tool_calls"))]
        return "\n".join(lines)


def as_ids(values: Any) -> Tokens:
    if not isinstance(values, list) or not values:
        raise invalid("a prompt is empty, or texts and token ids are mixed")
    try:
        ids = np.frombuffer(array("I", values), np.uint32)
    except TypeError:  # An engine's validation also takes 12.0 and "12".
        ids = np.frombuffer(array("I", map(_whole, values)), np.uint32)
    if ids.max() >= media.FIRST_STAND_IN:
        raise invalid("a token id is out of range")
    return ids


def _whole(value: Any) -> int:
    if not (number := float(value)).is_integer():
        raise ValueError("a token id is not a whole number")
    return int(number)
