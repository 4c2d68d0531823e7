"""Placeholders for images, audio and other items whose tokens only the engine can work out.

They are for when the engine's render route has not told us those (see `expansions`). In the prompt, each item is
replaced by placeholder ids that are derived from its digest and lie above any vocabulary. Blocks before the first item
therefore match KV events exactly, and no event matches from there on. Equal items get equal placeholders, so routing
history still sends a repeated image to the endpoint that has seen it.
"""

import hashlib
import json
import secrets
from typing import Any

import numpy as np

from extproc.types import Tokens

FIRST_PLACEHOLDER_ID = 2**31
# This surrounds an item's digest in rendered text. It is random so that no client can write it.
MARKER = f"\ue000{secrets.token_hex(8)}\ue000"
# This is a usual size for an image. It affects only the estimate of the request's cost.
_TOKENS_PER_ITEM = 512
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
# Clients move these fields from turn to turn, and they do not change the item.
_IGNORED_FIELDS = ("cache_control",)


def is_media(content_part: Any) -> bool:
    return isinstance(content_part, dict) and content_part.get("type") not in _TEXT_TYPES


def modality(content_part: dict[str, Any]) -> str:
    """The engine's name for the kind of an item, such as "image" for a part of the type "image_url"."""
    kind = str(content_part.get("type") or next(iter(content_part), ""))
    return next((name for name in ("image", "audio", "video") if name in kind), kind)


def digest(item: Any) -> str:
    if isinstance(item, dict):
        item = {key: value for key, value in item.items() if key not in _IGNORED_FIELDS}
    return hashlib.sha256(json.dumps(item, sort_keys=True).encode()).hexdigest()


def placeholder_text(item: Any) -> str:
    """Text that represents the item while a chat template is rendered, and can be found again afterwards."""
    return f"{MARKER}{digest(item)}{MARKER}"


def placeholder_ids(item_digest: str) -> Tokens:
    random_ids = np.frombuffer(hashlib.shake_128(item_digest.encode()).digest(4 * _TOKENS_PER_ITEM), np.uint32)
    return np.asarray((random_ids >> 2) | np.uint32(FIRST_PLACEHOLDER_ID), np.uint32)


def known_ids(ids: Tokens) -> Tokens:
    """The ids before the first placeholder, which are the only ones known to be the engine's."""
    is_placeholder = ids >= FIRST_PLACEHOLDER_ID
    return ids[: is_placeholder.argmax()] if is_placeholder.any() else ids
