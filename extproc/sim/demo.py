"""A tiny tokenizer and chat template that need no download, and sample text to prompt them with.

Both are built from one list of words, so that a word of sample text is one token.
"""

import json
import random
from pathlib import Path

WORDS = """
    the a an and or but if when while because so then of to in on at by for from with without over under near before
    after between is are was were be has have had will would can could should may must not no all some many few each
    every other this that these those it they we you he she our their your what which who where how why here there now
    today soon often never always again still only very more less first last next new old good long short small large
    early late high low deep cold warm quiet busy open closed clear dark north south east west harbour ship boat ferry
    pier tide wind rain fog storm wave sea river island coast bridge road town market house door window light map chart
    rope sail anchor engine cargo crew pilot captain keeper passenger ticket letter report question answer number name
    plan rule list story water fish bread salt coffee morning evening night day week year hour minute time weather work
    come go leave arrive wait carry bring take give find keep make see watch hear say ask tell write read check count
    help need know think turn move stop start return follow cross load repair measure explain please thanks hello
""".split()  # noqa: SIM905

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

TEMPLATE = """\
{% if tools %}
<|im_start|>tools
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


def sample_text(rng: random.Random, words: int) -> str:
    """Return random sentences with this many words in all."""
    sentences = []
    while words > 0:
        length = min(words, rng.randint(8, 24))
        sentences.append(" ".join(rng.choices(WORDS, k=length)).capitalize() + ".")
        words -= length
    return " ".join(sentences)


def write_demo_model(folder: Path) -> Path:
    """Write the tokenizer's files as they would be in a Hugging Face repository, and return the folder."""
    vocab, merges = _build_bpe()
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in SPECIAL_TOKENS],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return folder


def _build_bpe() -> tuple[dict[str, int], list[list[str]]]:
    """Return the vocabulary and the merges of a byte-level BPE tokenizer for WORDS."""
    # Byte-level BPE writes each unprintable byte as a character from U+0100 up. A space becomes U+0120.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    unprintable = range(256, 512 - len(printable))
    alphabet = [chr(code) for code in (*printable, *unprintable)]
    vocab = {token: token_id for token_id, token in enumerate(SPECIAL_TOKENS + alphabet)}

    # The merges build each word from its start, one letter at a time. Earlier merges win, so the words that follow a
    # space come first. Otherwise a merge for another word could join letters in their middle and leave them split.
    capitalized = [word.capitalize() for word in WORDS]
    after_space = [f"\u0120{word}" for word in WORDS + capitalized]
    merges = []
    for word in [*after_space, *capitalized, "system", "user", "assistant"]:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append([word[: end - 1], word[end - 1]])
    return vocab, merges
