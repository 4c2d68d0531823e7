"""`ChatTokenizer`, which holds everything of one model that is needed to tokenize its requests."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from extproc.engine_rules import VLLM, EngineRules
from extproc.prompts import chat
from extproc.prompts.effective import ModelFiles, effective_spec, spec_as_written
from extproc.prompts.encoder import Encoder
from extproc.prompts.errors import TokenizeError
from extproc.prompts.template import ChatTemplate


class ChatTokenizer:
    """A model's encoder and chat templates. It does not change once built, so threads may share it.

    `extproc.tokenization.files.load_tokenizer` builds one from a folder or a hub repository.
    """

    def __init__(
        self,
        files: ModelFiles,
        template_kwargs: Mapping[str, Any] | None = None,
        now: Callable[[], datetime] = datetime.now,
        as_written: bool = False,
        build_encoder: Callable[[dict[str, Any]], Encoder] = Encoder,
    ) -> None:
        """`template_kwargs` are default template variables, and `now` is the clock for templates that print dates.

        With `as_written`, tokenizer.json is used unchanged, which is what transformers 4 does.
        """
        self.name = files.name
        self.model_type = str(files.config.get("model_type", ""))
        text_config = files.config.get("text_config")
        chunk_size = (text_config if isinstance(text_config, dict) else files.config).get("attention_chunk_size")
        self.attention_chunk_size = chunk_size if isinstance(chunk_size, int) and chunk_size > 0 else None
        spec = spec_as_written(files.tokenizer) if as_written else effective_spec(files)
        self.encoder = build_encoder(spec)
        self.differs_from_file = any(
            spec.get(key) != files.tokenizer.get(key) for key in ("normalizer", "pre_tokenizer")
        )
        self._default_variables = {**files.special_tokens, **(template_kwargs or {})}
        self._templates = {name: ChatTemplate(text, now) for name, text in files.templates.items()}
        self.has_template = bool(self._templates)

        # vLLM tests the template for these two things, to decide how it converts requests of Anthropic's API.
        self.refuses_late_system = any(template.refuses_late_system for template in self._templates.values())
        self.lowest_effort = self._find_lowest_effort()

    def chat_text(self, body: chat.Json, rules: EngineRules = VLLM, as_engine: bool = False) -> str:
        """The prompt of a chat request. `chat.render` explains `as_engine`. Raises TokenizeError."""
        preferred = "tool_use" if body.get("tools") is not None else "processor"
        template = self._templates.get(preferred) or self._templates.get("default")
        if template is None:
            raise TokenizeError("no-template", f"{self.name} has no chat template")
        if body.get("chat_template") is not None:
            raise TokenizeError("request-template", "a template sent by a client is never run")
        return chat.render(body, template, self._default_variables, rules, as_engine)

    def _find_lowest_effort(self) -> str:
        """The `reasoning_effort` that disables thinking: "none" if the template treats it specially, or else "low"."""
        without_thinking = self._sample_prompt("none")
        with_thinking = [self._sample_prompt(effort) for effort in ("low", "medium", "high", "xhigh", "max")]
        if without_thinking is None or without_thinking in with_thinking:
            return "low"
        return "none"

    def _sample_prompt(self, effort: str) -> str | None:
        try:
            return self.chat_text({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort})
        except TokenizeError:
            return None
