"""Describes an endpoint's cache layout, and says whether its predictions are exact, or why they are not."""

from collections.abc import Iterator
from typing import Any

from extproc.index.events import Kind
from extproc.index.layout import Group, Layout
from extproc.types import Endpoint

UNKNOWN_GROUP = (
    "It has a kind of KV cache group whose rule we do not know, so we predict hits that it may not have. Upgrade "
    "kvpick to match the engine."
)
_NO_CHUNK_SIZE = (
    "Its chunked-attention layers are left out of predictions, because the tokenizer's config.json gives no "
    "attention_chunk_size."
)
_UNREPORTED_GROUPS = "Its events leave out its sliding-window or Mamba layers, so we predict hits that it may not have."
_KIND_NAMES = {Kind.UNNAMED: "full", Kind.WINDOW: "sliding-window"}


def layout_problems(endpoint: Endpoint, layout: Layout) -> Iterator[str]:
    if any(group.kind is not Kind.CHUNKED for group in layout.unchecked):
        yield UNKNOWN_GROUP
    if any(group.kind is Kind.CHUNKED for group in layout.unchecked):
        yield _NO_CHUNK_SIZE
    if endpoint.metrics.unreported_groups:
        yield _UNREPORTED_GROUPS


def why_approximate(endpoint: Endpoint, layout: Layout, failing_checks: list[str]) -> list[str]:
    """It is empty if the engine's `cached_tokens` can be predicted exactly, given its own token ids."""
    reasons = list(layout_problems(endpoint, layout))
    if not endpoint.events.connected:
        reasons.append("We do not receive its KV events, so it is routed by history.")
    elif not endpoint.events.complete:
        reasons.append("We have missed some of its KV events, so it may hold blocks that we do not know.")
    if layout.offload_chunks or endpoint.metrics.offloads:
        reasons.append("It offloads blocks. Only those on the GPU are predicted exactly.")
    wrong = [name for name in failing_checks if name in ("events", "event-format", "token-ids", "predictions")]
    return reasons + [f"The {name} check fails for it." for name in wrong]


def layout_json(layout: Layout) -> dict[str, Any]:
    return {
        "groups": [_group_json(group) for group in _groups(layout)],
        "hit_alignment": layout.alignment,
        "drops_block": layout.drops_block,
        "lookahead": layout.lookahead,
        "offload_chunks": {tier.name.lower(): size for tier, size in layout.offload_chunks.items()},
    }


def layout_text(layout: Layout) -> str:
    parts = []
    for group in map(_group_json, _groups(layout)):
        window = f" of {group['window']:,} tokens" if group["window"] else ""
        parts.append(f"{group['count']} {group['kind']}{window}, in blocks of {group['block_size']}")
    sentences = [f"Cache groups: {'; '.join(parts)}." if parts else "No event has shown its cache groups yet."]
    if layout.drops_block:
        sentences.append("A hit drops its last block, as with EAGLE or MTP.")
    if layout.lookahead:
        sentences.append("A block's hash covers the tokens after it, as with EAGLE or MTP.")
    return " ".join(sentences)


def _groups(layout: Layout) -> list[Group]:
    main_column = layout.main.columns[0] if layout.main else None
    listed_again = any(main_column in group.columns for group in layout.others)
    return [*([layout.main] if layout.main and not listed_again else []), *layout.others, *layout.unchecked]


def _group_json(group: Group) -> dict[str, Any]:
    return {
        "kind": _KIND_NAMES.get(group.kind, group.kind.name.lower()),
        "count": len(group.columns),
        "block_size": group.block_size,
        "window": group.window or None,
    }
