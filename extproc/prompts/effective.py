"""Works out the tokenizer that an engine really runs, which is not always the model's tokenizer.json.

Engines load tokenizers through transformers. For some tokenizer classes, transformers keeps only the file's vocabulary,
merges and post-processor, and builds the other stages itself. This module has the rules of transformers 5 for the
classes that text models use. For any other class the file is used as written.
"""

from dataclasses import dataclass
from typing import Any

# For model types that start with one of these, transformers ignores the declared class and loads the file as written.
_MODEL_TYPES_AS_WRITTEN = (
    *("arctic", "aria", "chameleon", "deepseek_", "ernie4_5", "flex_olmo", "fuyu", "glm", "gpt_bigcode", "granite"),
    *("h2ovl", "hyperclovax", "internlm2", "jamba", "janus", "kimi_", "llava", "mimo_v2", "minicpm3", "minicpmv"),
    *("minimax_m2", "ministral", "mistral", "mixtral", "modernbert", "molmo", "olmo2", "olmo3", "olmo_hybrid"),
    *("persimmon", "phi3", "phimoe", "pixtral", "smolvlm", "stablelm", "step3", "vipllava", "voxtral", "qwen3_5"),
)
# It does the same for repositories whose names start with one of these.
_NAMES_AS_WRITTEN = ("deepseek-ai/deepseek-r1-distill-llama-", "deepseek-ai/deepseek-coder-")
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """The parsed contents of a model's tokenizer files. They can take tens of megabytes, so nothing keeps them."""

    name: str  # A hub repository or a folder.
    tokenizer: dict[str, Any]  # tokenizer.json
    tokenizer_config: dict[str, Any]  # tokenizer_config.json
    config: dict[str, Any]  # config.json
    special_tokens: dict[str, str]  # Template variables such as `bos_token`.
    templates: dict[str, str]  # Chat templates by name: `default`, `tool_use` or `processor`.


def spec_as_written(tokenizer_json: dict[str, Any]) -> dict[str, Any]:
    """The file's own tokenizer. Engines never apply the truncation and padding that a file may ask for."""
    return tokenizer_json | {"truncation": None, "padding": None}


def effective_spec(files: ModelFiles) -> dict[str, Any]:
    """The tokenizer that transformers builds from these files, in the format of tokenizer.json."""
    spec = spec_as_written(files.tokenizer)
    spec["added_tokens"] = _added_tokens(files)
    if spec["model"].get("type", "BPE") != "BPE" or "merges" not in spec["model"]:
        return spec

    add_prefix_space = files.tokenizer_config.get("add_prefix_space")
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(add_prefix_space), "trim_offsets": True}
    match _tokenizer_class(files):
        case "GPT2Tokenizer":
            spec["normalizer"] = None
            spec["pre_tokenizer"] = byte_level | {"use_regex": True}
        case "Qwen2Tokenizer":
            split = {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated", "invert": False}
            spec["normalizer"] = {"type": "NFC"}
            spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
        case "LlamaTokenizer":
            scheme = _prepend_scheme(files.tokenizer_config)
            spec["normalizer"] = None
            spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        case _:
            return spec
    spec["model"] = spec["model"] | {"dropout": None, "ignore_merges": False}
    return spec


def _tokenizer_class(files: ModelFiles) -> str | None:
    """The class that transformers chooses, or None if it loads tokenizer.json as written."""
    model_type = str(files.config.get("model_type"))
    if model_type.startswith(_MODEL_TYPES_AS_WRITTEN) or model_type == "nemotron":
        return None
    if files.name.lower().startswith(_NAMES_AS_WRITTEN):
        return None
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    declared = files.tokenizer_config.get("tokenizer_class") or files.config.get("tokenizer_class")
    return str(declared).removesuffix("Fast") if declared else None


def _prepend_scheme(tokenizer_config: dict[str, Any]) -> str:
    if tokenizer_config.get("add_prefix_space") is False:
        return "never"
    return "always" if tokenizer_config.get("legacy") else "first"


def _added_tokens(files: ModelFiles) -> list[dict[str, Any]]:
    """The added tokens of tokenizer.json, which tokenizer_config.json may extend or override."""
    tokens = {token["id"]: token for token in files.tokenizer.get("added_tokens") or ()}
    defaults = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    for token_id, token in (files.tokenizer_config.get("added_tokens_decoder") or {}).items():
        tokens[int(token_id)] = {"id": int(token_id)} | defaults | token
    return [tokens[token_id] for token_id in sorted(tokens)]
