"""The APIs that we read. Each is reduced to one of two shapes, as engines do: a completion, or a chat."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from extproc.prompts import anthropic, limits, media, responses
from extproc.prompts.chat import Json
from extproc.prompts.errors import invalid
from extproc.prompts.query import Query
from extproc.prompts.tokenizer import ChatTokenizer

# An engine's validation takes a boolean that is written as text.
_BOOLEANS = ("add_generation_prompt", "continue_final_message", "add_special_tokens", "echo")
_TRUE = ("1", "on", "t", "true", "y", "yes")
_LENIENT_BYTES = 2**17


@dataclass(frozen=True, slots=True)
class Api:
    name: str
    render_path: str | None  # Where vLLM tokenizes such a body as it is.
    convert: Callable[[Json, ChatTokenizer | None], Query]

    def read(self, body: Json, model: ChatTokenizer | None) -> Query:
        with well_formed():
            spelled = {name: body[name].lower() in _TRUE for name in _BOOLEANS if isinstance(body.get(name), str)}
            return self.convert(body | spelled if spelled else body, model)


def find_api(path: str) -> Api | None:
    """By suffix, since a gateway may mount the API under a prefix of its own."""
    path = path.partition("?")[0].rstrip("/")
    return next((api for suffix, api in _APIS.items() if path.endswith(suffix)), None)


def parse(raw: bytes | str) -> Json:
    if isinstance(raw, bytes) and len(raw) > limits.JSON_VALUES and sum(map(raw.count, b",[{")) > limits.JSON_VALUES:
        raise limits.too_large("JSON values")
    try:
        try:
            body = msgspec.json.decode(raw)
        except ValueError:
            # Engines use this parser, which also takes a BOM, NaN and lone surrogates. Unescaped, those are not text
            # in any encoding, and letting each one through would hold the GIL for seconds in a large body.
            if isinstance(raw, bytes) and len(raw) > _LENIENT_BYTES:
                raw = raw.decode(json.detect_encoding(raw))
            body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise invalid("the body is not JSON") from error
    if not isinstance(body, dict):
        raise invalid("the body is not a JSON object")
    return body


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """A body has too many ways to be misshapen to test for each one on every request."""
    try:
        yield
    except (TypeError, LookupError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise invalid(f"the body does not have the shape of this API ({type(error).__name__})") from error


def _completions(body: Json, _: ChatTokenizer | None) -> Query:
    if embeddings := body.get("prompt_embeds"):
        return Query.of_prompts(body, [0], items=[(0, media.digest(embeddings))])
    return Query.of_prompts({"max_tokens": 16} | body, body["prompt"])


def _embeddings(body: Json, _: ChatTokenizer | None) -> Query:
    if "messages" in body:
        return Query.of_chat({"add_generation_prompt": False} | body)
    return Query.of_prompts(body, body["input"])


def _vllm_generate(body: Json, _: ChatTokenizer | None) -> Query:
    features = body.get("features") or {}
    items = [
        (place["offset"], media.digest(name))
        for kind, places in (features.get("mm_placeholders") or {}).items()
        for place, name in zip(places, features["mm_hashes"][kind], strict=True)
    ]
    if parts := body.get("content_parts"):
        items.append((0, media.digest(parts)))
    return Query.of_prompts({key: body.get(key) for key in ("model", "cache_salt")}, body["token_ids"], items)


def _sglang_generate(body: Json, _: ChatTokenizer | None) -> Query:
    # The body does not say where an item goes, so nothing before it can be credited.
    items = [(0, media.digest(body[key])) for key in ("image_data", "video_data", "audio_data") if body.get(key)]
    options = {"model": body.get("lora_path"), "cache_salt": body.get("cache_salt") or body.get("extra_key")}
    options = {key: value[0] if isinstance(value, list) else value for key, value in options.items()}
    return Query.of_prompts(options, body.get("input_ids") or body["text"], items)


_APIS = {
    "/chat/completions": Api("chat", "/v1/chat/completions/render", lambda body, _: Query.of_chat(body)),
    "/completions": Api("completions", "/v1/completions/render", _completions),
    "/responses": Api("responses", "/v1/responses/render", lambda body, _: Query.of_chat(responses.as_chat(body))),
    "/messages": Api("messages", "/v1/messages/render", lambda b, model: Query.of_chat(anthropic.as_chat(b, model))),
    "/embeddings": Api("embeddings", None, _embeddings),
    "/inference/v1/generate": Api("generate", None, _vllm_generate),
    "/generate": Api("generate", None, _sglang_generate),
}
