"""Renders a chat request as prompt text, by vLLM's rules for Hugging Face chat templates.

`extproc.prompts` does the same job for the picker. This is a second implementation for the tests to compare it with, so
it is written to be simple and not to be fast. A request that vLLM would refuse raises ValueError.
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

# For each type of content part that holds text, the field that the text is in.
TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# The fields of a message that reach the template only for one role.
ROLE_FIELDS = {"tool": ["tool_call_id"], "developer": ["tools"]}
CONTINUE_MARKER = "SIM_CONTINUES_HERE"


class ImageToken(str):
    """The text that stands for an image among the texts of a message."""


def render_chat(source: str, body: Json, special_tokens: dict[str, str], image_token: str | None = None) -> str:
    """Render the request `body` with the template whose text is `source`. Images need an `image_token`."""
    if body.get("chat_template") is not None:
        raise ValueError("This server does not trust a chat template sent with the request.")
    if not body.get("messages"):
        raise ValueError("The conversation is empty.")
    if body.get("tools") == []:
        raise ValueError("`tools` is empty.")

    template, expects_content_parts = _compile(source)
    messages = [_message(message, image_token) for message in body["messages"]]
    knows_developer_role = re.search("['\"]developer['\"]", source)
    if not knows_developer_role:
        messages = _developer_as_system(messages)
    for message in messages:
        texts = message["content"]
        if expects_content_parts and message["role"] != "tool":
            message["content"] = [
                {"type": "image"} if isinstance(text, ImageToken) else {"type": "text", "text": text} for text in texts
            ]
        else:
            # For a template that takes a string, vLLM puts a message's images before its text.
            message["content"] = _join(sorted(texts, key=lambda text: not isinstance(text, ImageToken)))

    variables = {"tools": None, "documents": None, **special_tokens, **_template_variables(body)}
    if variables["continue_final_message"]:
        return _render_to_continue(template, variables, messages)
    return template.render(variables, messages=messages)


def _render_to_continue(template: jinja2.Template, variables: Json, messages: list[Json]) -> str:
    """Render a prompt that ends inside the last message, so that the model continues that message.

    As transformers does, this appends a marker to the message and cuts the rendered text at the marker. If the space
    after the marker is gone, the template trims its messages, so the text is trimmed too.
    """
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message needs add_generation_prompt to be false.")
    last = messages[-1]
    if isinstance(last["content"], str):
        last["content"] += CONTINUE_MARKER + " "
    else:
        last["content"][-1]["text"] += CONTINUE_MARKER + " "
    text, marker, rest = template.render(variables, messages=messages).rpartition(CONTINUE_MARKER)
    if not marker:
        raise ValueError("The template leaves out the message to continue.")
    return text if rest.startswith(" ") else text.rstrip()


def _template_variables(body: Json) -> Json:
    """The variables that a request passes to the template. As in vLLM, those set later override those set earlier."""
    variables: Json = {}
    if body.get("tools"):
        variables["tools"] = [_tool(tool) for tool in body["tools"]]
    effort = body.get("reasoning_effort")
    if effort:
        variables["enable_thinking"] = effort != "none"
    variables |= _without_unset(body.get("chat_template_kwargs") or {})
    variables |= _without_unset({"documents": body.get("documents"), "reasoning_effort": effort})
    variables["add_generation_prompt"] = body.get("add_generation_prompt", True)
    variables["continue_final_message"] = body.get("continue_final_message", False)
    return variables


def _without_unset(values: Json) -> Json:
    return {name: value for name, value in values.items() if value not in (None, "auto")}


def _tool(tool: Json) -> Json:
    """A tool with the keys that vLLM keeps, in vLLM's order. The order matters, as templates print tools as JSON."""
    given = tool["function"]
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    for key in ("strict", "defer_loading"):
        if given.get(key) is not None:
            function[key] = given[key]
    return {"type": "function", "function": function}


def _message(given: Json, image_token: str | None) -> Json:
    """A message with only the keys that reach the template, and with its content as a list of texts."""
    role = given["role"]
    content = given.get("content")
    if isinstance(content, str):
        content = [content]
    texts = [_text(content_part, image_token) for content_part in content or []]
    if role == "system":
        texts = [_without_billing_header(text) for text in texts]
    message = {"role": role, "content": texts}

    if role == "assistant":
        if given.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in given["tool_calls"]]
        reasoning = given.get("reasoning")
        if reasoning is None:
            reasoning = given.get("reasoning_content")
        if reasoning is not None:
            # Templates differ in which of the two names they read.
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
    for key in (*ROLE_FIELDS.get(role, []), "name", "task"):
        if given.get(key) is not None:
            message[key] = given[key]
    return message


