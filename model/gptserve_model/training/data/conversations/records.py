"""Reads the records of JSON Lines or of one JSON array, holding only one of them at a time."""

import json
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from gptserve_model.errors import TextError
from gptserve_model.training.data.texts import PIECE_CHARACTERS, TextFile

# Files that were joined end to end have a BOM at the start of each part.
NOT_SPACE = re.compile(r"[^\s\ufeff]")
LONGEST_CUT_WORD = len(r"\ud83e\udd8a")  # An error this near the end of a piece may come from the cut.


@dataclass(frozen=True)
class Record:
    """One JSON value of a file."""

    where: str  # Messages call it this, as in "talks.jsonl, line 3".
    value: Any


def read_records(file: TextFile) -> Generator[Record, None, None]:
    """The values of a file in order, with an array at the top giving its items. They may span lines."""
    with file.open() as text:
        reader = _Reader(text, file)
        while first := reader.peek():
            if first == "[":
                yield from _items(reader, file)
            else:
                yield reader.record(f"{file.name}, line {reader.line}")


def _items(reader: "_Reader", file: TextFile) -> Iterator[Record]:
    reader.skip()
    number = 0
    while reader.peek() != "]":
        number += 1
        where = f"{file.name}, item {number} (line {reader.line})"
        if not reader.peek():
            raise TextError(f"{where}: the file ends inside its array, so it may have been cut short")
        yield reader.record(where)
        if reader.peek() == ",":
            reader.skip()
        elif not reader.peek():
            raise TextError(f"{where} is the last, and the array is not closed, so the file may be cut short")
        elif reader.peek() != "]":
            raise TextError(f"{where} is followed by neither a comma nor the end of the array")
    reader.skip()


def _constant(name: str) -> float | None:
    """pandas holds an empty cell as NaN, and Python's JSON writes that as it is."""
    return None if name == "NaN" else float(name)


class _Reader:
    """A window on a text, which grows to hold one value."""

    def __init__(self, text: TextIO, file: TextFile) -> None:
        self.line = 1
        self._text, self._file = text, file
        self._window, self._at = "", 0
        self._decoder = json.JSONDecoder(parse_constant=_constant)

    def peek(self) -> str:
        """Move to the next character that is not white space, and give it, or nothing at the end."""
        while not (found := NOT_SPACE.search(self._window, self._at)):
            self._move_to(len(self._window))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self) -> None:
        self._at += 1

    def record(self, where: str) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._window) - LONGEST_CUT_WORD
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                line = self.line + self._window.count("\n", self._at, error.pos)
                place = "" if line == self.line else f", on line {line}"
                raise TextError(f"{where} is not JSON ({error.msg.removesuffix(' at')}{place})") from None
            except (ValueError, RecursionError):
                raise TextError(f"{where} is not JSON (too large)") from None
            self._move_to(end)
            return Record(where, value)

    def _move_to(self, position: int) -> None:
        self.line += self._window.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubling the window keeps the time to read a long value linear."""
        more = self._text.read(max(PIECE_CHARACTERS, len(self._window) - self._at))
        if more:
            self._window = self._window[self._at :] + self._file.refuse_nul(more)
            self._at = 0
        return bool(more)
