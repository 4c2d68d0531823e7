"""The request shapes that we read, each a function from a parsed body to the token ids of its prompts."""

import json
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from extproc.prompts.chat import Json
from extproc.prompts.errors import TokenizeError, invalid
from extproc.prompts.model import Model
from extproc.values import Prompt, Tokens

MAX_PROMPTS = 1024
_MAX_ID = 2**31 - 1

Api = Callable[[Json, Model | None], Prompt]


def find_api(path: str) -> Api | None:
    """By suffix, since a gateway may mount the API under a prefix of its own."""
    path = path.partition("?")[0].rstrip("/")
    return next((api for suffix, api in _APIS.items() if path.endswith(suffix)), None)


def parse(raw: bytes) -> Json:
    try:
        try:
            body = msgspec.json.decode(raw)
        except ValueError:
            body = json.loads(raw)  # Engines use this parser, which also takes a BOM, NaN and lone surrogates.
    except (ValueError, RecursionError) as error:
        raise invalid("the body is not JSON") from error
    if not isinstance(body, dict):
        raise invalid("the body is not a JSON object")
    return body


def tokenize(api: Api, body: Json, model: Model | None) -> Prompt:
    try:
        return api(body, model)
    except (TypeError, LookupError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        # A body has too many ways to be misshapen to test for each one on every request.
        raise invalid(f"the body does not have the shape of this API ({type(error).__name__})") from error


def _completions(body: Json, model: Model | None) -> Prompt:
    if body.get("prompt_embeds"):
        raise TokenizeError("media", "the prompt is given as embeddings")
    given = body["prompt"]
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if not isinstance(prompts, list) or len(prompts) > MAX_PROMPTS:
        raise invalid(f"the prompt is not a text, token ids or a list of at most {MAX_PROMPTS} of them")
    if isinstance(prompts[0], str):
        return _from_texts(body, _needed(model), prompts, special=True)
    return _from_ids(body, prompts)


def _chat(body: Json, model: Model | None) -> Prompt:
    if ids := (body.get("kv_transfer_params") or {}).get("prompt_token_ids"):
        return _from_ids(body, [ids])
    model = _needed(model)
    return _from_texts(body, model, [model.chat_text(body)], special=False)


def _needed(model: Model | None) -> Model:
    if model is None:
        raise TokenizeError("no-tokenizer", "no tokenizer is loaded")
    return model


def _from_ids(body: Json, lists: list[Any]) -> Prompt:
    if not all(isinstance(ids, list) and ids for ids in lists):
        raise invalid("a prompt is empty, or texts and token ids are mixed")
    sequences = [np.frombuffer(array("I", ids), np.uint32) for ids in lists]
    if any(ids.max() > _MAX_ID for ids in sequences):
        raise invalid("a token id is out of range")
    return _prompt(body, True, [_truncated(ids, body) for ids in sequences])


def _from_texts(body: Json, model: Model, texts: list[Any], special: bool) -> Prompt:
    if not all(isinstance(text, str) and text for text in texts):
        raise invalid("a prompt is empty, or texts and token ids are mixed")
    encoder = model.encoder
    sequences = [encoder.encode(text, body.get("cache_salt")) for text in texts]
    if body.get("add_special_tokens", special) and (added := len(encoder.before) + len(encoder.after)):
        # The tokenizer truncates around its special tokens. Given a side, the engine truncates afterwards instead.
        if body.get("truncation_side") is None:
            sequences = [_truncated(ids, body, added) for ids in sequences]
        sequences = [np.concatenate([encoder.before, ids, encoder.after]) for ids in sequences]
    return _prompt(body, False, [_truncated(ids, body) for ids in sequences])


def _truncated(ids: Tokens, body: Json, reserved: int = 0) -> Tokens:
    limit = body.get("truncate_prompt_tokens")
    if limit is None or limit < 0 or len(ids) <= (limit := max(limit - reserved, 0)):
        return ids
    return ids[:limit] if body.get("truncation_side") == "right" else ids[len(ids) - limit :]


def _prompt(body: Json, given: bool, sequences: list[Tokens]) -> Prompt:
    model, salt = body.get("model"), body.get("cache_salt")
    if not isinstance(model, str | None) or not isinstance(salt, str | None):
        raise invalid("the model or the cache salt is not text")
    # The engine computes the whole prompt again when it must report on each of its tokens.
    echoed = body.get("echo") and ("messages" in body or body.get("logprobs") is not None)
    scored = echoed or body.get("prompt_logprobs") is not None
    length = max(sum(map(len, sequences)), 1)
    return Prompt("given" if given else "local", sequences, length, model, salt or None, reads_cache=not scored)


_APIS: dict[str, Api] = {"/chat/completions": _chat, "/completions": _completions}
