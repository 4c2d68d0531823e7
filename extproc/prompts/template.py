"""Renders a chat template in a Jinja environment that is set up like the one in transformers.

The output must equal the engine's byte for byte. Some templates take time that grows with the square of the number of
messages, and a Python thread cannot be stopped from outside. So we insert a check of the CPU time into every loop and
macro when the template is compiled.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, MutableMapping
from contextvars import ContextVar
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes

from extproc.prompts.content_format import wants_parts
from extproc.prompts.errors import MAX_CHARACTERS, MAX_RENDER_SECONDS, LoadError, TokenizeError, too_large

# The CPU time that one rendering may take. A caller that renders on the event loop sets it lower.
render_seconds = ContextVar("render_seconds", default=MAX_RENDER_SECONDS)

_SECONDS_BEFORE_FIRST_CHECK = 0.001
_PIECES_PER_CHECK = 256
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_STRING_METHODS = frozenset(("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"))
_SCOPE_ARGUMENTS = frozenset(("_loop_vars", "_block_vars"))  # Jinja adds these to calls, for its own use.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\b")


class ChatTemplate:
    """A compiled chat template, and the facts about it that decide how vLLM prepares its messages."""

    def __init__(self, text: str, now: Callable[[], datetime] = datetime.now) -> None:
        """`now` is the clock for templates that print the date. Raises LoadError."""
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        environment.filters.update(tojson=_to_json, _check_time=_Budget.check_time)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: now().strftime(form))
        try:
            tree = environment.parse(text)
            self.wants_parts = wants_parts(tree)
            _insert_time_checks(tree)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"the chat template has an error on line {error.lineno}: {error.message}") from error
        self.knows_developer_role = '"developer"' in text or "'developer'" in text
        self.refuses_late_system = self._refuses_late_system(text)

    def render(self, variables: dict[str, Any]) -> str:
        """Raises TokenizeError."""
        try:
            budget = _Budget()
            return budget.join(self._template.generate(variables, _budget=budget))
        except TokenizeError:
            raise
        except Exception as error:
            # A template's own message may quote the prompt, so only the type of the error is reported.
            raise TokenizeError("template-error", f"the chat template raised {type(error).__name__}") from error

    def _refuses_late_system(self, text: str) -> bool:
        """Repeat vLLM's test of whether the template accepts a system message in the middle of a conversation.

        vLLM runs the test without `strftime_now` and the generation tag, so a template that uses either one fails it.
        """
        messages = [{"role": role, "content": "t"} for role in ("system", "user", "system", "user")]
        try:
            self.render({"messages": messages, "add_generation_prompt": False, "strftime_now": jinja2.Undefined()})
        except TokenizeError:
            return True
        return bool(_GENERATION_TAG.search(text))


class _Budget:
    """Limits the CPU time and the output of one rendering.

    CPU time is the fair measure on a busy machine, but reading it is a system call. It cannot pass faster than wall
    time, so it is read only when the wall clock says that the budget might be spent. Most renderings never read it.
    """

    def __init__(self) -> None:
        self._next_check = time.monotonic() + _SECONDS_BEFORE_FIRST_CHECK
        self._cpu_deadline: float | None = None

    def join(self, pieces: Iterable[str]) -> str:
        collected = []
        characters = 0
        for piece in pieces:
            collected.append(piece)
            characters += len(piece)
            if characters > MAX_CHARACTERS:
                raise too_large("characters")
            if not len(collected) % _PIECES_PER_CHECK:
                self.check_time()
        return "".join(collected)

    def check_time(self) -> None:
        now = time.monotonic()
        if now < self._next_check:
            return
        if self._cpu_deadline is None:
            self._cpu_deadline = time.thread_time() + render_seconds.get()
        remaining = self._cpu_deadline - time.thread_time()
        if remaining <= 0:
            raise TokenizeError("template-limit", "the chat template takes too long")
        self._next_check = now + remaining


def _insert_time_checks(tree: nodes.Template) -> None:
    """Start the body of every loop and macro with the statement `_budget | _check_time`."""
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        check = nodes.Filter(nodes.Name("_budget", "load"), "_check_time", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))  # type: ignore[attr-defined]


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with faster ways to read the keys of a dict and to call the methods of a string."""

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        # Every rendering copies the globals, which is slow from Jinja's own ChainMap.
        return {**self.globals, **(d or {})}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # For `message.role`, Jinja would raise and catch an AttributeError first, which is a third of rendering time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is str and attribute in _SAFE_STRING_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: jinja2.runtime.Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja asks every callable whether it is unsafe or wants the context, and a string's methods are neither.
        if type(obj) is BuiltinMethodType and type(obj.__self__) is str and kwargs.keys() <= _SCOPE_ARGUMENTS:
            return obj(*args)
        return super().call(context, obj, *args, **kwargs)


class _Generation(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training and does not change the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@jinja2.pass_context
def _to_json(
    context: Any,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter of transformers. Jinja's own would sort keys and escape HTML."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None:
        return encoder.encode(value)
    # With an indent the encoder runs in Python, and its time and output grow with nesting, so the budget applies.
    budget: _Budget = context["_budget"]
    return budget.join(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
