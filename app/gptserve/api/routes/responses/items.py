"""Translates the input items, the tools and the tool choice of a response into chat's."""

from typing import Any

from gptserve.api.intake.unsupported import IN_A_FUNCTION, IN_AN_ITEM, refuse_unsupported
from gptserve.api.routes.translating.body import Json, required, unsupported_kind
from gptserve.api.routes.translating.packed_reasoning import unpack
from gptserve.engine.errors import InvalidRequestError

ITEM_TYPES = "message, reasoning, function_call or function_call_output"
TEXT_FIELDS = {  # Each type of part that holds text has it in this field.
    **dict.fromkeys(["input_text", "output_text", "text", "reasoning_text", "summary_text"], "text"),
    "refusal": "refusal",
}


def chat_messages(items: list[Json]) -> list[Json]:
    """A turn of the assistant comes as several items, which become one message."""
    messages: list[Json] = []
    for item in items:
        refuse_unsupported(item, IN_AN_ITEM, inside="input")
        match item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"):
            case "message" if item.get("role") == "assistant":
                _turn_without(messages, "content")["content"] = _text(item.get("content"))
            case "message":
                messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
            case "reasoning":
                if reasoning := _reasoning(item):
                    turn = _turn_without(messages, "reasoning_content", "content", "tool_calls")
                    turn["reasoning_content"] = reasoning
            case "function_call":
                function = {name: required("input", item, name) for name in ("name", "arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                _turn_without(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output":
                content = _text(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
            case "item_reference":
                raise InvalidRequestError(
                    "input",
                    "an item_reference is not supported, since nothing is stored; send the item itself",
                )
            case _:
                raise unsupported_kind("input", "item", item, ITEM_TYPES)
    return messages


def _turn_without(messages: list[Json], *fields: str) -> Json:
    """The last message, if it is the assistant's and has none of these fields yet; or else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & fields:
        messages.append({"role": "assistant"})
    return messages[-1]


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError("input", "an item's content or output must be text, or a list of parts")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": str(kind)} if kind in TEXT_FIELDS:
            return str(required("input", part, TEXT_FIELDS[kind]))
    raise unsupported_kind("input", "part", part, "input_text or output_text")


def _reasoning(item: Json) -> str:
    packed = item.get("encrypted_content")
    text = _text(item.get("content") or "") or unpack(packed) or _text(item.get("summary") or "")
    if packed and not text:
        raise InvalidRequestError(
            "input", "the encrypted_content of another server's reasoning cannot be read"
        )
    return text


def chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise unsupported_kind("tools", "tool", tool, "function")
    if "function" in tool:
        raise InvalidRequestError("tools", "here a function's name and parameters stand beside its type")
    refuse_unsupported(tool, IN_A_FUNCTION, inside="tools")
    return {"type": "function", "function": tool}


def chat_tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": list(map(_allowed, tools))},
            }
        case {"type": str(kind)} if kind not in ("function", "allowed_tools"):
            raise unsupported_kind("tool_choice", "tool", choice, "function or allowed_tools")
    raise InvalidRequestError(
        "tool_choice",
        'it must be none, auto, required, {"type": "function", "name": "..."} '
        'or {"type": "allowed_tools", "mode": "...", "tools": [...]}',
    )


def _allowed(tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise unsupported_kind("tool_choice", "tool", tool, "function")
    return {"type": "function", "function": {"name": required("tool_choice", tool, "name")}}
