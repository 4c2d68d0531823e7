"""Where a text can be cut so that its pieces encode to the same ids as the whole, and for which tokenizers.

The cut is between a letter and a space that precedes a letter. No pre-tokenizer in common use joins a letter to the
space after it, but a tokenizer file may say anything, so each stage must be one that we know.
"""

import re
from collections.abc import Iterator
from typing import Any

CHUNK_CHARACTERS = 4096
_CUT = re.compile(r"[A-Za-z](?= [A-Za-z])")
_CROSSES = re.compile("[A-Za-z][ ▁Ġ]")
_SAFE_NORMALIZERS = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Prepend", "Precompiled", "Strip")
_SAFE_PRE_TOKENIZERS = ("ByteLevel", "Metaspace", "Digits", "WhitespaceSplit", "Whitespace", "Punctuation")
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = (r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The alternatives that the word patterns of GPT-4, Llama 3, Qwen, o200k and their relatives are made of.
_SAFE_WORDS = {
    *(_CONTRACTIONS, *_SPACES, r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"),
    *(r"[^\r\n\p{L}\p{N}]?\p{L}+", r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"),
    *(rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{slash}]*" for marks in ("", r"\p{M}") for slash in ("", "/")),
    *(
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{upper}{_LOWER}{lower}{ending}"
        for upper, lower in ("*+", "+*")
        for ending in ("", _CONTRACTIONS + "?")
    ),
}


def cut(text: str, size: int = CHUNK_CHARACTERS) -> Iterator[str]:
    """Cuts depend only on the text before them, so a conversation's old turns give the same pieces each time."""
    start = 0
    while match := _CUT.search(text, start + size):
        yield text[start : match.end()]
        start = match.end()
    yield text[start:]


def can_cut(spec: dict[str, Any]) -> bool:
    model = spec["model"]
    words = (entry if isinstance(entry, str) else entry[0] for entry in model["vocab"])
    return (
        model.get("type", "BPE") in ("BPE", "Unigram")
        and not any(model.get(key) for key in ("dropout", "end_of_word_suffix", "continuing_subword_prefix"))
        and all(map(_safe_normalizer, _stages(spec.get("normalizer"), "normalizers")))
        and all(map(_safe_pre_tokenizer, _stages(spec.get("pre_tokenizer"), "pretokenizers")))
        and not any(_touches_cut(token["content"]) for token in spec.get("added_tokens") or ())
        and not any(map(_CROSSES.search, words))
    )


def _stages(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return [each for inner in stage[key] for each in _stages(inner, key)]
    return [stage] if stage else []


def _safe_normalizer(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Replace":
        return stage["pattern"] in ({"String": " "}, {"Regex": " {2,}"}) and stage["content"] in (" ", "▁")
    return stage["type"] in _SAFE_NORMALIZERS


def _safe_pre_tokenizer(stage: dict[str, Any]) -> bool:
    if stage["type"] != "Split":
        return stage["type"] in _SAFE_PRE_TOKENIZERS
    keeps_words = (stage["behavior"], stage.get("invert", False)) in (("Isolated", False), ("Removed", True))
    pattern = stage["pattern"].get("Regex", "?").replace(_CONTRACTIONS, "\0")
    return keeps_words and all(part.replace("\0", _CONTRACTIONS) in _SAFE_WORDS for part in pattern.split("|"))


def _touches_cut(token: str) -> bool:
    return bool(re.search(r"^[A-Za-z]|[A-Za-z]$|[A-Za-z] | [A-Za-z]|^ $", token))
