"""A chat request to prompt text, by vLLM's rules for Hugging Face templates. Plain rather than fast.

A request that vLLM would refuse raises ValueError.
"""

import functools
import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

Json = dict[str, Any]

TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
CUT_HERE = "SIM_CONTINUES_HERE"


def render_chat(source: str, body: Json, special_tokens: dict[str, str]) -> str:
    if body.get("chat_template") is not None:
        raise ValueError("This server does not trust a chat template sent with the request.")
    if not body.get("messages"):
        raise ValueError("The conversation is empty.")
    if body.get("tools") == []:
        raise ValueError("`tools` is empty.")
    template, wants_parts = _compile(source)
    messages = [_message(message) for message in body["messages"]]
    if not re.search("['\"]developer['\"]", source):
        messages = _without_developer(messages)
    for message in messages:
        texts = message["content"]
        as_parts = wants_parts and message["role"] != "tool"
        message["content"] = [{"type": "text", "text": text} for text in texts] if as_parts else _join(texts)

    variables = {"tools": None, "documents": None, **special_tokens, **_variables(body)}
    if not variables["continue_final_message"]:
        return template.render(variables, messages=messages)
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message needs add_generation_prompt to be false.")
    last = messages[-1]
    holder, key = (last, "content") if isinstance(last["content"], str) else (last["content"][-1], "text")
    holder[key] += CUT_HERE + " "
    text, marker, rest = template.render(variables, messages=messages).rpartition(CUT_HERE)
    if not marker:
        raise ValueError("The template leaves out the message to continue.")
    return text if rest.startswith(" ") else text.rstrip()


def _variables(body: Json) -> Json:
    def given(values: Json) -> Json:
        return {name: value for name, value in values.items() if value not in (None, "auto")}

    variables = given({"tools": [_tool(tool) for tool in body.get("tools") or []] or None})
    if effort := body.get("reasoning_effort"):
        variables["enable_thinking"] = effort != "none"
    variables |= given(body.get("chat_template_kwargs") or {})
    variables |= given({"documents": body.get("documents"), "reasoning_effort": effort})
    variables["add_generation_prompt"] = body.get("add_generation_prompt", True)
    variables["continue_final_message"] = body.get("continue_final_message", False)
    return variables


def _tool(tool: Json) -> Json:
    given = tool["function"]
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    function |= {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
    return {"type": "function", "function": function}


def _message(given: Json) -> Json:
    """The keys that reach the template, with the content as a list of texts."""
    role, content = given["role"], given.get("content")
    texts = [_text(part) for part in ([content] if isinstance(content, str) else content or [])]
    if role == "system":
        texts = [text.partition("\n")[2] if text.startswith("x-anthropic-billing-header") else text for text in texts]
    message = {"role": role, "content": texts}
    if role == "assistant":
        if given.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in given["tool_calls"]]
        reasoning = given.get("reasoning_content") if given.get("reasoning") is None else given["reasoning"]
        if reasoning is not None:
            message["reasoning"] = message["reasoning_content"] = reasoning
    own = {"tool": ["tool_call_id"], "developer": ["tools"]}.get(role, [])
    return message | {key: given[key] for key in (*own, "name", "task") if given.get(key) is not None}


def _text(part: str | Json) -> str:
    if isinstance(part, str):
        return part
    if part["type"] not in TEXT_FIELDS:
        raise ValueError(f"This model takes only text, not {part['type']}.")
    return str(part[TEXT_FIELDS[part["type"]]])


def _join(texts: list[str], separator: str = "\n") -> str:
    return separator.join(text for text in texts if text)


def _tool_call(call: Json) -> Json:
    text = call["function"].get("arguments") or ""
    if not isinstance(text, str):
        raise ValueError("A tool call's arguments must be a string.")
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    function = {"arguments": arguments if isinstance(arguments, dict) else {}, "name": call["function"]["name"]}
    known = {"id": call["id"], "function": function, "type": "function"}
    return known | {key: value for key, value in call.items() if key not in known}


def _without_developer(messages: list[Json]) -> list[Json]:
    if all(message["role"] != "developer" for message in messages):
        return messages
    messages = [{"role": "system", "content": m["content"]} if m["role"] == "developer" else m for m in messages]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    merged = _join([_join(message["content"]) for message in messages if message["role"] == "system"], "\n\n")
    return [{"role": "system", "content": [merged]}, *(message for message in messages if message["role"] != "system")]


@functools.cache
def _compile(source: str) -> tuple[jinja2.Template, bool]:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    env = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    env.filters["tojson"] = to_json
    env.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # `generation` only marks text for training; a bare `with` renders the same.
    tree = env.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))
    wants_parts = _loops_over_content(tree)
    return env.from_string(tree), wants_parts


def _loops_over_content(tree: nodes.Template) -> bool:
    """Whether the template expects a message's content as a list of parts."""

    def bare(node: nodes.Node | None) -> nodes.Node | None:
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return bare(getattr(node, "node", None)) if sliced or isinstance(node, nodes.Filter) else node

    def name(node: nodes.Node | None) -> str | None:
        node = bare(node)
        return node.name if isinstance(node, nodes.Name) else None

    def is_content(node: nodes.Node | None) -> bool:
        match bare(node):
            case (
                nodes.Getattr(node=owner, attr="content") | nodes.Getitem(node=owner, arg=nodes.Const(value="content"))
            ):
                return name(owner) in message_names
        return False

    lists: set[str | None] = {"messages"}
    for assignment in tree.find_all(nodes.Assign):
        if name(assignment.node) in lists and name(assignment.target):
            lists.add(name(assignment.target))
    loops = list(tree.find_all(nodes.For))
    message_names = {name(loop.target) for loop in loops if name(loop.iter) in lists} - {None}

    in_macros: set[int] = set()
    for macro in tree.find_all(nodes.Macro):
        fed: set[str] = set()
        for call in tree.find_all(nodes.Call):
            if name(call.node) == macro.name:
                fed.update(param.name for param, arg in zip(macro.args, call.args, strict=False) if is_content(arg))
                fed.update(keyword.key for keyword in call.kwargs if is_content(keyword.value))
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if name(loop.iter) in fed:
                return True
    return any(is_content(loop.iter) or (name(loop.iter) == "content" and id(loop) not in in_macros) for loop in loops)
