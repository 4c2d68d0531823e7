"""A /v1/messages request as the chat request that vLLM makes of it."""

import json

from extproc.prompts.chat import BILLING_HEADER, Json
from extproc.prompts.tokenizer import ChatTokenizer


def as_chat(body: Json, model: ChatTokenizer | None) -> Json:
    merges = model is not None and model.refuses_late_system
    inline = [_system_text(each["content"]) for each in body["messages"] if merges and each["role"] == "system"]
    leading = body.get("system") or ""
    system = "".join([leading if isinstance(leading, str) else _system_text(leading), *inline])
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for message in body["messages"]:
        role, content = message["role"], message["content"]
        if role == "system":
            if not merges and (text := _system_text(content)):
                messages.append({"role": role, "content": text})
        else:
            messages += [{"role": role, "content": content}] if isinstance(content, str) else _messages(role, content)
    effort = (body.get("output_config") or {}).get("effort")
    if (body.get("thinking") or {}).get("type") == "disabled":
        effort = model.least_effort if model else "none"
    passed = {key: body.get(key) for key in ("model", "cache_salt", "chat_template_kwargs", "kv_transfer_params")}
    return passed | {"messages": messages, "tools": _tools(body), "reasoning_effort": effort}


def _system_text(content: str | list[Json]) -> str:
    texts = [content] if isinstance(content, str) else [each.get("text") for each in content if each["type"] == "text"]
    return "".join(text for text in texts if text and not text.startswith(BILLING_HEADER))


def _messages(role: str, blocks: list[Json]) -> list[Json]:
    """Tool results become messages of their own, before the rest of their turn."""
    results: list[Json] = []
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
                function = {"name": block.get("name") or "", "arguments": json.dumps(block.get("input") or {})}
                message.setdefault("tool_calls", []).append(
                    {"id": block.get("id"), "type": "function", "function": function}
                )
            case "tool_result" if role == "user":
                results += _results(block)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts:
        message["content"] = parts
    return [*results, message] if parts or role != "user" else results


def _results(block: Json) -> list[Json]:
    content = block.get("content") or ""
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    tool = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    messages = [tool | {"content": "\n".join(item.get("text", "") for item in items if item.get("type") == "text")}]
    if images := [_image(item) for item in items if item.get("type") == "image"]:
        messages.append({"role": "user", "content": images})
    names = [item.get("tool_name") or item.get("name") for item in items if item.get("type") == "tool_reference"]
    if references := [{"type": "tool_reference", "name": name} for name in names if name]:
        messages.append(tool | {"content": references})
    return messages


def _image(block: Json) -> Json:
    return {"type": "image_url", "image_url": block.get("source")}


def _tools(body: Json) -> list[Json] | None:
    """The declared tools, with the additions and removals that the conversation has made. Empty is not absent."""
    declared = body.get("tools")
    blocks = [block for each in body["messages"] if not isinstance(each["content"], str) for block in each["content"]]
    if not (changes := [block for block in blocks if block["type"] in ("tool_addition", "tool_removal")]):
        return None if declared is None else list(map(_tool, declared))
    tools, present = {tool["name"]: tool for tool in declared or ()}, {}
    for block in changes:
        change = block["tool"]
        name = change.get("definition", change)["name"]
        tools[name] = change.get("definition") or tools[name] | {"defer_loading": None}
        present[name] = block["type"] == "tool_addition"
    return [_tool(tool) for name, tool in tools.items() if present.get(name, True)]


def _tool(tool: Json) -> Json:
    schema = tool["input_schema"]
    return {
        "type": "function",
        "function": tool | {"parameters": schema if "type" in schema else schema | {"type": "object"}},
    }
