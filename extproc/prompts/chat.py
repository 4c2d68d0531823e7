"""A chat request to the text of its prompt, reshaping messages and tools on the way as vLLM does."""

import json
from collections.abc import Mapping
from typing import Any

from extproc.prompts import media
from extproc.prompts.errors import invalid
from extproc.prompts.template import ChatTemplate

Json = dict[str, Any]

BILLING_HEADER = "x-anthropic-billing-header"
_CONTINUE = "CONTINUE_FINAL_MESSAGE_TAG"
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# Keys that some kind of part declares. Only the others reach the template.
_PART_FIELDS = {"type", "text", "refusal", "thinking", "closed", "name", "uuid", "data", "prompt_cache_breakpoint"}


class Verbatim(Json):
    """A message that skips the chat API's validation, which reorders keys and accepts `reasoning_content`."""


def render(body: Json, template: ChatTemplate, defaults: Mapping[str, Any]) -> str:
    messages = [_message(message, template.wants_parts) for message in body["messages"]]
    if not template.knows_developer and any(message["role"] == "developer" for message in messages):
        messages = _developer_as_system(messages)
    variables = {"tools": None, "documents": None, **defaults, **_variables(body), "messages": messages}
    if not variables.pop("continue_final_message"):
        return template.render(variables)
    if variables["add_generation_prompt"]:
        raise invalid("continue_final_message needs add_generation_prompt set to false")
    return _render_unfinished(template, variables)


def for_tokenize_route(body: Json) -> Json:
    """The engine's /tokenize ignores some fields of a chat request, so they are passed as what they turn into."""
    variables = _variables(body)
    variables.pop("tools", None)
    flags = {name: variables.pop(name) for name in ("add_generation_prompt", "continue_final_message")}
    messages = [
        {"reasoning": each["reasoning_content"]} | each if each.get("reasoning_content") else each
        for each in body["messages"]
    ]
    tools = {"tools": body["tools"]} if body.get("tools") else {}
    return {"messages": messages, "chat_template_kwargs": variables, **flags, **tools}


def _variables(body: Json) -> Json:
    given = body.get("chat_template_kwargs") or {}
    fields = {
        "add_generation_prompt": bool(body.get("add_generation_prompt", True)),
        "continue_final_message": bool(body.get("continue_final_message")),
        "documents": body.get("documents"),
        "reasoning_effort": body.get("reasoning_effort"),
    }
    if fields["reasoning_effort"] is not None and "enable_thinking" not in given:
        fields["enable_thinking"] = fields["reasoning_effort"] != "none"
    tools = {"tools": [_tool(tool) for tool in body["tools"]]} if body.get("tools") is not None else {}
    return {
        name: value for part in (tools, given, fields) for name, value in part.items() if value not in (None, "auto")
    }


def _tool(tool: Json) -> Json:
    given = tool["function"]
    function = {"name": given["name"], "description": given.get("description"), "parameters": given.get("parameters")}
    deferred = {"defer_loading": tool["defer_loading"]} if tool.get("defer_loading") is not None else {}
    own = {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
    function |= own | {key: value for key, value in deferred.items() if key not in own}
    return {"type": "function", "function": function, **deferred}


def _message(given: Json, as_parts: bool) -> Json:
    role, content = given["role"], given.get("content")
    if isinstance(content, str) and not as_parts and not content.startswith(BILLING_HEADER):
        message = {"role": role, "content": content}
    else:
        message = {"role": role, "content": _content(role, content, as_parts)}
    if len(given) == 2 and "content" in given and role != "developer":
        return message
    verbatim = isinstance(given, Verbatim)
    if role == "assistant":
        if given.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call, verbatim) for call in given["tool_calls"]]
        if (reasoning := given.get("reasoning")) is None and not verbatim:
            reasoning = given.get("reasoning_content")
        if reasoning is not None:
            message["reasoning"] = message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    message.update((key, given[key]) for key in ("name", "task") if isinstance(given.get(key), str))
    if role == "developer":
        tools = given.get("tools")
        message["tools"] = _developer_tools(tools) if tools and not verbatim else tools
    return message


def _content(role: str, content: Any, as_parts: bool) -> str | list[Json]:
    given = [content] if isinstance(content, str) else content or []
    if not isinstance(given, list):
        raise invalid("a message's content is neither text nor a list")
    parts = [part for each in given if (part := _part(each, role))]
    if not as_parts:
        parts.sort(key=lambda part: not part.get("text", "").startswith(media.MARK))  # The engine puts media first.
        return "\n".join(text for part in parts if (text := part.get("text", part.get("name"))))
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(given: str | Json, role: str) -> Json | None:
    part: Json = {"type": "text", "text": given} if isinstance(given, str) else given
    kind = part.get("type")
    if kind == "tool_reference":
        return {"type": kind, "name": part["name"]}
    if media.is_media(part):
        return {"type": "text", "text": media.marked(part)}
    if (text := part.get(_TEXT_FIELDS[part["type"]])) is None:
        return None
    if role == "system" and kind == "text" and text.startswith(BILLING_HEADER):
        text = text.partition("\n")[2]
        if not text:
            return None
    return {"type": "text", "text": text} | {key: value for key, value in part.items() if key not in _PART_FIELDS}


def _tool_call(call: Json, verbatim: bool) -> Json:
    given = call["function"]
    arguments = given.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    arguments = arguments if isinstance(arguments, dict) else {}
    if verbatim:
        return call | {"function": given | {"arguments": arguments}}
    function = _leading({"arguments": arguments, "name": given["name"]}, given)
    return _leading({"id": call.get("id"), "function": function, "type": "function"}, call)


def _developer_tools(tools: list[Json]) -> list[Json]:
    """Validation puts the keys that it knows first. If one tool fails it, all pass as they are."""
    ordered = []
    for tool in tools:
        given = tool.get("function") or {}
        known = {key: given[key] for key in ("name", "description", "parameters", "strict") if key in given}
        if "name" not in known or any(known[key] is None for key in known if key != "strict"):
            return tools
        ordered.append(_leading({"function": _leading(known, given), "type": "function"}, tool))
    return ordered


def _leading(first: Json, rest: Json) -> Json:
    return first | {key: value for key, value in rest.items() if key not in first}


def _developer_as_system(messages: list[Json]) -> list[Json]:
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    contents = [message["content"] for message in messages if message["role"] == "system"]
    texts = [each if isinstance(each, str) else "\n".join(p["text"] for p in each if "text" in p) for each in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _render_unfinished(template: ChatTemplate, variables: Json) -> str:
    """Mark the end of the last text, render, and cut there, whatever the template puts after it."""
    last = variables["messages"][-1]
    if isinstance(last["content"], str):
        last["content"] += f"{_CONTINUE} "
    else:
        [part for part in last["content"] if "text" in part][-1]["text"] += f"{_CONTINUE} "
    text, marker, rest = template.render(variables).rpartition(_CONTINUE)
    if not marker:
        raise invalid("the chat template drops the message that is to be continued")
    return text if rest.startswith(" ") else text.rstrip()
