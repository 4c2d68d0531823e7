"""`Query`, the form to which every API's request is converted, and the ways to get its ids without an engine."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from extproc.engine_rules import VLLM, EngineRules
from extproc.prompts import media
from extproc.prompts.chat import Json
from extproc.prompts.encoder import Encoder, collect_within_limit
from extproc.prompts.errors import (
    MAX_CHARACTERS,
    MAX_MEDIA_ITEMS,
    MAX_NAME_CHARACTERS,
    MAX_PROMPTS,
    MAX_TOKENS,
    invalid,
    too_large,
)
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.types import Prompt, Tokens, TokenSource

# Where a request gives token ids, they already include an item's tokens. A short placeholder is enough to change the
# block keys from there on, and it hardly changes the length.
_SHORT_PLACEHOLDER_TOKENS = 16


@dataclass(slots=True)
class Query:
    """A completion, which has `texts` or `ids` with an entry for each prompt of its batch, or else a chat.

    `given`, `tokenized` and `approximated` each make a `Prompt` from one source of token ids. Their `context` is the
    engines' maximum context length, if it is known.
    """

    options: Json  # The request's fields, named as in the completions and chat APIs. A chat's messages are here too.
    texts: Sequence[str] = ()
    ids: Sequence[Tokens] = ()
    media_items: Sequence[tuple[int, str]] = ()  # The token position and digest of each item that is not in a message.
    known_media: Sequence[tuple[int, str]] = ()  # The same with the engine's hash, where the request gives it.
    rules: EngineRules = VLLM

    @classmethod
    def of_prompts(cls, options: Json, given: Any, media_items: Sequence[tuple[int, str]] = ()) -> Self:
        """`given` is a text, a list of token ids, or a batch of either."""
        is_single = isinstance(given, str) or isinstance(given[0], int | float)
        prompts = [given] if is_single else given
        if not isinstance(prompts, list):
            raise invalid("the prompt is not a text, token ids or a list of them")
        if len(prompts) > MAX_PROMPTS or len(prompts) * len(media_items) > MAX_MEDIA_ITEMS:
            raise too_large("prompts or media items")
        if all(isinstance(each, str) and each for each in prompts):
            if sum(map(len, prompts)) > MAX_CHARACTERS:
                raise too_large("characters")
            return cls(options, texts=prompts, media_items=media_items)
        return cls(options, ids=[as_ids(each) for each in prompts], media_items=media_items)

    @classmethod
    def of_chat(cls, body: Json) -> Self:
        # With disaggregated prefill, a request may carry the ids that the prefill engine computed. vLLM then uses
        # them, untruncated, unless it needs the messages for an echo or for their media.
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if ids and not body.get("echo"):
            has_media = body.get("messages") and cls(body).has_media()
            if not has_media:
                return cls(body | {"truncate_prompt_tokens": None}, ids=[as_ids(ids)])
        if not body["messages"] or not isinstance(body["messages"], list):
            raise invalid("there are no messages")
        return cls(body)

    def __post_init__(self) -> None:
        for field in ("model", "cache_salt"):
            value = self.options.get(field)
            if value is not None and not (isinstance(value, str) and len(value) <= MAX_NAME_CHARACTERS):
                raise invalid("the model or the cache salt is not a short text")

    @property
    def is_chat(self) -> bool:
        return not (self.texts or self.ids)

    def has_media(self) -> bool:
        """Raises TokenizeError if there are too many items."""
        return bool(self.media_items or self.media_parts())

    def media_parts(self) -> list[Json]:
        """The content parts of a chat that are media items. Raises TokenizeError if there are too many."""
        parts: list[Json] = []
        if self.is_chat:
            for message in self.options["messages"]:
                content = message.get("content")
                if isinstance(content, list):
                    parts += filter(media.is_media, content)
        if len(parts) > MAX_MEDIA_ITEMS:
            raise too_large("media items")
        return parts

    def media_keys(self) -> list[str]:
        """For each of `media_parts`, a digest of it and of the options that change its tokens or who may share it."""
        options = [self.options.get(name) for name in ("model", "cache_salt", "mm_processor_kwargs", "media_io_kwargs")]
        return [media.digest([media.digest(part), options]) for part in self.media_parts()]

    def unexpanded(self, tokenizer: ChatTokenizer) -> Tokens:
        """The ids of a chat with one placeholder token for each media item, as the engine has them at first."""
        text = tokenizer.chat_text(self.options, self.rules, as_engine=True)
        salt = self.options.get("cache_salt")
        encoder = tokenizer.encoder
        # A template that takes plain text leaves our markers there, because only the engine knows its placeholder.
        placeholder = np.array([media.FIRST_PLACEHOLDER_ID], np.uint32)
        pieces = (
            placeholder if n % 2 else encoder.encode(piece, salt) for n, piece in enumerate(text.split(media.MARKER))
        )
        ids = collect_within_limit(pieces)
        return np.concatenate(
            [encoder.special_before, *ids, encoder.special_after] if self.options.get("add_special_tokens") else ids
        )

    def given(self, context: int | None) -> Prompt:
        """Use the token ids that the request itself gives."""
        sequences = [self._insert_media(self._truncate(ids, context)) for ids in self.ids]
        prompt = self.prompt("given", sequences, exact=not self.media_items)
        prompt.media = [(position, name) for position, name in self.known_media if 0 <= position < len(sequences[0])]
        return prompt

    def tokenized(self, tokenizer: ChatTokenizer, context: int | None) -> Prompt:
        """Tokenize the texts, or the rendered chat, in this process."""
        has_media = self.has_media()
        texts = self.texts or [tokenizer.chat_text(self.options, self.rules)]
        sequences = collect_within_limit(self._encode(tokenizer.encoder, text, has_media, context) for text in texts)
        return self.prompt("local", sequences, exact=not has_media)

    def approximated(self) -> Prompt:
        """Treat every four bytes of text as a token.

        These ids match no KV event. They serve routing history, since a conversation's next turn starts with the same
        bytes.
        """
        sequences = []
        for text in self.texts or [self._transcript()]:
            raw = text.encode("utf-8", "surrogatepass")
            ids = np.frombuffer(raw, np.uint32, len(raw) // 4)
            sequences.append(self._insert_media(ids))
        return self.prompt("approximate", sequences, exact=False)

    def prompt(self, source: TokenSource, sequences: Sequence[Tokens], exact: bool = True) -> Prompt:
        """Combine token ids from any source with the request's fields that matter for routing."""
        options = self.options
        length = max(sum(map(len, sequences)), 1)
        if length > MAX_TOKENS:
            raise too_large("tokens")
        # The engine skips its prefix cache when it must return logprobs for the prompt's tokens.
        echoes_logprobs = options.get("echo") and (self.is_chat or options.get("logprobs") is not None)
        reads_cache = not echoes_logprobs and options.get("prompt_logprobs") is None
        max_output = _output_limit(options.get("max_completion_tokens") or options.get("max_tokens") or 0)
        model = options.get("model")
        salt = options.get("cache_salt") or None
        prompt = Prompt(source, sequences, length, model, salt, reads_cache, exact, max_output)
        if "lora_path" in options or "extra_key" in options:
            prompt.lora_path = _short_text(options.get("lora_path"))
            prompt.extra_key = _short_text(options.get("extra_key"))
        return prompt

    def _encode(self, encoder: Encoder, text: str, has_media: bool, context: int | None) -> Tokens:
        """The final ids of one prompt, with special tokens, truncation and media placeholders."""
        salt = self.options.get("cache_salt")
        if has_media and self.is_chat:
            ids = np.concatenate(collect_within_limit(self._encode_around_media(encoder, text, salt)))
        else:
            ids = encoder.encode(text, salt)

        special_tokens = len(encoder.special_before) + len(encoder.special_after)
        if special_tokens and self.options.get("add_special_tokens", not self.is_chat):
            # By default the engine lets its tokenizer truncate, which keeps the special tokens. If the request names
            # a side, the engine truncates afterwards instead, and may cut them off.
            if self.options.get("truncation_side") is None:
                ids = self._truncate(ids, context, reserved=special_tokens)
            ids = np.concatenate([encoder.special_before, ids, encoder.special_after])
        return self._insert_media(self._truncate(ids, context))

    def _encode_around_media(self, encoder: Encoder, text: str, salt: str | None) -> Iterator[Tokens]:
        if media.MARKER not in text:
            # The template dropped the items. Requests with different items must still get different ids.
            text = media.placeholder_text(self.options["messages"]) + text
        # Markers come in pairs around a digest, so the pieces alternate between text and digests.
        for number, piece in enumerate(text.split(media.MARKER)):
            yield media.placeholder_ids(piece) if number % 2 else encoder.encode(piece, salt)

    def _truncate(self, ids: Tokens, context: int | None, reserved: int = 0) -> Tokens:
        """Apply `truncate_prompt_tokens`, leaving room for `reserved` more tokens."""
        limit = self._truncation_limit(context)
        if limit is None:
            return ids
        limit = max(limit - reserved, 0)
        if len(ids) <= limit:
            return ids
        if self.options.get("truncation_side") == "right":
            return ids[:limit]
        return ids[len(ids) - limit :]

    def _truncation_limit(self, context: int | None) -> int | None:
        requested = self.options.get("truncate_prompt_tokens")
        if requested is None:
            return None
        if int(requested) >= 0:
            return int(requested)
        # A negative limit means the context length, less one token if the request asks for any output.
        if not context:
            return context
        max_output = self.options.get("max_completion_tokens") or self.options.get("max_tokens", 0)
        # In a completion, a `max_tokens` of null asks for the default amount.
        asks_for_output = bool(max_output) if self.is_chat else max_output != 0
        return context - 1 if asks_for_output else context

    def _insert_media(self, ids: Tokens) -> Tokens:
        # Inserting from the end keeps the earlier positions valid.
        for position, digest in sorted(self.media_items, reverse=True):
            ids = np.insert(ids, position, media.placeholder_ids(digest)[:_SHORT_PLACEHOLDER_TOKENS])
        return ids

    def _transcript(self) -> str:
        """A chat as text, made without a template. Adding a message only appends to it."""
        lines = [json.dumps([self.options.get(key) for key in ("tools", "documents", "chat_template_kwargs")])]
        for message in self.options["messages"]:
            content = message.get("content")
            parts = [content] if isinstance(content, str) else content or []
            lines.append(message["role"])
            lines.extend(map(_transcript_line, parts))
            lines.append(json.dumps(message.get("tool_calls")))
        return "\n".join(lines)


