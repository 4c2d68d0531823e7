"""Images, audio and other items whose tokens only the engine can work out.

Each item stands in the prompt as ids made from its digest, above any vocabulary. So blocks before the first item match
events exactly, no event matches from there on, and routing history still tells equal media from different.
"""

import hashlib
import json
import secrets
from typing import Any

import numpy as np

from extproc.types import Tokens

FIRST_STAND_IN = 2**31
_TOKENS_AN_ITEM = 512  # A usual size for an image. It only weighs the item's cost.
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")
_IGNORED = ("cache_control",)
MARK = f"\ue000{secrets.token_hex(8)}\ue000"  # No client can write it.


def is_media(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") not in _TEXT_TYPES


def digest(item: Any) -> str:
    if isinstance(item, dict):
        item = {key: value for key, value in item.items() if key not in _IGNORED}
    return hashlib.sha256(json.dumps(item, sort_keys=True).encode()).hexdigest()


def marked(item: Any) -> str:
    """Text that takes the item through a chat template."""
    return f"{MARK}{digest(item)}{MARK}"


def stand_in(item_digest: str) -> Tokens:
    ids = np.frombuffer(hashlib.shake_128(item_digest.encode()).digest(4 * _TOKENS_AN_ITEM), np.uint32)
    return np.asarray(ids >> 2 | np.uint32(FIRST_STAND_IN), np.uint32)


def known_ids(ids: Tokens) -> Tokens:
    """The ids before the first item."""
    return ids[: np.append(ids >= FIRST_STAND_IN, True).argmax()]
