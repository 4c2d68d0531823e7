"""Turns a chat request into the text of its prompt.

vLLM does not hand a request's messages and tools to the chat template as they came. It validates them with pydantic,
which drops and reorders keys, and then normalizes their content. Many templates print tools and tool calls as JSON, so
even the order of keys changes the token ids. This module repeats each of those steps.
"""

import json
from collections.abc import Mapping
from typing import Any

from extproc.engine_rules import EngineRules
from extproc.prompts import media
from extproc.prompts.errors import invalid
from extproc.prompts.template import ChatTemplate

Json = dict[str, Any]

# Some clients start the system prompt with this header. vLLM removes it, because its value changes on every request.
BILLING_HEADER = "x-anthropic-billing-header"
_CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG"
# For each type of content part that holds text, this names the field with the text.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# vLLM consumes these fields of a content part, and passes any others on to the template.
_PART_FIELDS = {"type", "text", "refusal", "thinking", "closed", "name", "uuid", "data", "prompt_cache_breakpoint"}


class UnvalidatedMessage(Json):
    """A message from the Responses API, which vLLM does not pass through the chat API's validation.

    Its keys keep their order, and its `reasoning_content` is not accepted as another name for `reasoning`.
    """


def render(body: Json, template: ChatTemplate, defaults: Mapping[str, Any], rules: EngineRules, as_engine: bool) -> str:
    """The prompt of a chat request. `defaults` are template variables that the request may override.

    A media item becomes text that names it. With `as_engine`, a template that takes content parts gets the item as a
    part instead, and prints the model's own placeholder.
    """
    messages = [_message(message, template.wants_parts, as_engine) for message in body["messages"]]
    if not template.knows_developer_role and any(message["role"] == "developer" for message in messages):
        messages = _developer_as_system(messages)
    variables = {
        "tools": None,
        "documents": None,
        **defaults,
        **_variables(body, rules.tools(body)),
        "messages": messages,
    }
    if not variables.pop("continue_final_message"):
        return template.render(variables)
    if variables["add_generation_prompt"]:
        raise invalid("continue_final_message needs add_generation_prompt set to false")
    return _render_unfinished(template, variables)


def for_tokenize_route(body: Json) -> Json:
    """The body for vLLM's /tokenize that gives the same ids as this chat request.

    That route ignores fields such as `documents` and `reasoning_effort`, so they are sent as template variables.
    """
    variables = _variables(body, None)
    messages = []
    for message in body["messages"]:
        if message.get("reasoning_content"):
            message = {"reasoning": message["reasoning_content"]} | message
        messages.append(message)
    request = {"messages": messages, "chat_template_kwargs": variables}
    # SGLang refuses these for some models even at their defaults, so those are left out.
    for flag, default in (("add_generation_prompt", True), ("continue_final_message", False)):
        if (value := variables.pop(flag)) != default:
            request[flag] = value
    if body.get("tools"):
        request |= {name: body[name] for name in ("tools", "tool_choice") if name in body}
    return request


def _variables(body: Json, tools: list[Json] | None) -> Json:
    """The template variables that a request sets, apart from its messages."""
    kwargs = body.get("chat_template_kwargs") or {}
    effort = body.get("reasoning_effort")
    fields = {
        "add_generation_prompt": bool(body.get("add_generation_prompt", True)),
        "continue_final_message": bool(body.get("continue_final_message")),
        "documents": body.get("documents"),
        "reasoning_effort": effort,
    }
    if effort is not None and "enable_thinking" not in kwargs:
        fields["enable_thinking"] = effort != "none"

    variables: Json = {} if tools is None else {"tools": tools}
    # Later values override earlier ones, except that vLLM treats None and "auto" as not set.
    for name, value in (*kwargs.items(), *fields.items()):
        if value not in (None, "auto"):
            variables[name] = value
    return variables


def _message(given: Json, as_parts: bool, as_engine: bool) -> Json:
    """A message as the template sees it. Most are only a role and a string, so that case does the least work."""
    role = given["role"]
    content = given.get("content")
    if as_parts or not isinstance(content, str) or content.startswith(BILLING_HEADER):
        content = _content(role, content, as_parts, as_engine and as_parts)
    message = {"role": role, "content": content}
    if len(given) == 2 and "content" in given and role != "developer":
        return message

    validated = not isinstance(given, UnvalidatedMessage)
    if role == "assistant":
        if given.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call, validated) for call in given["tool_calls"]]
        reasoning = given.get("reasoning")
        if reasoning is None and validated:
            reasoning = given.get("reasoning_content")
        if reasoning is not None:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    for key in ("name", "task"):
        if isinstance(given.get(key), str):
            message[key] = given[key]
    if role == "developer":
        tools = given.get("tools")
        message["tools"] = _developer_tools(tools) if tools and validated else tools
    return message


