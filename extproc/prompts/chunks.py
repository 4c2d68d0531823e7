"""Decides where a text can be cut so that its pieces encode to the same ids as the whole, and for which tokenizers.

We cut after a letter that is followed by a space and another letter. No tokenizer in common use puts a letter and the
space after it into one token. A tokenizer.json may say anything, though, so `can_cut` accepts only stages that are
known to be safe. Texts for any other tokenizer are encoded whole, which is slower but just as exact.
"""

import re
from collections.abc import Iterator
from typing import Any

CHUNK_CHARACTERS = 4096
_CUT_POINT = re.compile(r"[A-Za-z](?= [A-Za-z])")
# Vocabularies write a space as itself, as ▁ (SentencePiece) or as Ġ (byte-level BPE).
_SPANS_CUT_POINT = re.compile("[A-Za-z][ ▁Ġ]")
# An added token is matched before any other stage runs, and can absorb the spaces beside it.
_TOUCHES_CUT_POINT = re.compile(r"^[A-Za-z]|[A-Za-z]$|[A-Za-z] | [A-Za-z]|^ $")

_SAFE_NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Prepend", "Precompiled", "Strip")
_SAFE_PRE_TOKENIZERS = ("ByteLevel", "Metaspace", "Digits", "WhitespaceSplit", "Whitespace", "Punctuation")

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The split patterns of GPT-4, Llama 3, Qwen, o200k and their relatives are made of these alternatives.
_SAFE_ALTERNATIVES = {
    # Words
    _CONTRACTIONS,
    _WORD_START + r"\p{L}+",
    _WORD_START + r"[\p{L}\p{M}]+",
    f"{_WORD_START}{_UPPER}*{_LOWER}+",
    f"{_WORD_START}{_UPPER}+{_LOWER}*",
    f"{_WORD_START}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?",
    f"{_WORD_START}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?",
    # Numbers
    r"\p{N}",
    r"\p{N}+",
    r"\p{N}{1,3}",
    # Punctuation
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n/]*",
    # Whitespace
    r"\s*[\r\n]+",
    r"\s*[\r\n]",
    r"\s+(?!\S)",
    r"\s+",
}


def cut(text: str, size: int = CHUNK_CHARACTERS) -> Iterator[str]:
    """Yield pieces that are longer than `size`, and then the rest.

    A cut does not depend on later text, so the earlier turns of a conversation give the same pieces every time.
    """
    start = 0
    while match := _CUT_POINT.search(text, start + size):
        yield text[start : match.end()]
        start = match.end()
    yield text[start:]


def can_cut(spec: dict[str, Any]) -> bool:
    """Whether the tokenizer that this tokenizer.json describes never joins text across a cut."""
    model = spec["model"]
    # A BPE vocabulary maps tokens to ids, and a Unigram vocabulary lists pairs of token and score.
    vocabulary = (entry if isinstance(entry, str) else entry[0] for entry in model["vocab"])
    return (
        model.get("type", "BPE") in ("BPE", "Unigram")
        and not any(model.get(key) for key in ("dropout", "end_of_word_suffix", "continuing_subword_prefix"))
        and all(map(_is_safe_normalizer, _stages(spec.get("normalizer"), "normalizers")))
        and all(map(_is_safe_pre_tokenizer, _stages(spec.get("pre_tokenizer"), "pretokenizers")))
        and not any(_TOUCHES_CUT_POINT.search(token["content"]) for token in spec.get("added_tokens") or ())
        and not any(map(_SPANS_CUT_POINT.search, vocabulary))
    )


def _stages(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Flatten nested sequences, which list their stages under `key`."""
    if not stage:
        return []
    if stage["type"] == "Sequence":
        return [each for inner in stage[key] for each in _stages(inner, key)]
    return [stage]


def _is_safe_normalizer(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Replace":
        return stage["pattern"] in ({"String": " "}, {"Regex": " {2,}"}) and stage["content"] in (" ", "▁")
    return stage["type"] in _SAFE_NORMALIZERS


def _is_safe_pre_tokenizer(stage: dict[str, Any]) -> bool:
    if stage["type"] != "Split":
        return stage["type"] in _SAFE_PRE_TOKENIZERS
    isolates_matches = (stage["behavior"], stage.get("invert", False)) in (("Isolated", False), ("Removed", True))
    # The group of contractions has bars of its own, so it is hidden while the pattern is split into alternatives.
    pattern = stage["pattern"].get("Regex", "").replace(_CONTRACTIONS, "\0")
    alternatives = {each.replace("\0", _CONTRACTIONS) for each in pattern.split("|")}
    return isolates_matches and alternatives <= _SAFE_ALTERNATIVES
