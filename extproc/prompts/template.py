"""A chat template, rendered in a Jinja environment set up as the engine's is. One differing byte misses the cache."""

import json
import re
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from extproc.prompts import limits
from extproc.prompts.content_format import wants_parts
from extproc.prompts.errors import LoadError, TokenizeError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_UNMETERED_SECONDS = 0.001
render_seconds = ContextVar("render_seconds", default=limits.RENDER_SECONDS)


class ChatTemplate:
    def __init__(self, text: str, now: Callable[[], datetime] = datetime.now) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        environment.filters.update(tojson=_to_json, _spend=_Budget.spend)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: now().strftime(form))
        try:
            self.wants_parts = wants_parts(environment.parse(text))
            self._template = environment.from_string(_metered(environment.parse(text)).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"the chat template has an error on line {error.lineno}: {error.message}") from error
        self.knows_developer = '"developer"' in text or "'developer'" in text
        turns = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        try:
            # The engine's probe runs in a plainer environment: no clock, and no generation tag.
            self.render({"messages": turns, "add_generation_prompt": False, "strftime_now": jinja2.Undefined()})
            self.refuses_late_system = bool(re.search(r"\{%[-+]?\s*generation\b", text))
        except TokenizeError:
            self.refuses_late_system = True

    def render(self, variables: dict[str, Any]) -> str:
        try:
            budget = _Budget()
            return budget.join(self._template.generate(variables, _budget=budget))
        except TokenizeError:
            raise
        except Exception as error:
            # Only the kind of error: a template's own message may quote the prompt.
            raise TokenizeError("template-error", f"the chat template raised {type(error).__name__}") from error


class _Budget:
    """Some templates take time with the square of the messages, and a thread cannot be stopped from outside."""

    def __init__(self) -> None:
        self._look_at, self._spent_at = time.monotonic() + _UNMETERED_SECONDS, 0.0

    def join(self, pieces: Iterable[str]) -> str:
        taken, size = [], 0
        for piece in pieces:
            taken.append(piece)
            if (size := size + len(piece)) > limits.CHARACTERS:
                raise limits.too_large("characters")
            if not len(taken) % 256:
                self.spend()
        return "".join(taken)

    def spend(self) -> None:
        # The CPU clock is the fair one on a busy machine, but reading it is a system call, which most renders skip.
        if (now := time.monotonic()) < self._look_at:
            return
        self._spent_at = self._spent_at or time.thread_time() + render_seconds.get()
        if (left := self._spent_at - time.thread_time()) <= 0:
            raise TokenizeError("template-limit", "the chat template takes too long")
        self._look_at = now + left


def _metered(template: nodes.Template) -> Any:
    """Every turn of a loop, and every call of a macro, first looks at the budget."""
    for node in list(template.find_all((nodes.For, nodes.Macro))):
        spend = nodes.Filter(nodes.Name("_budget", "load"), "_spend", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(spend).set_lineno(node.lineno))  # type: ignore[attr-defined]
    return template


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` would otherwise raise and catch an AttributeError each time, a third of a render's cost.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks assistant text for training. It changes nothing in the output."""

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
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    # With an indent it runs in Python, and both its time and its output grow with the depth.
    return encoder.encode(value) if indent is None else context["_budget"].join(encoder.iterencode(value))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
