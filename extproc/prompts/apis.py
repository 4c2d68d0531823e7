"""The HTTP APIs whose prompts we can read.

Engines reduce every API to one of two shapes, a completion or a chat, and so do we. To add an API, write a function
that converts its body with `Query.of_prompts` or `Query.of_chat`, and add a row to `_APIS` at the end of this file.
The function may index the body freely, because `Api.read` reports a missing or mistyped field as an invalid body.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from extproc.engine_rules import VLLM, EngineRules
from extproc.prompts import anthropic, media, responses
from extproc.prompts.chat import Json
from extproc.prompts.errors import MAX_JSON_VALUES, MAX_MEDIA_ITEMS, invalid, too_large
from extproc.prompts.query import Query
from extproc.prompts.tokenizer import ChatTokenizer

# Engines validate requests with pydantic, which accepts a boolean that is written as a string.
_BOOLEAN_FIELDS = ("add_generation_prompt", "continue_final_message", "add_special_tokens", "echo")
_TRUE_STRINGS = ("1", "on", "t", "true", "y", "yes")
_MAX_BYTES_WITH_RAW_SURROGATES = 2**17

_SUFFIX_BY_FIELD = {
    "prompt": "/completions",
    "input": "/embeddings",
    "messages": "/embeddings",
    "token_ids": "/inference/v1/generate",
    "input_ids": "/generate",
    "text": "/generate",
}
_LIST_OF_TEXTS_OR_IDS = re.compile(rb'\[\s*["\[\d]')
# This decoder only finds where these fields are, which is many times faster than parsing a large body.
_FIELDS_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(
    msgspec.defstruct(
        "Fields",
        [(name, msgspec.Raw, msgspec.Raw()) for name in (*_SUFFIX_BY_FIELD, "system", "encoding_format", "dimensions")],
    )
)


@dataclass(frozen=True, slots=True)
class Api:
    """One API, and how to convert its request bodies."""

    name: str
    render_path: str | None  # The vLLM route that tokenizes a body of this API unchanged, if there is one.
    convert: Callable[[Json, ChatTokenizer | None], Query]

    def read(self, body: Json, tokenizer: ChatTokenizer | None, rules: EngineRules = VLLM) -> Query:
        """Convert a parsed body. Raises TokenizeError."""
        with well_formed():
            query = self.convert(_coerce_booleans(body), tokenizer)
        query.rules = rules
        return query


def find_api(path: str) -> Api | None:
    """Match by suffix, since a gateway may mount the API under a prefix of its own."""
    path = path.partition("?")[0].rstrip("/")
    for suffix, api in _APIS.items():
        if path.endswith(suffix):
            return api
    return None


def infer_api(raw: bytes, headers: Mapping[str, str]) -> Api | None:
    """Tell the API from the body's fields, for a gateway that sends no path."""
    try:
        fields = _FIELDS_DECODER.decode(raw)
    except (ValueError, RecursionError):
        return None
    names = {name for name in fields.__struct_fields__ if getattr(fields, name)}
    is_embedding = bool(names & {"encoding_format", "dimensions"})
    if "messages" in names and not is_embedding:
        return _APIS["/messages" if "system" in names or "anthropic-version" in headers else "/chat/completions"]
    if "input" in names and not is_embedding and not _LIST_OF_TEXTS_OR_IDS.match(fields.input):
        return _APIS["/responses"]
    for name, suffix in _SUFFIX_BY_FIELD.items():
        if name in names:
            return _APIS[suffix]
    return None


def read_features(features: Json) -> dict[str, list[tuple[str, int, int]]]:
    """For each modality in vLLM's `features`, the hash, offset and length of each item. Call this in `well_formed`."""
    items = {}
    for modality, placeholders in (features.get("mm_placeholders") or {}).items():
        if len(placeholders) > MAX_MEDIA_ITEMS:
            raise too_large("media items")
        pairs = zip(features["mm_hashes"][modality], placeholders, strict=True)
        items[modality] = [(str(mm_hash), int(each["offset"]), int(each.get("length", 1))) for mm_hash, each in pairs]
    return items


