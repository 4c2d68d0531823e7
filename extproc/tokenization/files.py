"""A model's tokenizer files, from a folder or from the hub. Only data is read: a repository's code is never run."""

import contextlib
import json
from pathlib import Path
from typing import Any

from extproc.prompts.errors import LoadError

_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]


class ModelFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = _folder(name)
        self.tokenizer = self._json("tokenizer.json")
        if not self.tokenizer:
            raise LoadError(f"{name} has no tokenizer.json")
        self.settings = self._json("tokenizer_config.json")
        self.config = self._json("config.json")

    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which templates use."""
        named = self.settings
        if "added_tokens_decoder" not in named:  # The older layout keeps them in a file of their own.
            named = named | self._json("special_tokens_map.json")
        if self.config.get("model_type") == "gpt2":  # Its first releases leave them to the tokenizer class.
            named = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | named
        if isinstance(extra := named.get("extra_special_tokens"), dict):
            named = named | extra
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}

    def templates(self) -> dict[str, str]:
        """Chat templates by name: `default`, `tool_use`, and `processor` for a multimodal model's own."""
        paths = {path.stem: path for path in self._folder.glob("additional_chat_templates/*.jinja")}
        paths["default"] = self._folder / "chat_template.jinja"
        found = {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}
        inline = self.settings.get("chat_template")
        if not found and inline:
            found = {"default": inline} if isinstance(inline, str) else {t["name"]: t["template"] for t in inline}
        if isinstance(text := self._json("chat_template.json").get("chat_template"), str):
            found["processor"] = text
        return found

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._folder / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise LoadError(f"cannot read {name} of {self.name}: {error}") from error


def _folder(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file() and path.name == "tokenizer.json":
        return path.parent
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise LoadError(f"there is no folder {name} here")

    import huggingface_hub.errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except huggingface_hub.errors.GatedRepoError as error:
        raise LoadError(f"{name} is a gated repository; set HF_TOKEN to a token that may read it") from error
    except Exception as error:  # The hub client raises many kinds, from several libraries.
        with contextlib.suppress(Exception):  # It keeps no earlier copy in use when the hub fails to list a new one.
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise LoadError(f"{name} is no folder, and the hub did not give it ({cause})") from error
