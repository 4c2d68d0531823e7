"""Converts a request of OpenAI's Responses API (/v1/responses) to a chat request, as vLLM does."""

import json

from extproc.prompts.chat import Json, UnvalidatedMessage
from extproc.prompts.errors import TokenizeError, invalid

_COPIED_FIELDS = ("model", "cache_salt", "chat_template_kwargs", "kv_transfer_params")
# vLLM shows a custom tool to the template as a function with these parameters, so the text must match vLLM's exactly.
_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def as_chat(body: Json) -> Json:
    if body.get("previous_response_id"):
        raise TokenizeError("stored-history", "the earlier turns are held by one engine")
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]

    messages: list[Json] = []
    if body.get("instructions"):
        messages.append({"role": "system", "content": body["instructions"]})
    for item in items:
        _add_item(messages, item)

    unfinished = bool(items) and _is_unfinished(items[-1])
    tools = body.get("tools")
    return {
        **{key: body.get(key) for key in _COPIED_FIELDS},
        "messages": messages,
        "tools": [function for tool in tools for function in _functions(tool)] if tools else None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "add_generation_prompt": not unfinished,
        "continue_final_message": unfinished,
        # Unlike the chat API, this one adds special tokens even if the template has already written a BOS token.
        "add_special_tokens": True,
        "truncate_prompt_tokens": None if body.get("truncation", "disabled") == "disabled" else -1,
        "max_tokens": body.get("max_output_tokens"),
    }


def _is_unfinished(item: Json) -> bool:
    """Whether the model is to continue this item instead of starting a new turn."""
    has_text = item.get("type", "message") in ("message", "reasoning")
    return has_text and item.get("status") in ("in_progress", "incomplete")


def _add_item(messages: list[Json], item: Json) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        message = _assistant_message(messages, None)
        message["tool_calls"] = [*(message.get("tool_calls") or ()), _tool_call(item)]
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or [{"text": ""}]
        _assistant_message(messages, "reasoning")["reasoning"] = parts[0]["text"]
    elif (text := _assistant_text(item)) is not None:
        _assistant_message(messages, "content")["content"] = text
    elif "role" in item:
        messages.append(UnvalidatedMessage(item))
    else:
        raise invalid("an input item is of a kind that the engine does not take")


def _assistant_message(messages: list[Json], field: str | None) -> Json:
    """The assistant message in which to set `field`.

    Consecutive assistant items share one message. A new one is appended if the last already has that field.
    """
    follows_assistant = messages and messages[-1].get("role") == "assistant"
    if not follows_assistant or (field and messages[-1].get(field) is not None):
        messages.append(UnvalidatedMessage(role="assistant"))
    return messages[-1]


def _assistant_text(item: Json) -> str | None:
    """The text of an assistant's item. vLLM keeps only the first of its content parts."""
    if item.get("role") != "assistant":
        return None
    content: str | list[Json] | None = item.get("content")
    if isinstance(content, str):
        return content
    return content[0].get("text") if content else None


def _tool_call(item: Json) -> Json:
    name = item["name"]
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    else:
        arguments = item["arguments"]
        if item.get("namespace"):
            name = f"{item['namespace']}__{name}"
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}, "type": "function"}


def _functions(tool: Json) -> list[Json]:
    """The chat tools for one tool of this API. Built-in tools, such as web search, do not reach the template."""
    match tool.get("type"):
        case "function":
            functions = [tool]
        case "custom":
            function = {"name": tool["name"], "description": tool.get("description")}
            functions = [function | {"parameters": _CUSTOM_TOOL_PARAMETERS}]
        case "namespace":
            members = [each for each in tool["tools"] if each.get("type") == "function"]
            functions = [each | {"name": f"{tool['name']}__{each['name']}"} for each in members]
        case _:
            functions = []
    return [{"type": "function", "function": function} for function in functions]
