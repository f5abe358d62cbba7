"""Reads names and arguments out of the text of a turn's calls, as it arrives."""

import re

from gptserve.engine.chat import parts
from gptserve_model.chat.formats import ARGUMENTS, NAME, SLOT_PATTERNS, SLOTS, CallFormat
from gptserve_model.chat.messages import TOOL_NAME


class CallReader:
    """The grammar has checked the text, so this only finds where each name and each JSON object lies."""

    def __init__(self, format: CallFormat) -> None:
        head, _, tail = format.call.partition(ARGUMENTS)
        self._head = re.compile(r"\s*" + _regex(format.opening + head) + r"(?=\{)")
        self._later_head = re.compile(_regex(f"{format.separator or ''}{head}") + r"(?=\{)")
        self._tail = re.compile(_regex(tail))
        self._name_is_first = NAME in head
        self._read = self._read_head
        self._unread = self._held_arguments = ""
        self._depth, self._in_string, self._escaped = 0, False, False
        self.has_whole_call = False

    def read(self, text: str) -> str:
        """The names and arguments that this text completes, with the marks of `parts`."""
        return self._read(text)

    def _read_head(self, text: str) -> str:
        """A call starts only with its first brace, since clients take no arguments for an empty object."""
        self._unread += text
        if not (head := self._head.match(self._unread)):
            return ""
        rest, self._unread = self._unread[head.end() :], ""
        self._head, self._read = self._later_head, self._read_arguments
        return (_start(head[1]) if self._name_is_first else "") + self._read(rest)

    def _read_arguments(self, text: str) -> str:
        end = self._end_of_object(text)
        arguments = text[:end]
        if not self._name_is_first:
            self._held_arguments += arguments
            arguments = ""
        if end is None:
            return arguments
        self._read = self._read_tail
        return arguments + parts.CALL_END * self._name_is_first + self._read(text[end:])

    def _read_tail(self, text: str) -> str:
        self._unread += text
        if not (tail := self._tail.match(self._unread)):
            return ""
        rest, self._unread = self._unread[tail.end() :], ""
        call = "" if self._name_is_first else _start(tail[1]) + self._held_arguments + parts.CALL_END
        self._held_arguments, self._read, self.has_whole_call = "", self._read_head, True
        return call + self._read(rest)

    def _end_of_object(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if not self._depth:
                    return index + 1
        return None


def _start(name: str) -> str:
    return parts.NAME + name + parts.ARGUMENTS


def _regex(text: str) -> str:
    """Matches a part of a format, with a group for each name. White space may be missing."""
    patterns = SLOT_PATTERNS | {NAME: f"({TOOL_NAME})"}
    return "".join(
        patterns.get(piece) or r"\s*".join(map(re.escape, re.split(r"\s+", piece)))
        for piece in SLOTS.split(text)
    )