def _text(content_part: str | Json, image_token: str | None) -> str:
    if isinstance(content_part, str):
        return content_part
    kind = content_part["type"]
    if kind == "image_url" and image_token:
        return ImageToken(image_token)
    if kind not in TEXT_FIELDS:
        raise ValueError(f"This model takes only text{' and images' if image_token else ''}, not {kind}.")
    return str(content_part[TEXT_FIELDS[kind]])


def _without_billing_header(text: str) -> str:
    """vLLM drops this first line from a system message, because it varies and would defeat the prefix cache."""
    if text.startswith("x-anthropic-billing-header"):
        return text.partition("\n")[2]
    return text


def _join(texts: list[str], separator: str = "\n") -> str:
    return separator.join(text for text in texts if text)


def _tool_call(call: Json) -> Json:
    """A tool call with its arguments parsed. Arguments that are not a JSON object become an empty one."""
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


def _developer_as_system(messages: list[Json]) -> list[Json]:
    """Turn developer messages into system messages. If any of those is then not first, merge them all at the start."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    converted = [
        {"role": "system", "content": message["content"]} if message["role"] == "developer" else message
        for message in messages
    ]
    if all(message["role"] != "system" for message in converted[1:]):
        return converted
    system_texts = [_join(message["content"]) for message in converted if message["role"] == "system"]
    others = [message for message in converted if message["role"] != "system"]
    return [{"role": "system", "content": [_join(system_texts, "\n\n")]}, *others]


@functools.cache
def _compile(source: str) -> tuple[jinja2.Template, bool]:
    """Compile a template as transformers does. Also return whether it expects content as a list of content parts."""

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    env = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    env.filters["tojson"] = to_json
    env.globals.update(raise_exception=raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # The `generation` tag is transformers' own, and only marks text for training. An empty `with` renders the same.
    tree = env.parse(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))
    expects_content_parts = _loops_over_content(tree)
    return env.from_string(tree), expects_content_parts


def _loops_over_content(tree: nodes.Template) -> bool:
    """Whether a template loops over a message's content, which is how vLLM decides to pass content as a list.

    Three kinds of loop count: one over `message.content`, one in a macro over a parameter that receives
    `message.content`, and one outside all macros over a variable named `content`.
    """
    message_names = _message_variables(tree)
    loops_in_macros: set[int] = set()  # Nodes compare by value, so this holds their ids.
    for macro in tree.find_all(nodes.Macro):
        parameters = _content_parameters(tree, macro, message_names)
        for loop in macro.find_all(nodes.For):
            if _variable_name(loop.iter) in parameters:
                return True
            loops_in_macros.add(id(loop))
    for loop in tree.find_all(nodes.For):
        if _is_message_content(loop.iter, message_names):
            return True
        if _variable_name(loop.iter) == "content" and id(loop) not in loops_in_macros:
            return True
    return False


def _message_variables(tree: nodes.Template) -> set[str]:
    """The names of the loop variables that run over `messages`, or over a variable that was assigned from it."""
    list_names = {"messages"}
    for assignment in tree.find_all(nodes.Assign):
        target = _variable_name(assignment.target)
        if target and _variable_name(assignment.node) in list_names:
            list_names.add(target)
    message_names = set()
    for loop in tree.find_all(nodes.For):
        target = _variable_name(loop.target)
        if target and _variable_name(loop.iter) in list_names:
            message_names.add(target)
    return message_names


def _content_parameters(tree: nodes.Template, macro: nodes.Macro, message_names: set[str]) -> set[str]:
    """The names of a macro's parameters to which some call passes a message's content."""
    names = set()
    for call in tree.find_all(nodes.Call):
        if _variable_name(call.node) != macro.name:
            continue
        for parameter, argument in zip(macro.args, call.args, strict=False):
            if _is_message_content(argument, message_names):
                names.add(parameter.name)
        for keyword in call.kwargs:
            if _is_message_content(keyword.value, message_names):
                names.add(keyword.key)
    return names


def _is_message_content(node: nodes.Node | None, message_names: set[str]) -> bool:
    match _without_filters_and_slices(node):
        case nodes.Getattr(node=owner, attr="content") | nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _variable_name(owner) in message_names
    return False


def _variable_name(node: nodes.Node | None) -> str | None:
    node = _without_filters_and_slices(node)
    return node.name if isinstance(node, nodes.Name) else None


def _without_filters_and_slices(node: nodes.Node | None) -> nodes.Node | None:
    """Reduce an expression such as `messages[1:] | list` to `messages`."""
    match node:
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _without_filters_and_slices(inner)
    return node
