"""Turns each layout in which people keep conversations into OpenAI's messages."""

import json
from collections.abc import Callable
from typing import Any

from gptserve_model.errors import TextError

Fields = dict[str, Any]

ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
ROLES = {alias: role for role, aliases in ROLE_ALIASES.items() for alias in aliases}
TURN_LISTS = ("messages", "conversations", "conversation")
ALPACA_ANSWERS = ("output", "response")
COMPLETIONS = ("completion", "response")
LEARNING_SWITCHES = ("train", "training", "loss")  # Other trainers have these in place of a weight.
LAYOUTS = "messages, conversations, instruction with output, or prompt with completion"


def is_conversation(record: Any) -> bool:
    """Whether the record has the fields of a layout, or is a preference pair, which has its own error."""
    return isinstance(record, dict) and (_layout_of(record) is not None or _is_preference(record))


def messages_of(record: Fields) -> list[Fields]:
    """The record's messages. A table that was saved as JSON has null wherever a row lacks a column."""
    layout = _layout_of(record)
    messages = layout(record) if layout else []
    # Some sets keep the chosen conversation in `messages` too, which is meant for this kind of training.
    if _is_preference(record) and not (messages and messages[-1]["role"] == "assistant"):
        raise TextError(
            "it is a preference pair, with chosen and rejected, and training takes only answers to "
            "imitate; to learn the chosen one, save it as a completion or as the last of the messages"
        )
    if layout is None:
        given = [name for name, value in record.items() if value is not None]
        fields = f", and has {', '.join(map(ascii, given[:8]))}" if given else ""
        raise TextError(f"it is no conversation: it needs {LAYOUTS}{fields}")
    if record.get("label") is False:
        raise TextError("its label is false, which marks an answer to avoid; leave such records out")
    system = _text(record, "system", "system_prompt")
    if system and messages[:1] != [_message("system", system)]:
        return [_message("system", system), *messages]
    return messages


def tools_of(record: Fields) -> Any:
    """The record's tools in OpenAI's shape. ShareGPT has them as JSON text, and as bare functions."""
    tools = record.get("tools") or record.get("functions") or []
    if isinstance(tools, str):
        tools = _parsed(tools, "tools")
    if not isinstance(tools, list):
        return tools
    return [{"function": one} if isinstance(one, dict) and "function" not in one else one for one in tools]


def _layout_of(record: Fields) -> Callable[[Fields], list[Fields]] | None:
    if any(isinstance(record.get(name), list) for name in TURN_LISTS):
        return _from_turns
    if record.get("instruction") is not None and record.keys() & ALPACA_ANSWERS:
        return _from_alpaca
    if record.get("prompt") is not None and record.keys() & COMPLETIONS:
        return _from_completion
    return None


def _is_preference(record: Fields) -> bool:
    return bool(record.get("chosen") and record.get("rejected"))


def _from_turns(record: Fields) -> list[Fields]:
    return _turns(next(record[name] for name in TURN_LISTS if isinstance(record.get(name), list)))


def _from_alpaca(record: Fields) -> list[Fields]:
    history = record.get("history") or []
    if not (isinstance(history, list) and all(isinstance(one, list) and len(one) == 2 for one in history)):
        raise TextError("its history must be a list of pairs, each a question and its answer")
    question = "\n\n".join(filter(None, [_text(record, "instruction"), _text(record, "input", "context")]))
    return [
        _message(role, content)
        for pair in [*history, [question, _text(record, *ALPACA_ANSWERS)]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _from_completion(record: Fields) -> list[Fields]:
    """Either part is a text or a list of messages. Answers within the prompt are not learnt."""
    prompt, completion = record["prompt"], record.get("completion")
    asked = _turns(prompt) if isinstance(prompt, list) else [_message("user", _text(record, "prompt"))]
    if not isinstance(completion, list):
        completion = [_message("assistant", _text(record, *COMPLETIONS))]
    return [*(message | {"weight": 0} for message in asked), *_turns(completion)]


def _turns(turns: list[Any]) -> list[Fields]:
    messages: list[Fields] = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_turn(turn))
        except TextError as error:
            raise TextError(f"message {number}: {error}") from None
    return messages


def _turn(turn: Any) -> Fields:
    """One message, from OpenAI's role and content or from ShareGPT's from and value."""
    if not isinstance(turn, dict):
        raise TextError("it must be an object, with a role and content")
    fields = {name: value for name, value in turn.items() if value is not None}
    speaker = fields.pop("role" if "role" in fields else "from", None)
    if speaker is None:
        raise TextError("it has no role")
    alias = str(speaker).strip().lower()
    if alias not in ROLES:
        raise TextError(f"the role {speaker!a:.60} is unknown; use system, user, assistant or tool")
    for name in ("value", "text"):
        if "content" not in fields and name in fields:
            fields["content"] = fields.pop(name)
    calls = fields.pop("content", "") if alias == "function_call" else fields.pop("function_call", None)
    if calls is not None:
        calls = _parsed(calls, "function_call") if isinstance(calls, str) else calls
        fields["tool_calls"] = [
            {"function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
    if any(fields.get(name) is False for name in LEARNING_SWITCHES):
        fields["weight"] = 0
    content = fields.get("content")
    if ROLES[alias] == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        fields["content"] = json.dumps(content, ensure_ascii=False)  # A result is often kept as data.
    return fields | {"role": ROLES[alias]}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and "type" in part for part in content)


def _message(role: str, content: Any) -> Fields:
    return {"role": role, "content": content}


def _text(record: Fields, *names: str) -> str:
    """The first of these fields that is not empty. A spreadsheet saves an answer such as 42 as a number."""
    for name in names:
        value = record.get(name)
        if isinstance(value, bool | list | dict):
            raise TextError(f"its field {name} must be a string")
        if value not in (None, ""):
            return str(value)
    return ""


def _parsed(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise TextError(f"the text of its {name} is not JSON") from None
