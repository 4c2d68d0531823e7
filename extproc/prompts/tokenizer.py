"""Everything of a model that turns requests into ids: its tokenizer and chat templates. Loaded once, then read-only."""

import copy
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from extproc.prompts import chat
from extproc.prompts.effective import effective_spec
from extproc.prompts.encoder import Encoder
from extproc.prompts.errors import LoadError, TokenizeError
from extproc.prompts.template import ChatTemplate
from extproc.tokenization.files import ModelFiles


class ChatTokenizer:
    def __init__(
        self,
        name: str,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        now: Callable[[], datetime] = datetime.now,
    ) -> None:
        """`name` is a folder or a hub repository, and `chat_template` the text of one to use in place of its own."""
        self.name = name
        files = ModelFiles(name)
        try:
            spec = effective_spec(files)
            self.encoder = Encoder(spec)
            self._rebuilt = any(spec.get(key) != files.tokenizer.get(key) for key in ("normalizer", "pre_tokenizer"))
            texts = {"default": chat_template} if chat_template is not None else files.templates()
            self._variables = {**files.special_tokens(), **(template_kwargs or {})}
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            raise LoadError(f"the tokenizer of {name} cannot be built: {error!r}") from error
        self._templates = {kind: ChatTemplate(text, now) for kind, text in texts.items()}
        self.has_template = bool(self._templates)

        # vLLM probes the template in the same two ways, to decide how it converts Anthropic's requests.
        self.refuses_late_system = any(template.refuses_late_system for template in self._templates.values())
        none, *others = (self._with_effort(effort) for effort in ("none", "low", "medium", "high", "xhigh", "max"))
        self.least_effort = "low" if none is None or none in others else "none"

    def as_written(self) -> "ChatTokenizer | None":
        """The same model with its tokenizer.json taken as it is, if that is a different tokenizer."""
        if not self._rebuilt:
            return None
        other = copy.copy(self)
        other.encoder = Encoder(ModelFiles(self.name).tokenizer | {"truncation": None, "padding": None})
        other._rebuilt = False
        return other

    def chat_text(self, body: chat.Json) -> str:
        order = ("tool_use", "default") if body.get("tools") is not None else ("processor", "default")
        if not (template := next((self._templates[kind] for kind in order if kind in self._templates), None)):
            raise TokenizeError("no-template", f"{self.name} has no chat template")
        if body.get("chat_template") is not None:
            raise TokenizeError("request-template", "a template sent by a client is never run")
        return chat.render(body, template, self._variables)

    def _with_effort(self, effort: str) -> str | None:
        try:
            return self.chat_text({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort})
        except TokenizeError:
            return None
