"""A tiny model that needs no download, and prose to prompt it with. Both come from one list of words."""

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
    sentences = []
    while words > 0:
        length = min(words, rng.randint(8, 24))
        sentences.append(" ".join(rng.choices(WORDS, k=length)).capitalize() + ".")
        words -= length
    return " ".join(sentences)


def write_demo_model(folder: Path) -> Path:
    # Byte-level BPE spells each unprintable byte as a character from U+0100 up; a space comes out as U+0120.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    vocab = {token: number for number, token in enumerate(SPECIAL_TOKENS + alphabet)}
    merges = []
    capitalized = [word.capitalize() for word in WORDS]
    spaced = [f"\u0120{word}" for word in WORDS + capitalized]
    # Each word grows a letter at a time from its start. Those after a space rank first, so nothing splits them.
    for word in [*spaced, *capitalized, "system", "user", "assistant"]:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append([word[: end - 1], word[end - 1]])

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
