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
QUESTIONS = ("question", "query", "problem")
INPUTS = ("input", "context", "passage")
# A worked solution comes first, since the answer beside it is only its result.
ANSWERS = ("output", "completion", "response", "solution", "answer")
CHOICES = ("choices", "options")
LEARNING_SWITCHES = ("train", "training", "loss")  # Other trainers have these in place of a weight.
LAYOUTS = "messages, conversations, instruction with output, prompt with completion, or question with answer"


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
        raise no_layout_error(record)
    if record.get("label") is False:
        raise TextError("its label is false, which marks an answer to avoid; leave such records out")
    system = _text(record, "system", "system_prompt")
    if system and not any((one["role"], one.get("content")) == ("system", system) for one in messages[:1]):
        return [_message("system", system), *messages]
    return messages


def no_layout_error(record: Fields) -> TextError:
    given = [name for name, value in record.items() if value is not None]
    fields = f", and has {', '.join(map(ascii, given[:8]))}" if given else ""
    return TextError(f"it is no conversation: it needs {LAYOUTS}{fields}")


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
    if not record.keys() & ANSWERS:
        return None
    given = {name for name, value in record.items() if value is not None}
    if isinstance(record.get("prompt"), list) or ("prompt" in given and "instruction" not in given):
        return _from_completion
    # Without its instruction, the input of an Alpaca record is no question.
    has_question = given & {"instruction", *QUESTIONS} or ("input" in given and "instruction" not in record)
    return _from_question if has_question else None


def _is_preference(record: Fields) -> bool:
    return bool(record.get("chosen") and record.get("rejected"))


def _from_turns(record: Fields) -> list[Fields]:
    return _turns(next(record[name] for name in TURN_LISTS if isinstance(record.get(name), list)))


def _from_question(record: Fields) -> list[Fields]:
    """Alpaca's layout, and the others that keep a question and its answer in fields of their own."""
    if choices := next((name for name in CHOICES if record.get(name)), None):
        raise TextError(f"its {choices} would not be shown to the model; move them into the question")
    history = record.get("history") or []
    if not (isinstance(history, list) and all(isinstance(one, list) and len(one) == 2 for one in history)):
        raise TextError("its history must be a list of pairs, each a question and its answer")
    return [
        _message(role, content)
        for pair in [*history, [_question(record), _text(record, *ANSWERS)]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _from_completion(record: Fields) -> list[Fields]:
    """Either part is a text or a list of messages. Answers within the prompt are not learnt."""
    prompt, completion = record["prompt"], record.get("completion")
    asked = _turns(prompt) if isinstance(prompt, list) else [_message("user", _question(record))]
    if not isinstance(completion, list):
        completion = [_message("assistant", _text(record, "completion", *ANSWERS))]
    return [*(message | {"weight": 0} for message in asked), *_turns(completion)]


def _question(record: Fields) -> str:
    """The user's message, from all the fields that hold a part of it."""
    instruction = _text(record, "instruction")
    prompt = "" if isinstance(record.get("prompt"), list) else _text(record, "prompt")
    if instruction and instruction in prompt:  # It is the record in another template, often with its answer.
        prompt = ""
    others = [_text(record, *QUESTIONS), *(_text(record, name) for name in INPUTS)]
    parts = [instruction, prompt, *(part for part in others if part not in prompt)]
    return "\n\n".join(dict.fromkeys(filter(None, parts)))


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
        if isinstance(value, dict) and "0" in value:
            raise TextError(f"its field {name} is a whole column; in pandas, save with orient='records'")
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