def parse(raw: bytes | str) -> Json:
    """Parse any JSON object that an engine would accept. Raises TokenizeError."""
    if isinstance(raw, bytes) and _has_too_many_values(raw):
        raise too_large("JSON values")
    try:
        body = _decode(raw)
    except (ValueError, RecursionError) as error:
        raise invalid("the body is not JSON") from error
    if not isinstance(body, dict):
        raise invalid("the body is not a JSON object")
    return body


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """Report the errors that come from indexing a malformed body as TokenizeError.

    A body can be malformed in too many ways to check for each one on every request.
    """
    try:
        yield
    except (TypeError, LookupError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise invalid(f"the body does not have the shape of this API ({type(error).__name__})") from error


def _has_too_many_values(raw: bytes) -> bool:
    """Every JSON value follows a comma or an opening bracket, so counting those bounds the values without parsing."""
    return len(raw) > MAX_JSON_VALUES and sum(map(raw.count, b",[{")) > MAX_JSON_VALUES


def _decode(raw: bytes | str) -> Any:
    try:
        return msgspec.json.decode(raw)
    except ValueError:
        # Engines use the standard library's parser, which also accepts a BOM, UTF-16, NaN and lone surrogates.
        # It handles unescaped surrogates one at a time, which would hold the GIL for seconds in a large body.
        # Decoding a large body strictly first rejects them.
        if isinstance(raw, bytes) and len(raw) > _MAX_BYTES_WITH_RAW_SURROGATES:
            raw = raw.decode(json.detect_encoding(raw))
        return json.loads(raw)


def _coerce_booleans(body: Json) -> Json:
    coerced = {name: body[name].lower() in _TRUE_STRINGS for name in _BOOLEAN_FIELDS if isinstance(body.get(name), str)}
    return body | coerced if coerced else body


def _chat(body: Json, _: ChatTokenizer | None) -> Query:
    return Query.of_chat(body)


def _completions(body: Json, _: ChatTokenizer | None) -> Query:
    if embeddings := body.get("prompt_embeds"):
        # Embeddings have no token ids, so they are treated as one media item before a dummy token.
        return Query.of_prompts(body, [0], media_items=[(0, media.digest(embeddings))])
    return Query.of_prompts({"max_tokens": 16} | body, body["prompt"])


def _responses(body: Json, _: ChatTokenizer | None) -> Query:
    return Query.of_chat(responses.as_chat(body))


def _messages(body: Json, tokenizer: ChatTokenizer | None) -> Query:
    return Query.of_chat(anthropic.as_chat(body, tokenizer))


def _embeddings(body: Json, _: ChatTokenizer | None) -> Query:
    if "messages" in body:
        return Query.of_chat({"add_generation_prompt": False} | body)
    return Query.of_prompts(body, body["input"])


def _vllm_generate(body: Json, _: ChatTokenizer | None) -> Query:
    features = body.get("features") or {}
    media_items = []
    if content_parts := body.get("content_parts"):
        media_items.append((0, media.digest(content_parts)))
    options = {"model": body.get("model"), "cache_salt": body.get("cache_salt")}
    query = Query.of_prompts(options, body["token_ids"], media_items)
    query.known_media = [
        (offset, mm_hash) for items in read_features(features).values() for mm_hash, offset, _ in items
    ]
    return query


def _sglang_generate(body: Json, _: ChatTokenizer | None) -> Query:
    # The body does not say where in the prompt an item goes. Placing it first means that we predict no false hits.
    media_items = [(0, media.digest(body[key])) for key in ("image_data", "video_data", "audio_data") if body.get(key)]
    options = {name: body.get(name) for name in ("lora_path", "cache_salt", "extra_key")} | {
        "model": body.get("lora_path")
    }
    # A batch may give one value for each prompt. We use the first for all of them.
    options = {key: value[0] if isinstance(value, list) else value for key, value in options.items()}
    return Query.of_prompts(options, body.get("input_ids") or body["text"], media_items)


# The keys are path suffixes. The first match wins, so a suffix must come before any shorter one that it ends with.
_APIS = {
    "/chat/completions": Api("chat", "/v1/chat/completions/render", _chat),
    "/completions": Api("completions", "/v1/completions/render", _completions),
    "/responses": Api("responses", "/v1/responses/render", _responses),
    "/messages": Api("messages", "/v1/messages/render", _messages),
    "/embeddings": Api("embeddings", None, _embeddings),
    "/inference/v1/generate": Api("generate", None, _vllm_generate),
    "/generate": Api("generate", None, _sglang_generate),
}
