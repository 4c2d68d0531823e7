"""Finds the images of a chat, and gives each its run of placeholder tokens. No image is ever fetched or decoded."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from extproc.sim.chat import Json


@dataclass(frozen=True)
class Image:
    hash: str
    offset: int  # The position of the image's first token in the prompt.
    length: int


def expand_images(body: Json, ids: list[int], placeholder: int, length: int) -> tuple[list[int], list[Image]]:
    """Repeat each image's placeholder `length` times, as LLaVA's processor does. Return the new ids and the images."""
    expanded: list[int] = []
    images = []
    start = 0
    for url in _urls(body):
        try:
            at = ids.index(placeholder, start)
        except ValueError:
            raise ValueError("The prompt has fewer image placeholders than images.") from None
        expanded += ids[start:at]
        images.append(Image(hashlib.sha256(url.encode()).hexdigest(), len(expanded), length))
        expanded += [placeholder] * length
        start = at + 1
    return expanded + ids[start:], images


def features(images: Sequence[Image]) -> Json:
    """The `features` field of a render response."""
    return {
        "mm_hashes": {"image": [image.hash for image in images]},
        "mm_placeholders": {"image": [{"offset": image.offset, "length": image.length} for image in images]},
    }


def _urls(body: Json) -> list[str]:
    contents = [message["content"] for message in body["messages"] if isinstance(message.get("content"), list)]
    parts = [part for content in contents for part in content if isinstance(part, dict)]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
