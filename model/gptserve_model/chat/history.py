"""Puts tools, calls and results, which come in OpenAI's shape, into a form that a template can render."""

import hashlib
import json
import re
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from gptserve_model.chat.formats import DEFAULT_CALLS, SHORT_ID, CallFormat
from gptserve_model.errors import ChatError
from gptserve_model.nesting import is_too_deep

Message = dict[str, Any]
Tool = dict[str, Any]

TOOLS_PROMPT = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON, like this:
{example}
Its result comes back between <tool_response> tags."""


@dataclass(frozen=True)
class TemplateTools:
    """A template that renders tools itself, and the form in which it wants a history of calls."""

    calls: CallFormat
    arguments_as_text: bool = False
    no_content: str | None = ""  # This is the content of a turn that has only calls.
    short_ids: bool = False

    def adapt(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        """The messages and the tools to give the template."""
        return list(map(self.message, self.turns(messages))), tools

    def turns(self, messages: list[Message]) -> list[Message]:
        """The messages as the model would have written them, which may be with one call to a turn."""
        adapted: list[Message] = []
        for message, results in _with_results(messages):
            calls = message.get("tool_calls")
            if calls and len(calls) > 1 and self.calls.separator is None:
                adapted += _one_call_a_turn(message, results)
            else:
                adapted += [message, *results]
        return adapted

    def message(self, message: Message) -> Message:
        """One message, with its arguments and its ids as the template wants them."""
        if "tool_call_id" in message:
            message = message | {"tool_call_id": self._id(message["tool_call_id"])}
        if calls := message.get("tool_calls"):
            content = message.get("content") or self.no_content
            message = message | {"content": content, "tool_calls": list(map(self._call, calls))}
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"].get("arguments")
        arguments = _as_text(arguments) if self.arguments_as_text else _as_object(arguments)
        function = {"name": name, "arguments": arguments}
        return {"id": self._id(call.get("id") or ""), "type": "function", "function": function}

    def _id(self, given: str) -> str:
        if not self.short_ids or re.fullmatch(SHORT_ID, given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


@dataclass(frozen=True)
class DefaultTools:
    """For any other template: tools, calls and results become the text of ordinary messages."""

    has_system_turn: bool
    calls: CallFormat = DEFAULT_CALLS

    def adapt(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        """The messages to give the template, which gets no tools."""
        adapted: list[Message] = []
        follows_results = False
        for message, results in _with_results(messages):
            if follows_results and message["role"] == "user":  # Many templates insist that roles alternate.
                adapted[-1] = message | {"content": f"{adapted[-1]['content']}\n\n{message['content']}"}
            else:
                adapted.append(self._with_calls_as_text(message))
            if follows_results := bool(results):
                adapted.append({"role": "user", "content": "\n".join(map(_result_as_text, results))})
        return self._with_tools_prompt(adapted, tools) if tools else adapted, []

    def _with_calls_as_text(self, message: Message) -> Message:
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        if not functions:
            return message
        calls = self.calls.write([(one["name"], _as_text(one.get("arguments"))) for one in functions])
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message.get("content"), calls]))}

    def _with_tools_prompt(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.calls.write([("tool_name", '{"parameter": "value"}')])
        prompt = TOOLS_PROMPT.format(tools=listed, example=example)
        first, *rest = messages
        if not self.has_system_turn:
            at = next((index for index, turn in enumerate(messages) if turn["role"] == "user"), 0)
            changed = messages[at] | {"content": f"{prompt}\n\n{messages[at]['content']}"}
            return [*messages[:at], changed, *messages[at + 1 :]]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
        return [{"role": "system", "content": prompt}, *messages]


def uses_tools(messages: list[Message]) -> bool:
    """Whether there is a call or a result among them."""
    return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)


def with_arguments_read(message: Message) -> Message:
    """The message, with the arguments of its calls as objects wherever they are valid."""
    if not message.get("tool_calls"):
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _as_object(call["function"].get("arguments"))}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message that is no result, and the results that follow it, with the names of their tools.

    Most templates show no ids, so only its place tells which call a result is for. They are therefore put in
    the order of the calls.
    """
    turns: list[tuple[Message, list[Message]]] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result:
            turns += [(message, []) for message in group]
            continue
        if not turns:
            raise ChatError("the first one is a tool's result, which must follow its call")
        message, results = turns[-1]
        results += _in_order_of(message.get("tool_calls") or [], list(group))
    return turns


def _in_order_of(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    """Some clients give calls no ids, or all the same one, and their results then count in order."""
    places: dict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        places[call.get("id")].append(place)
    placed = []
    for result in results:
        if own := places.get(result.get("tool_call_id")):
            place = own.popleft() if len(own) > 1 else own[0]
            placed.append((place, {"name": calls[place]["function"]["name"]} | result))
        else:
            placed.append((len(calls), result))
    return [result for _, result in sorted(placed, key=lambda pair: pair[0])]


def _one_call_a_turn(message: Message, results: list[Message]) -> list[Message]:
    """Parallel calls as a turn each, for a template that takes no more."""
    turns: list[Message] = []
    unclaimed = deque(results)
    for position, call in enumerate(message["tool_calls"]):
        turns.append((message if position == 0 else {"role": "assistant"}) | {"tool_calls": [call]})
        if unclaimed and unclaimed[0].get("tool_call_id") in (None, call.get("id")):
            turns.append(unclaimed.popleft())
    return [*turns, *unclaimed]


def _result_as_text(result: Message) -> str:
    text = result["content"].replace("</tool_response>", "<\\/tool_response>")  # It cannot end itself.
    return f"<tool_response>\n{text}\n</tool_response>"


def _as_text(arguments: str | dict[str, Any] | None) -> str:
    """The arguments with the spacing that the model is held to, however a client has rewritten them."""
    value = _as_object(arguments)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_object(arguments: str | dict[str, Any] | None) -> str | dict[str, Any]:
    """Text that is no JSON object stays text, since agents send back a call that was cut, to try again."""
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) and not is_too_deep(value) else arguments
