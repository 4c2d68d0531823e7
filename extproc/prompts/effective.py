"""The tokenizer that an engine really runs, which is not always the model's tokenizer.json.

Engines load through transformers. For some declared classes it keeps only the file's vocabulary, merges and
post-processor, and builds the other stages itself. These are the rules of transformers 5 for the classes that text
models use. For any other class the file is taken as it is.
"""

from typing import Any

from extproc.tokenization.files import ModelFiles

# Model types for which transformers sets the declared class aside and loads the file as it is.
_AS_WRITTEN = (
    *("arctic", "aria", "chameleon", "deepseek_", "ernie4_5", "flex_olmo", "fuyu", "glm", "gpt_bigcode", "granite"),
    *("h2ovl", "hyperclovax", "internlm2", "jamba", "janus", "kimi_", "llava", "mimo_v2", "minicpm3", "minicpmv"),
    *("minimax_m2", "ministral", "mistral", "mixtral", "modernbert", "molmo", "olmo2", "olmo3", "olmo_hybrid"),
    *("persimmon", "phi3", "phimoe", "pixtral", "smolvlm", "stablelm", "step3", "vipllava", "voxtral", "qwen3_5"),
)
_NAMES_AS_WRITTEN = ("deepseek-ai/deepseek-r1-distill-llama-", "deepseek-ai/deepseek-coder-")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def effective_spec(files: ModelFiles) -> dict[str, Any]:
    spec: dict[str, Any] = files.tokenizer | {"truncation": None, "padding": None}
    spec["added_tokens"] = _added_tokens(files)
    if spec["model"].get("type", "BPE") != "BPE" or "merges" not in spec["model"]:
        return spec
    prefix_space = files.settings.get("add_prefix_space")
    bytewise = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
    model = spec["model"] | {"dropout": None, "ignore_merges": False}
    match _class(files):
        case "GPT2Tokenizer":
            return spec | {"model": model, "normalizer": None, "pre_tokenizer": bytewise | {"use_regex": True}}
        case "Qwen2Tokenizer":
            words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
            stages = {"type": "Sequence", "pretokenizers": [words, bytewise | {"use_regex": False}]}
            return spec | {"model": model, "normalizer": {"type": "NFC"}, "pre_tokenizer": stages}
        case "LlamaTokenizer":
            scheme = "never" if prefix_space is False else "always" if files.settings.get("legacy") else "first"
            spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            return spec | {"model": model, "normalizer": None, "pre_tokenizer": spaces}
    return spec


def _class(files: ModelFiles) -> str | None:
    model_type = str(files.config.get("model_type"))
    if (
        model_type.startswith(_AS_WRITTEN)
        or model_type == "nemotron"
        or files.name.lower().startswith(_NAMES_AS_WRITTEN)
    ):
        return None
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    declared = files.settings.get("tokenizer_class") or files.config.get("tokenizer_class")
    return str(declared).removesuffix("Fast") if declared else None


def _added_tokens(files: ModelFiles) -> list[dict[str, Any]]:
    """The settings may add tokens that the file lacks."""
    tokens = {token["id"]: token for token in files.tokenizer.get("added_tokens") or ()}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    for number, token in (files.settings.get("added_tokens_decoder") or {}).items():
        tokens[int(number)] = {"id": int(number)} | plain | token
    return [tokens[number] for number in sorted(tokens)]
