"""The parts of an assistant's turn, and the splitter that takes them out of an answer's deltas."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gptserve.engine.results import Completion, Delta, TokenLogprob, Usage

# The engine's thread puts these marks into an answer's text where each part begins, so that deltas merge
# as they always do. They are lone surrogates, which no decoded text has.
REASONING, TEXT, NAME, ARGUMENTS, CALL_END = "\udfe0", "\udfe1", "\udfe2", "\udfe3", "\udfe4"
MARKS = re.compile(f"([{REASONING}-{CALL_END}])")

TurnEnd = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Reasoning:
    """A piece of what the model thinks before it answers."""

    text: str


@dataclass(slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(slots=True)
class CallStart:
    """A call has begun. The calls of a turn count from 0."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class CallArguments:
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


@dataclass(slots=True)
class CallEnd:
    """A call's arguments are whole and valid. A call that is cut short has no end."""

    index: int


Part = Reasoning | Text | CallStart | CallArguments | CallEnd


@dataclass
class ToolCall:
    """A call, with its arguments as JSON text. Unless it is `complete`, that text was cut short."""

    id: str
    name: str
    arguments: str = ""
    complete: bool = False

    def for_message(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass
class ChatCompletion:
    """A whole turn of the assistant."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: TurnEnd
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    model: str
    seed: int
    usage: Usage

    @property
    def message(self) -> dict[str, Any]:
        """The turn in OpenAI's shape, which can be added to the conversation."""
        content = self.text or (None if self.tool_calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.for_message() for call in self.tool_calls]
        return message


class Splitter:
    """Takes one answer's deltas in order. Its parts are reasoning, then text, and then calls."""

    def __init__(self, marked: bool, finishers: Mapping[str, Callable[[str], str]]) -> None:
        """The arguments of a tool that has one of the `finishers` are held until they can go through it."""
        self._marked, self._mark, self._calls = marked, TEXT, 0
        self._finishers, self._tool, self._held_arguments = finishers, "", ""

    def split(self, delta: Delta) -> list[Part]:
        """The parts in this delta, none of which is empty."""
        if not self._marked or (self._mark == TEXT and delta.text.isascii()):  # No mark is ASCII.
            return [Text(delta.text)] if delta.text else []
        parts: list[Part] = []
        for position, piece in enumerate(MARKS.split(delta.text)):
            if position % 2:
                self._mark = piece
                if piece == CALL_END:
                    parts += [*self._release_arguments(are_whole=True), CallEnd(self._calls - 1)]
            elif self._mark == ARGUMENTS and self._tool in self._finishers:
                self._held_arguments += piece
            elif piece:
                parts.append(self._part(piece))
        if isinstance(delta, Completion):
            parts += self._release_arguments(are_whole=False)
        return parts

    def finish_reason(self, end: Completion) -> TurnEnd:
        """Why the turn ended, once `end` has been split. Whatever cut a call short, that is `length`."""
        if end.finish_reason == "length" or self._mark in (NAME, ARGUMENTS):
            return "length"
        return "tool_calls" if self._calls else "stop"

    def whole(self, answer: Completion) -> ChatCompletion:
        """The turn, from an answer that was not streamed."""
        return self.gathered(self.split(answer), answer)

    def gathered(self, parts: list[Part], answer: Completion) -> ChatCompletion:
        """The turn, from all the parts that an answer has been split into."""
        text, reasoning, calls = "", "", []
        for part in parts:
            match part:
                case Text():
                    text += part.text
                case Reasoning():
                    reasoning += part.text
                case CallStart():
                    calls.append(ToolCall(part.id, part.name))
                case CallArguments():
                    calls[part.index].arguments += part.text
                case CallEnd():
                    calls[part.index].complete = True
        return ChatCompletion(
            text, reasoning, calls, self.finish_reason(answer),
            answer.token_ids, answer.logprobs, answer.model, answer.seed, answer.usage,
        )  # fmt: skip

    def _release_arguments(self, are_whole: bool) -> list[Part]:
        text, self._held_arguments = self._held_arguments, ""
        if not text:
            return []
        return [CallArguments(self._calls - 1, self._finishers[self._tool](text) if are_whole else text)]

    def _part(self, piece: str) -> Part:
        if self._mark == TEXT:
            return Text(piece)
        if self._mark == REASONING:
            return Reasoning(piece)
        if self._mark == ARGUMENTS:
            return CallArguments(self._calls - 1, piece)
        self._calls, self._tool = self._calls + 1, piece  # A name is always written whole.
        return CallStart(self._calls - 1, f"call_{secrets.token_hex(12)}", piece)
