"""A /v1/responses request as the chat request that vLLM makes of it."""

import json

from extproc.prompts.chat import Json, Verbatim
from extproc.prompts.errors import TokenizeError, invalid

# These reach the template in place of a custom tool's own format, so they must be the engine's to the letter.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def as_chat(body: Json) -> Json:
    if body.get("previous_response_id"):
        raise TokenizeError("stored-history", "the earlier turns are held by one engine")
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    turns: list[Json] = []
    for item in items:
        _add(turns, item)
    last = items[-1] if items else {}
    unfinished = last.get("type", "message") in ("message", "reasoning") and last.get("status") in (
        "in_progress",
        "incomplete",
    )
    tools = body.get("tools")
    return {
        **{key: body.get(key) for key in ("model", "cache_salt", "chat_template_kwargs", "kv_transfer_params")},
        "messages": messages + turns,
        "tools": [function for tool in tools for function in _functions(tool)] if tools else None,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "add_generation_prompt": not unfinished,
        "continue_final_message": unfinished,
        "add_special_tokens": True,  # Unlike chat, even where the template has already put a BOS.
        "truncate_prompt_tokens": None if body.get("truncation", "disabled") == "disabled" else -1,
        "max_tokens": body.get("max_output_tokens"),
    }


def _add(turns: list[Json], item: Json) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        name = (
            f"{item['namespace']}__{item['name']}"
            if kind == "function_call" and item.get("namespace")
            else item["name"]
        )
        custom = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
        function = {"name": name, "arguments": item["arguments"] if kind == "function_call" else custom}
        call, turn = {"id": item["call_id"], "function": function, "type": "function"}, _assistant(turns, None)
        turn["tool_calls"] = [*(turn.get("tool_calls") or ()), call]
    elif kind in ("function_call_output", "custom_tool_call_output"):
        turns.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or [{"text": ""}]
        _assistant(turns, "reasoning")["reasoning"] = parts[0]["text"]
    elif item.get("role") == "assistant" and (text := _first_text(item.get("content"))) is not None:
        _assistant(turns, "content")["content"] = text
    elif "role" in item:
        turns.append(Verbatim(item))
    else:
        raise invalid("an input item is of a kind that the engine does not take")


def _assistant(turns: list[Json], needs: str | None) -> Json:
    """Consecutive items of the assistant's fold into one message, as long as the field that they need is free."""
    if not turns or turns[-1].get("role") != "assistant" or (needs and turns[-1].get(needs) is not None):
        turns.append(Verbatim(role="assistant"))
    return turns[-1]


def _first_text(content: str | list[Json] | None) -> str | None:
    return content if isinstance(content, str) else content[0].get("text") if content else None


def _functions(tool: Json) -> list[Json]:
    match tool.get("type"):
        case "function":
            functions = [tool]
        case "custom":
            functions = [
                {"name": tool["name"], "description": tool.get("description"), "parameters": _CUSTOM_PARAMETERS}
            ]
        case "namespace":
            inner = [each for each in tool["tools"] if each.get("type") == "function"]
            functions = [each | {"name": f"{tool['name']}__{each['name']}"} for each in inner]
        case _:
            functions = []
    return [{"type": "function", "function": function} for function in functions]
