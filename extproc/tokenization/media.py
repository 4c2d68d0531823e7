"""Gets the exact ids of a chat with images, audio or video: from memory if we can, or else from an engine.

kvpick never opens an item or fetches its URL. The engine's render route does, as it will again to serve the request.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from extproc.prompts import apis, media
from extproc.prompts.errors import TokenizeError
from extproc.prompts.expansions import Expansions, RenderedItem
from extproc.prompts.query import Query
from extproc.prompts.tokenizer import ChatTokenizer
from extproc.telemetry.checks import Checks
from extproc.tokenization.remote import NO_MEDIA_ROUTE, Features, RemoteTokenizer
from extproc.types import Prompt, Tokens

Run = Callable[[Callable[[], Any]], Awaitable[Any]]  # This runs a job on the event loop or on a thread, as suits it.


class MediaTokenizer:
    def __init__(self, remote: RemoteTokenizer, checks: Checks) -> None:
        self._remote = remote
        self._checks = checks
        self._expansions = Expansions()

    async def tokenize(
        self, api: apis.Api, query: Query, body: bytes, tokenizer: ChatTokenizer | None, run: Run, deadline: float
    ) -> Prompt:
        """Raises TokenizeError if the engine had to be asked, and did not answer."""
        keys, ours = await run(lambda: (query.media_keys(), _unexpanded(query, tokenizer)))
        if ours is not None and (remembered := self._expansions.expand(ours, keys)):
            prompt = query.prompt("local", [remembered[0]])
            prompt.media = remembered[1]
            return prompt

        try:
            theirs, features = await self._remote.render_media(api, query, body, deadline)
        except TokenizeError as error:
            if str(error).endswith(NO_MEDIA_ROUTE):
                self._checks.report("media", NO_MEDIA_ROUTE, hint=True)
            raise
        self._checks.report("media", None)
        if ours is not None:
            self._expansions.learn(ours, theirs, _in_request_order(query, keys, features))
        prompt = query.prompt("engine", [theirs])
        listed = (item for items in features.values() for item in items)
        prompt.media = [(offset, item_hash) for item_hash, offset, _ in listed if 0 <= offset < len(theirs)]
        return prompt


def _unexpanded(query: Query, tokenizer: ChatTokenizer | None) -> Tokens | None:
    """The engine truncates after it has expanded the items, so such a request is always left to it."""
    if tokenizer is None or query.options.get("truncate_prompt_tokens") is not None:
        return None
    try:
        return query.unexpanded(tokenizer)
    except TokenizeError:
        return None


def _in_request_order(query: Query, keys: list[str], features: Features) -> list[RenderedItem]:
    """The engine lists each modality's items in the order of the messages. It is empty if the two do not agree."""
    remaining = {modality: iter(items) for modality, items in features.items()}
    items = []
    for part, key in zip(query.media_parts(), keys, strict=True):
        item = next(remaining.get(media.modality(part), iter(())), None)
        if item is None:
            return []
        items.append(RenderedItem(key, *item))
    return items
