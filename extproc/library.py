"""The picker's two steps for use in any program, with no server: request body to token ids, and ids to overlap."""

import secrets
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from extproc.index.decoding import decode
from extproc.index.events import RUN, Event, Kind, PackedEvents, pack
from extproc.index.prefix_index import Index
from extproc.prompts import apis, media
from extproc.prompts.errors import TokenizeError
from extproc.prompts.query import as_ids
from extproc.scheduling.pool import Pool
from extproc.tokenization.files import load_tokenizer
from extproc.types import BlockKeys, CacheTraits, Endpoint, EndpointSpec, Prompt, RequestKeys

_PROMPTS_REMEMBERED = 16


@dataclass(frozen=True, slots=True)
class Tokenized:
    """A request's token ids, and the two fields that also decide which cached blocks it can use."""

    prompts: list[list[int]]  # The ids of each prompt of a batch. With media, they end before the first item.
    model: str | None
    salt: str | None


class Tokenizer:
    """Gives the token ids that vLLM would compute for a request body. Threads may share one."""

    def __init__(
        self, model: str, *, chat_template: str | None = None, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """`model` is a hub name or a folder, and `chat_template` is a template's text. Raises LoadError."""
        self._tokenizer = load_tokenizer(model, chat_template, chat_template_kwargs)

    def tokenize(self, body: Mapping[str, Any] | bytes | str, path: str | None = None) -> Tokenized:
        """Raises TokenizeError. Without `path`, a body with `messages` is a chat and one with `prompt` a completion."""
        parsed = dict(body) if isinstance(body, Mapping) else apis.parse(body)
        api = apis.find_api(path or _guess_path(parsed))
        if api is None:
            raise TokenizeError("other-path", "give the path of an API that has a prompt, such as /v1/responses")
        query = api.read(parsed, self._tokenizer)
        with apis.well_formed():
            prompt = query.given(context=None) if query.ids else query.tokenized(self._tokenizer, context=None)
        prompts = [media.known_ids(ids).tolist() for ids in prompt.sequences]
        return Tokenized(prompts, prompt.model, prompt.salt)


def _guess_path(body: Mapping[str, Any]) -> str:
    if "messages" in body:
        return "/v1/chat/completions"
    if "prompt" in body:
        return "/v1/completions"
    return ""


class PrefixIndex:
    """Tells how much of a prompt each endpoint holds, from the KV events that you feed it. It is not thread-safe."""

    def __init__(self, *, speculative_block_drop: bool | None = None, attention_chunk_size: int | None = None) -> None:
        """`speculative_block_drop` states what is otherwise learned. `attention_chunk_size` is in config.json."""
        self._traits = CacheTraits(chunk_tokens=attention_chunk_size, drops_block=speculative_block_drop)
        # Some events can be placed only with the prompt that caused them, which is usually one that was just scored.
        self._scored: deque[RequestKeys] = deque(maxlen=_PROMPTS_REMEMBERED)
        self._index = Index(secrets.token_bytes(32), time.monotonic)
        self._pool = Pool(time.monotonic)
        self._endpoints: dict[str, Endpoint] = {}
        self._pool.on_join.append(self._index.add)
        self._pool.on_leave.append(self._index.remove)

    def apply(self, endpoint: str, payload: bytes) -> None:
        """Take the last frame of an engine's event message. Each endpoint's messages must come in order.

        Raises ValueError if some of it cannot be decoded, after applying the rest.
        """
        known = self._endpoints.get(endpoint) or self._add(endpoint)
        batch = decode(payload)
        cache = self._index[known]
        is_plain = cache.layout.main and cache.layout.is_plain
        cache.apply(batch.events, () if is_plain else self._likely_prompts(batch.events))
        self._index.changed(known)
        if batch.errors:
            raise ValueError(f"{batch.errors} of the payload's events cannot be decoded")

    def remove(self, endpoint: str) -> None:
        """Forget an endpoint, as when it leaves or its engine restarts."""
        self._endpoints.pop(endpoint, None)
        self._pool.update(each.spec for each in self._endpoints.values())

    def score(self, token_ids: Sequence[int], *, adapter: str | None = None, salt: str | None = None) -> dict[str, int]:
        """The `cached_tokens` that each endpoint would report. Raises TokenizeError if these are not token ids."""
        with apis.well_formed():
            sequences = [as_ids(list(token_ids))] if len(token_ids) else []
        keys = self._index.request_keys(Prompt("given", sequences, len(token_ids), salt=salt), adapter)
        self._scored.appendleft(keys)
        cached = self._index.overlap(keys).cached.sum(axis=0)
        return {each.spec.host: int(cached[each.slot]) for each in self._pool}

    def _add(self, endpoint: str) -> Endpoint:
        self._pool.update([EndpointSpec(name, 0) for name in [*self._endpoints, endpoint]])
        self._endpoints = {each.spec.host: each for each in self._pool}
        self._index[self._endpoints[endpoint]].set_traits(self._traits)
        return self._endpoints[endpoint]

    def _likely_prompts(self, events: list[Event]) -> list[BlockKeys]:
        """The prompts that were scored last, in the block sizes of these events' window and Mamba groups."""
        runs = [np.frombuffer(each.runs, RUN) for each in pack(events) if isinstance(each, PackedEvents)]
        sizes = {size for each in runs for size in each["block_size"][each["layer"] > Kind.MLA].tolist() if size}
        return [blocks for keys in self._scored for size in sizes for blocks in self._index.block_keys(keys, size)]
