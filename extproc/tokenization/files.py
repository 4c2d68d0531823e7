"""Loads a tokenizer from a folder or from the Hugging Face hub.

Only data files are read, and a repository's code is never run. These functions block, so call them on a thread.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from extproc.prompts.effective import ModelFiles
from extproc.prompts.encoder import Encoder
from extproc.prompts.errors import HubUnreachableError, LoadError
from extproc.prompts.tokenizer import ChatTokenizer

_DOWNLOADED_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


def load_tokenizer(
    name: str,
    chat_template: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    now: Callable[[], datetime] = datetime.now,
    *,
    revision: str | None = None,
    as_written: bool = False,
    build_encoder: Callable[[dict[str, Any]], Encoder] = Encoder,
) -> ChatTokenizer:
    """`name` is a folder or a hub repository, and `chat_template` is text to use instead of its own templates.

    Raises LoadError.
    """
    try:
        files = read_model_files(name, chat_template, revision)
        return ChatTokenizer(files, template_kwargs, now, as_written, build_encoder)
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise LoadError(f"the tokenizer of {name} cannot be built: {error!r}") from error


def read_model_files(name: str, chat_template: str | None = None, revision: str | None = None) -> ModelFiles:
    folder = _ModelFolder(name, revision)
    tokenizer = folder.tokenizer_json()
    tokenizer_config = folder.json("tokenizer_config.json")
    config = folder.json("config.json")
    templates = folder.templates(tokenizer_config) if chat_template is None else {"default": chat_template}
    special_tokens = folder.special_tokens(tokenizer_config, config)
    return ModelFiles(name, tokenizer, tokenizer_config, config, special_tokens, templates)


class _ModelFolder:
    """A model's folder, in any of the layouts that releases of transformers have written."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._path = _find_folder(name, revision)

    def json(self, filename: str) -> dict[str, Any]:
        """The parsed file, which is empty if the file does not exist."""
        try:
            return dict(json.loads((self._path / filename).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise LoadError(f"cannot read {filename} of {self._name}: {error}") from error

    def tokenizer_json(self) -> dict[str, Any]:
        tokenizer = self.json("tokenizer.json")
        if not tokenizer:
            raise LoadError(f"{self._name} has no tokenizer.json")
        return tokenizer

    def special_tokens(self, tokenizer_config: dict[str, Any], config: dict[str, Any]) -> dict[str, str]:
        fields = tokenizer_config
        if "added_tokens_decoder" not in fields:
            # The older layout keeps special tokens in a file of their own.
            fields = fields | self.json("special_tokens_map.json")
        if config.get("model_type") == "gpt2":
            # The first GPT-2 repositories name none, and rely on the defaults of the tokenizer class.
            fields = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | fields
        if isinstance(fields.get("extra_special_tokens"), dict):
            fields = fields | fields["extra_special_tokens"]

        tokens = {}
        for key, value in fields.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
        return tokens

    def templates(self, tokenizer_config: dict[str, Any]) -> dict[str, str]:
        paths = {path.stem: path for path in self._path.glob("additional_chat_templates/*.jinja")}
        paths["default"] = self._path / "chat_template.jinja"
        templates = {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}

        # The older layout keeps one template, or a list of named ones, in tokenizer_config.json.
        inline = tokenizer_config.get("chat_template")
        if inline and not templates:
            if isinstance(inline, str):
                templates = {"default": inline}
            else:
                templates = {each["name"]: each["template"] for each in inline}

        # The processor of a multimodal model may have a template of its own.
        processor_template = self.json("chat_template.json").get("chat_template")
        if isinstance(processor_template, str):
            templates["processor"] = processor_template
        return templates


def _find_folder(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file() and path.name == "tokenizer.json":
        return path.parent
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise LoadError(f"there is no folder {name} here")
    return _download(name, revision)


def _download(name: str, revision: str | None) -> Path:
    # The hub client is slow to import, and a model in a folder does not need it.
    import huggingface_hub.errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    download = functools.partial(
        huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=_DOWNLOADED_FILES
    )
    try:
        with disable_progress_bars():
            return Path(download())
    except huggingface_hub.errors.GatedRepoError as error:
        raise LoadError(f"{name} is a gated repository; set HF_TOKEN to a token that may read it") from error
    except Exception as error:  # The hub client raises errors of many types, from several libraries.
        # For some failures of the hub, the client does not fall back to an earlier download by itself.
        with contextlib.suppress(Exception):
            return Path(download(local_files_only=True))
        message = str(error).strip()
        cause = message.splitlines()[0] if message else type(error).__name__
        kind = LoadError if _is_refusal(error) else HubUnreachableError
        raise kind(f"{name} is no folder, and the hub did not give it ({cause})") from error


def _is_refusal(error: BaseException | None) -> bool:
    """Whether the name is malformed, or the hub answered with a client error. The hub client may wrap that answer."""
    from huggingface_hub.errors import HFValidationError

    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, HFValidationError) or status in (400, 401, 403, 404) or _is_refusal(error.__cause__)