def _content(role: str, content: Any, as_parts: bool, media_as_parts: bool) -> str | list[Json]:
    """A message's content in the format that the template takes: a list of content parts, or one string."""
    given = [content] if isinstance(content, str) else content or []
    if not isinstance(given, list):
        raise invalid("a message's content is neither text nor a list")
    parts = [part for each in given if (part := _content_part(each, role, media_as_parts))]
    if not as_parts:
        # When vLLM joins content parts into a string, it puts the media placeholders first.
        parts.sort(key=lambda part: not part.get("text", "").startswith(media.MARKER))
        texts = [part.get("text", part.get("name")) for part in parts]
        return "\n".join(filter(None, texts))
    if role == "tool" and all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _content_part(given: str | Json, role: str, media_as_parts: bool) -> Json | None:
    """A content part as text, a tool reference or a media item, or None if vLLM drops it."""
    part: Json = {"type": "text", "text": given} if isinstance(given, str) else given
    kind = part.get("type")
    if kind == "tool_reference":
        return {"type": kind, "name": part["name"]}
    if media.is_media(part):
        return (
            {"type": media.modality(part)} if media_as_parts else {"type": "text", "text": media.placeholder_text(part)}
        )
    text = part.get(_TEXT_FIELDS[part["type"]])
    if text is None:
        return None
    if role == "system" and kind == "text" and text.startswith(BILLING_HEADER):
        text = text.partition("\n")[2]
        if not text:
            return None
    extra_fields = {key: value for key, value in part.items() if key not in _PART_FIELDS}
    return {"type": "text", "text": text} | extra_fields


def _tool_call(call: Json, validated: bool) -> Json:
    """A tool call with its arguments parsed, since templates expect an object where clients send a JSON string."""
    given = call["function"]
    arguments = given.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    if not isinstance(arguments, dict):
        arguments = {}
    if not validated:
        return call | {"function": given | {"arguments": arguments}}
    function = _keys_first({"arguments": arguments, "name": given["name"]}, given)
    return _keys_first({"id": call.get("id"), "function": function, "type": "function"}, call)


def _developer_tools(tools: list[Json]) -> list[Json]:
    """Validation moves the keys that it knows to the front. If one tool fails validation, all are left unchanged."""
    ordered = []
    for tool in tools:
        given = tool.get("function") or {}
        known = {key: given[key] for key in ("name", "description", "parameters", "strict") if key in given}
        if "name" not in known or any(known[key] is None for key in known if key != "strict"):
            return tools
        function = _keys_first(known, given)
        ordered.append(_keys_first({"function": function, "type": "function"}, tool))
    return ordered


def _keys_first(first: Json, rest: Json) -> Json:
    """The entries of `first`, followed by the other entries of `rest`."""
    return first | {key: value for key, value in rest.items() if key not in first}


def _developer_as_system(messages: list[Json]) -> list[Json]:
    """Give developer messages the system role. If that leaves one past the start, merge them all at the start."""
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if not any(message["role"] == "system" for message in messages[1:]):
        return messages
    texts = [_text_of(message["content"]) for message in messages if message["role"] == "system"]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _text_of(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def _render_unfinished(template: ChatTemplate, variables: Json) -> str:
    """Render a prompt that stops at the end of the last message's text, so that the model continues it.

    Like transformers, we append a tag to that text and cut the output at the tag.
    """
    last = variables["messages"][-1]
    if isinstance(last["content"], str):
        last["content"] += f"{_CONTINUE_TAG} "
    else:
        text_parts = [part for part in last["content"] if "text" in part]
        text_parts[-1]["text"] += f"{_CONTINUE_TAG} "
    text, tag, rest = template.render(variables).rpartition(_CONTINUE_TAG)
    if not tag:
        raise invalid("the chat template drops the message that is to be continued")
    # If the space after the tag is gone, the template trims content, and would have trimmed the real text too.
    return text if rest.startswith(" ") else text.rstrip()
