"""Converts a request of Anthropic's Messages API (/v1/messages) to a chat request, as vLLM does."""

import json

from extproc.prompts.chat import BILLING_HEADER, Json
from extproc.prompts.tokenizer import ChatTokenizer

_COPIED_FIELDS = ("model", "max_tokens", "cache_salt", "chat_template_kwargs", "kv_transfer_params")


def as_chat(body: Json, tokenizer: ChatTokenizer | None) -> Json:
    """The tokenizer is needed because vLLM adapts the conversion to what the chat template accepts."""
    merge_system = tokenizer is not None and tokenizer.refuses_late_system
    chat = {key: body.get(key) for key in _COPIED_FIELDS}
    chat["messages"] = _messages(body, merge_system)
    chat["reasoning_effort"] = _reasoning_effort(body, tokenizer)
    chat["tools"] = _tools(body)
    return chat


def _reasoning_effort(body: Json, tokenizer: ChatTokenizer | None) -> str | None:
    effort: str | None = (body.get("output_config") or {}).get("effort")
    if (body.get("thinking") or {}).get("type") == "disabled":
        return tokenizer.lowest_effort if tokenizer else "none"
    return effort


def _messages(body: Json, merge_system: bool) -> list[Json]:
    """With `merge_system`, system messages inside the conversation are appended to the leading one."""
    system = body.get("system") or ""
    system_texts = [system if isinstance(system, str) else _system_text(system)]
    messages: list[Json] = []
    for message in body["messages"]:
        role = message["role"]
        content = message["content"]
        if role == "system":
            text = _system_text(content)
            if merge_system:
                system_texts.append(text)
            elif text:
                messages.append({"role": role, "content": text})
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _messages_from_blocks(role, content)
    if system_text := "".join(system_texts):
        messages.insert(0, {"role": "system", "content": system_text})
    return messages


def _system_text(content: str | list[Json]) -> str:
    texts = [content] if isinstance(content, str) else [each.get("text") for each in content if each["type"] == "text"]
    return "".join(text for text in texts if text and not text.startswith(BILLING_HEADER))


def _messages_from_blocks(role: str, blocks: list[Json]) -> list[Json]:
    """Convert one turn. A user's tool results become messages of their own, which precede the rest of the turn."""
    messages: list[Json] = []
    message: Json = {"role": role}
    parts: list[Json] = []
    for block in blocks:
        match block["type"]:
            case "text" if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
            case "image" if block.get("source"):
                parts.append(_image(block))
            case "thinking" if block.get("thinking") is not None:
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                message.setdefault("tool_calls", []).append(_tool_call(block))
            case "tool_result" if role == "user":
                messages += _tool_result_messages(block)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts:
        message["content"] = parts
    if parts or role != "user":
        messages.append(message)
    return messages


def _tool_call(block: Json) -> Json:
    function = {"name": block.get("name") or "", "arguments": json.dumps(block.get("input") or {})}
    return {"id": block.get("id"), "type": "function", "function": function}


def _tool_result_messages(block: Json) -> list[Json]:
    """A tool result gives one message for its text, then one for any images, and one for any tool references."""
    content = block.get("content") or ""
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    texts = [item.get("text", "") for item in items if item.get("type") == "text"]
    images = [_image(item) for item in items if item.get("type") == "image"]
    names = [item.get("tool_name") or item.get("name") for item in items if item.get("type") == "tool_reference"]
    references = [{"type": "tool_reference", "name": name} for name in names if name]

    tool_message = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    messages = [tool_message | {"content": "\n".join(texts)}]
    if images:
        messages.append({"role": "user", "content": images})
    if references:
        messages.append(tool_message | {"content": references})
    return messages


def _image(block: Json) -> Json:
    return {"type": "image_url", "image_url": block.get("source")}


def _tools(body: Json) -> list[Json] | None:
    """The declared tools, after the additions and removals that the conversation has made.

    An empty list stays distinct from None, because a template may render the two differently.
    """
    declared = body.get("tools")
    blocks = [block for each in body["messages"] if not isinstance(each["content"], str) for block in each["content"]]
    changes = [block for block in blocks if block["type"] in ("tool_addition", "tool_removal")]
    if not changes:
        return None if declared is None else [_tool(tool) for tool in declared]

    tools = {tool["name"]: tool for tool in declared or ()}
    is_present = {}
    for block in changes:
        # A change either defines a tool, or names a declared one, whose loading is then no longer deferred.
        change = block["tool"]
        name = change.get("definition", change)["name"]
        tools[name] = change.get("definition") or (tools[name] | {"defer_loading": None})
        is_present[name] = block["type"] == "tool_addition"
    return [_tool(tool) for name, tool in tools.items() if is_present.get(name, True)]


def _tool(tool: Json) -> Json:
    schema = tool["input_schema"]
    if "type" not in schema:
        schema = schema | {"type": "object"}
    return {"type": "function", "function": tool | {"parameters": schema}}
