"""Takes out of a record what the program that saved it has added, and no model should learn."""

import re
from typing import Any

from gptserve_model.chat.history import Message

# OpenAI's guide to fine-tuning on completions, and its tool that prepared such files, advised these.
PROMPT_SEPARATOR = re.compile(r"(\n\n###\n\n| ->)\Z")
COMPLETION_STOP = re.compile(r"(\sEND|###|<\|endoftext\|>)\s*\Z")


def without_separators(record: dict[str, Any]) -> dict[str, Any] | None:
    """A prompt and its completion without the marks of their ends, or None if they have no such marks.

    A chat template marks both ends itself. The served prompt would lack the one, and the answer would show
    the other.
    """
    match record:
        case {"prompt": str(prompt), "completion": str(completion)} if completion.startswith(" "):
            prompt, found = PROMPT_SEPARATOR.subn("", prompt.replace("\r\n", "\n"))
            if found:
                return record | {"prompt": prompt, "completion": COMPLETION_STOP.sub("", completion).strip()}
    return None


def without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the fields of all the others, with null for their values."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def without_padding(tools: Any, messages: list[Message]) -> tuple[Any, list[Message]]:
    """The tools and the messages, without the parameters and arguments that Arrow took from other tools."""
    if not (isinstance(tools, list) and any(map(_has_null_schema, tools))):
        return tools, messages
    return without_nulls(tools), [
        message | {"tool_calls": without_nulls(message["tool_calls"])} if "tool_calls" in message else message
        for message in messages
    ]


def _has_null_schema(tool: Any) -> bool:
    """No person writes null as the schema of a parameter, whereas a default or an argument may be null."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)}}}:
            return None in properties.values()
    return False
