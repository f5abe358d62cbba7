"""Translates the messages, the tools and the tool choice of Anthropic's API into chat's."""

from itertools import groupby
from typing import Any

from gptserve.api.intake.unsupported import IN_A_BLOCK, IN_A_FUNCTION, IN_A_TURN, refuse_unsupported
from gptserve.api.routes.translating.body import Json, required, unsupported_kind
from gptserve.api.routes.translating.packed_reasoning import unpack
from gptserve.engine.errors import InvalidRequestError

ERROR_PREFIX = "Error: "  # Chat templates have no field that marks a tool's failure.


def chat_messages(messages: list[Json]) -> list[Json]:
    """Messages in a row from one role are one turn, as they are for Anthropic."""
    translated: list[Json] = []
    for role, turn in groupby(messages, lambda message: message.get("role")):
        blocks = [block for message in turn for block in _blocks_of_message(message)]
        if role == "assistant":
            translated.append(_assistants_message(blocks))
        elif role == "user":
            translated += _users_messages(blocks)
        elif role == "system":
            translated.append({"role": "system", "content": plain_text("messages", blocks)})
        else:
            raise InvalidRequestError("messages", "each role must be user, assistant or system")
    return translated


def plain_text(param: str, content: Any) -> str:
    """The text of content that may have only text blocks."""
    blocks = _blocks(param, content)
    for block in blocks:
        if block.get("type") != "text":
            raise unsupported_kind(param, "block", block, "text")
    return "\n".join(required(param, block, "text") for block in blocks)


def _blocks_of_message(message: Json) -> list[Json]:
    refuse_unsupported(message, IN_A_TURN, inside="messages")
    return _blocks("messages", message.get("content"))


def _blocks(param: str, content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise InvalidRequestError(param, "content must be text, or a list of blocks")
    for block in content:
        refuse_unsupported(block, IN_A_BLOCK, inside=param)
    return content


def _users_messages(blocks: list[Json]) -> list[Json]:
    """Each result of a tool is a message of its own."""
    messages: list[Json] = []
    for kind, run in groupby(blocks, lambda block: block.get("type")):
        if kind == "text":
            messages.append({"role": "user", "content": plain_text("messages", list(run))})
        elif kind == "tool_result":
            messages += map(_tools_message, run)
        else:
            raise unsupported_kind("messages", "block", next(run), "text or tool_result for the user")
    return messages or [{"role": "user", "content": ""}]


def _tools_message(block: Json) -> Json:
    text = plain_text("messages", block.get("content") or "")
    failed = block.get("is_error") or block.get("status") == "failed"
    call_id = required("messages", block, "tool_use_id")
    return {"role": "tool", "tool_call_id": call_id, "content": ERROR_PREFIX + text if failed else text}


def _assistants_message(blocks: list[Json]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.get("type"):
            case "text":
                texts.append(required("messages", block, "text"))
            case "thinking":
                thoughts.append(_thinking(block))
            case "tool_use":
                name, arguments = (
                    required("messages", block, "name"),
                    required("messages", block, "input", dict),
                )
                function = {"name": name, "arguments": arguments}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case _:
                raise unsupported_kind(
                    "messages", "block", block, "text, thinking or tool_use for the assistant"
                )
    reasoning = "\n".join(thoughts) or None
    return {
        "role": "assistant",
        "content": "\n".join(texts),
        "reasoning_content": reasoning,
        "tool_calls": calls,
    }


def _thinking(block: Json) -> str:
    """Thinking that was left out of an answer comes back in its signature."""
    signature = block.get("signature")
    text: str | None = required("messages", block, "thinking") or unpack(signature)
    if text is None and signature:
        raise InvalidRequestError("messages", "the signature of another server's thinking cannot be read")
    return text or ""


def chat_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported_kind("tools", "tool", tool, "custom, with an input_schema")
    refuse_unsupported(tool, IN_A_FUNCTION, inside="tools")
    schema = required("tools", tool, "input_schema", dict)
    if examples := tool.get("input_examples"):
        schema = schema | {"examples": examples}
    function = {"name": tool.get("name"), "description": tool.get("description"), "parameters": schema}
    return {"type": "function", "function": function}


def chat_tool_choice(choice: Json) -> str | Json:
    match choice.get("type"):
        case "auto" | "none" as mode:
            return str(mode)
        case "any":
            return "required"
        case "tool":
            return {"type": "function", "function": {"name": required("tool_choice", choice, "name")}}
    raise unsupported_kind("tool_choice", "choice", choice, "auto, any, tool or none")