def _output_limit(value: Any) -> int:
    """The engines also accept 50.0 and "50". A value that is no usable limit counts as none, which is 0."""
    try:
        limit = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return 0
    return limit if 0 <= limit < MAX_TOKENS else 0


def _short_text(value: Any) -> str | None:
    """A batch may give one value for each prompt. We use the first for all of them."""
    text = value[0] if isinstance(value, list) and value else value
    return text[:MAX_NAME_CHARACTERS] or None if isinstance(text, str) else None


def _transcript_line(content_part: str | Json) -> str:
    if isinstance(content_part, str):
        return content_part
    if media.is_media(content_part):
        return media.digest(content_part)
    return content_part.get("text") or ""


def as_ids(values: Any) -> Tokens:
    """Convert a JSON list of token ids to an array."""
    if not isinstance(values, list) or not values:
        raise invalid("a prompt is empty, or texts and token ids are mixed")
    try:
        ids = np.frombuffer(array("I", values), np.uint32)
    except TypeError:
        # An engine's validation also accepts 12.0 and "12".
        ids = np.frombuffer(array("I", map(_whole_number, values)), np.uint32)
    if ids.max() >= media.FIRST_PLACEHOLDER_ID:
        raise invalid("a token id is out of range")
    return ids


def _whole_number(value: Any) -> int:
    number = float(value)
    if not number.is_integer():
        raise ValueError("a token id is not a whole number")
    return int(number)
