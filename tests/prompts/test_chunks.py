"""Encoding a text in pieces equals encoding it whole, for each family of tokenizer, or the family is encoded whole."""

import json
import random
import tracemalloc
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from extproc.prompts.effective import effective_spec
from extproc.prompts.encoder import Encoder
from extproc.tokenization.files import read_model_files
from tests.support import SMOL

LLAMA3 = "HuggingFaceTB/SmolLM3-3B"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
REST = r"\s*[\r\n]+|\s+(?!\S)|\s+"
O200K = rf"{LEAD}{UPPER}*{LOWER}+{ENDING}?|{LEAD}{UPPER}+{LOWER}*{ENDING}?|"
O200K += rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{REST}"
QWEN = rf"{ENDING}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{REST}"
BITS = [
    *"abZ19 \n\t.,'▁",
    "  ",
    " a",
    " the",
    "'s",
    "e\u0301",
    "é",
    "東京",
    "🌊",
    "\r\n",
    "\u00a0",
    "<|im_end|>",
    "<s>",
    " x y",
]


def raw(name):
    spec = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    return spec | {"truncation": None, "padding": None}


def words(pattern, **more):
    spec = raw(LLAMA3) | more
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": pattern}
    return spec


def added(**flags):
    spec = raw(SMOL)
    return spec | {"added_tokens": [token | flags for token in spec["added_tokens"]]}


def spaces(merges=(), **stages):
    """A small BPE of the SentencePiece kind, which sees the whole text as one word."""
    merges = [["▁", "a"], ["▁", "t"], ["h", "e"], ["▁t", "he"], ["▁", "▁"], ["a", "b"], *merges]
    vocab = ["<unk>", "<s>", *"▁abZthexy19.,'s\n", *("".join(pair) for pair in merges)]
    model = {"type": "BPE", "vocab": {word: n for n, word in enumerate(vocab)}, "merges": merges, "unk_token": "<unk>"}
    start = raw(SMOL)["added_tokens"][0] | {"id": 1, "content": "<s>"}
    return {"version": "1.0", "model": model, "added_tokens": [start], **stages}


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
PREPEND = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
PREFIX_SPACE = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
CUT = {
    "gpt-2": lambda: effective_spec(read_model_files(SMOL)),
    "digits": lambda: raw(SMOL),
    "llama-3": lambda: raw(LLAMA3),
    "granite": lambda: raw("ibm-granite/granite-4.0-350m"),
    "olmo": lambda: raw("allenai/OLMo-2-0425-1B-Instruct"),
    "qwen": lambda: words(QWEN, normalizer={"type": "NFC"}),
    "o200k": lambda: words(O200K),
    "stripping-tokens": lambda: added(lstrip=True, rstrip=True),
    "single-word-tokens": lambda: added(single_word=True),
    "prefix-space": lambda: raw(SMOL) | {"pre_tokenizer": PREFIX_SPACE},
    "metaspace-first": lambda: spaces(pre_tokenizer=METASPACE),
    "prepend": lambda: spaces(normalizer={"type": "Sequence", "normalizers": PREPEND}),
    "t5": lambda: raw("google-t5/t5-small"),
    "xlm-r": lambda: raw("FacebookAI/xlm-roberta-base"),
}
WHOLE = {
    "merges-across-words": lambda: spaces([["b", "▁a"]], pre_tokenizer=METASPACE),
    "unknown-pattern": lambda: words(r"\p{L}+ \p{L}|.|\s"),
    "added-word": lambda: spaces(added_tokens=[raw(SMOL)["added_tokens"][0] | {"id": 99, "content": "x y"}]),
}


@pytest.mark.parametrize("family", CUT)
def test_pieces_give_the_ids_of_the_whole(family):
    encoder = Encoder(CUT[family]())
    rng = random.Random(family)
    assert encoder.can_cut
    for _ in range(1500):
        text = "".join(rng.choices(BITS, k=rng.randrange(1, 60)))
        size = rng.choice([0, 1, 9])
        assert encoder.encode_cut(text, None, size).tolist() == encoder.encode_whole(text).tolist(), text
    long = "".join(rng.choices(BITS, k=20_000))
    assert encoder.encode(long).tolist() == encoder.encode(long).tolist() == encoder.encode_whole(long).tolist()


@pytest.mark.parametrize("family", WHOLE)
def test_a_tokenizer_that_may_join_across_a_cut_is_detected(family):
    assert not Encoder(WHOLE[family]()).can_cut


def test_a_follow_up_encodes_only_its_new_text_and_tenants_share_nothing(smol, monkeypatch):
    encoder = smol.encoder
    rng = random.Random(0)
    text = " ".join(rng.choices(["tide", "pier", "fog", "at", "dawn"], k=20_000))
    encoder.encode(text)
    sizes = []
    whole = encoder.encode_whole
    monkeypatch.setattr(encoder, "encode_whole", lambda piece: sizes.append(len(piece)) or whole(piece))
    encoder.encode(text + " and then")
    assert sum(sizes) < 5000
    encoder.encode(text, "tenant")
    assert sum(sizes) > len(text)


@pytest.mark.parametrize(
    "words", [["潮", "汐", "码头", "雾", "黎明"] * 20 + ["a b"], ["tide ", "pier ", "fog "]], ids=["zh", "en"]
)
def test_the_cache_of_pieces_stays_within_its_bytes_in_any_language(words):
    """A piece of Chinese has several times the bytes and the tokens of a piece of English."""
    cache_bytes = 1_000_000
    encoder = Encoder(raw(SMOL), cache_bytes)
    rng = random.Random(0)
    tracemalloc.start()
    try:
        for _ in range(20):
            encoder.encode("".join(rng.choices(words, k=15_000)))
        retained, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.8 * cache_bytes < retained <= cache_bytes
