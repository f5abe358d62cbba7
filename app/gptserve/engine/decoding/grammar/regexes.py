"""Translates a regular expression from Python's syntax into llguidance's, which is Rust's.

The two read `\\w`, `\\s`, case and sets differently, so each class is spelled out. Nested repeats are
made unambiguous on the way, because llguidance's lexer tracks every way to split the text so far.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# A schema's `pattern` is read by JavaScript, Python and Rust validators, which disagree at the edges.
# "narrow" matches only what all of them match, and "wide" whatever any of them does.
Dialect = Literal["python", "narrow", "wide"]
Node = tuple[Any, Any]  # A node is an operation of Python's parser, and its arguments.

SPACES = r"\t-\r\x20\xA0\u1680\u2000-\u200A\u2028\u2029\u202F\u205F\u3000"
CATEGORIES = {
    "narrow": {"d": "0-9", "w": "0-9A-Z_a-z", "s": SPACES},
    "wide": {
        "d": r"\p{Nd}",
        "w": r"\p{Alphabetic}\p{M}\p{N}\p{Pc}\p{Join_Control}",
        "s": SPACES + r"\x1C-\x1F\x85\uFEFF",
    },
}
CATEGORY_LETTERS = {"DIGIT": "d", "WORD": "w", "SPACE": "s"}
OPPOSITE: dict[Dialect, Dialect] = {"python": "python", "narrow": "wide", "wide": "narrow"}
SURROGATES = range(0xD800, 0xE000)
TURKISH_I = {0x130, 0x131}  # Only Python takes these for cases of i.
ONE_CHARACTER = (_parser.LITERAL, _parser.NOT_LITERAL, _parser.IN, _parser.ANY)
REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)  # Laziness does not change which texts match.
MAX_TRANSLATED_CHARACTERS = 2_000_000  # That is some 900 of Python's \w, which compile in about a second.
MAX_SEPARATOR_PARTS = 6  # The rewritten repeat grows with the square of this.

# Escapes and sets, as Python reads them.
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?", re.DOTALL)
_ESCAPE = re.compile(r"\\[pP](?:\{[^{}]*\}|\w)|\\.", re.DOTALL)


class UnsupportedRegexError(ValueError):
    """The expression has more than one reading, or is too large."""


class _UntranslatableError(Exception):
    """The expression goes to llguidance as it is, which reads it or says what it lacks."""


def translate(regex: str, dialect: Dialect) -> str:
    """The same expression for llguidance. One that Python cannot read is left in Rust's syntax."""
    properties: list[str] = []

    def stand_in(escape: re.Match[str]) -> str:
        # Python has no \p{...}, so each is parsed as a surrogate, which no text holds.
        if escape[0][1] not in "pP":
            return escape[0]
        if escape[0] not in properties:
            properties.append(escape[0])
        if len(properties) > len(SURROGATES):
            raise _UntranslatableError
        return chr(SURROGATES[properties.index(escape[0])])

    if re.search(r"[\ud800-\udfff]|\\(?:u|U0000)[dD][89a-fA-F]", regex.replace("\\\\", "")):
        raise UnsupportedRegexError("it has a surrogate; write the character itself")
    try:
        tree = _parser.parse(_ESCAPE_OR_SET.sub(_plain_set, _ESCAPE.sub(stand_in, regex)))
        return _Translator(dialect, tree.state.flags, properties).sequence(tree)
    except (re.error, OverflowError, RecursionError, _UntranslatableError):
        return regex


def _plain_set(match: re.Match[str]) -> str:
    """Refuse the set operations that only Rust has, and escape what Python would warn of."""
    text = match[0]
    if not text.startswith("["):
        return text
    if operation := re.search(r"\[:\^?[a-z]+:\]|&&|--|~~", _ESCAPE.sub("x", text[1:])):
        raise UnsupportedRegexError(
            f"engines disagree on {operation[0]} inside a set; list the characters, or escape it"
        )
    return "[" + re.sub(r"(\\.)|([\[|])", lambda part: part[1] or "\\" + part[2], text[1:], flags=re.DOTALL)


@dataclass(frozen=True)
class _Translator:
    """Writes a parsed expression, under the flags of the group that it is in."""

    dialect: Dialect
    flags: int
    properties: list[str]

    def sequence(self, nodes: Sequence[Node]) -> str:
        return _joined("", self._node, nodes)

    def _node(self, node: Node) -> str:
        operation, value = node
        if operation in ONE_CHARACTER:
            return self._character(operation, value)
        if operation is _parser.BRANCH:
            return f"(?:{_joined('|', self.sequence, value[1])})"
        if operation is _parser.SUBPATTERN:
            _, added, removed, body = value
            if added & re.UNICODE:
                removed |= re.ASCII
            return replace(self, flags=(self.flags | added) & ~removed).sequence(body)
        if operation in REPEATS:
            return self._repeat(*value)
        if operation is _parser.AT and value in (_parser.AT_BEGINNING, _parser.AT_BEGINNING_STRING):
            return "^"
        if operation is _parser.AT and value in (_parser.AT_END, _parser.AT_END_STRING):
            # Python's $ also matches before a last newline.
            return r"\n?$" if self.dialect == "wide" else "$"
        if operation is _parser.POSSESSIVE_REPEAT:  # Rust would read it as two repeats.
            raise UnsupportedRegexError("possessive repeats, such as a++, are not supported")
        raise _UntranslatableError

    def _repeat(self, least: int, most: int, body: Sequence[Node]) -> str:
        first = max(least - 1, 0)  # This many must come before the one that may be the last.
        words = self._words(body, most - first) if most - first > 1 else None
        if words is None:
            return _repeated(self.sequence(body), least, most)
        if first:
            return _repeated(self.sequence(body), first, first) + words
        return words if least else f"(?:{words})?"

    def _words(self, body: Sequence[Node], most: int) -> str | None:
        """From 1 to `most` words with optional separators, such as `(\\w{1,20} ?){1,30}`; or else None.

        A run of letters can be split into words in many ways. Moving letters to the earlier word
        never takes more words, so only the splits in which an unseparated word is full are kept.
        """
        nodes = [_as_repeat(node) for node in _ungrouped(body)]
        if not 0 < len(nodes) <= MAX_SEPARATOR_PARTS + 1 or any(node[0] not in REPEATS for node in nodes):
            return None
        at = max(range(len(nodes)), key=lambda index: nodes[index][1][:2])
        shortest, longest, letter = nodes[at][1]
        before, after = nodes[:at], nodes[at + 1 :]
        if longest < 2 or not _is_one_character(letter):
            return None
        if any(node[1][0] or not node[1][1] for node in before + after):
            return None

        letters = self.sequence(letter)
        parts = [(self.sequence(inner), limit) for _, (_, limit, inner) in after + before]
        optional = [_repeated(part, 0, limit) for part, limit in parts]
        separators = [
            _repeated(part, 1, limit) + "".join(optional[index + 1 :])
            for index, (part, limit) in enumerate(parts)
        ]
        word = _repeated(letters, shortest, longest)
        earlier = [f"{word}(?:{'|'.join(separators)})"] if separators else []
        if longest < _parser.MAXREPEAT:  # A full word may have to leave the next its shortest length.
            full = max(shortest, min(longest, longest - shortest + 1))
            earlier.append(_repeated(letters, full, longest))
        repeated = _repeated("|".join(earlier), 0, most - 1) if earlier else ""
        return "".join([*optional[len(after) :], repeated, word, *optional[: len(after)]])

    def _character(self, operation: Any, value: Any) -> str:
        if operation is _parser.ANY:
            if self.flags & re.DOTALL:
                return "(?s:.)"
            return r"[^\n\r\u2028\u2029]" if self.dialect == "narrow" else "."
        items = list(value) if operation is _parser.IN else [(_parser.LITERAL, value)]
        negated = operation is _parser.NOT_LITERAL or items[0][0] is _parser.NEGATE
        dialect = OPPOSITE[self.dialect] if negated else self.dialect
        categories = [str(value) for kind, value in items if kind is _parser.CATEGORY]
        ranges = [
            value if kind is _parser.RANGE else (value, value)
            for kind, value in items
            if kind in (_parser.LITERAL, _parser.RANGE)
        ]
        if self.flags & re.IGNORECASE:
            ranges += self._case_variants(ranges, dialect)
        members = [self._category(name, dialect) for name in categories] + [self._range(*r) for r in ranges]
        if any(name.replace("NOT_", "") in categories for name in categories if "NOT_" in name):
            members = [_range(0, sys.maxunicode)]  # A set such as [\s\S] is everything, whatever \s is.
        if operation is _parser.LITERAL and len(members) == 1:
            return members[0]
        return f"[{'^' * negated}{''.join(members)}]"

    def _category(self, name: str, dialect: Dialect) -> str:
        letter, negated = CATEGORY_LETTERS[name.rpartition("_")[2]], "NOT_" in name
        if dialect == "python" or self.flags & re.ASCII:
            members = _python_category(letter, self.flags & re.ASCII)
        else:
            members = CATEGORIES[OPPOSITE[dialect] if negated else dialect][letter]
        return f"[^{members}]" if negated else members

    def _range(self, first: int, last: int) -> str:
        if first == last and first in SURROGATES:
            return self.properties[first - SURROGATES.start]
        if first in SURROGATES or last in SURROGATES:
            raise _UntranslatableError
        return _range(first, last)

    def _case_variants(self, ranges: list[tuple[int, int]], dialect: Dialect) -> list[tuple[int, int]]:
        if any(first in SURROGATES for first, _ in ranges):
            raise _UntranslatableError
        only_ascii = bool(self.flags & re.ASCII)
        codes = {code for first, last in ranges for code in _other_cases(first, last, only_ascii)}
        if dialect == "narrow":
            codes -= TURKISH_I
        return [(code, code) for code in sorted(codes)]


def _ungrouped(nodes: Sequence[Node]) -> list[Node]:
    """The same sequence, without the parentheses that set no flags."""
    flat = []
    for operation, value in nodes:
        is_plain_group = operation is _parser.SUBPATTERN and not any(value[1:3])
        flat += _ungrouped(value[3]) if is_plain_group else [(operation, value)]
    return flat


def _as_repeat(node: Node) -> Node:
    """A choice with an empty option, such as (a|b|), is (a|b)?."""
    operation, value = node
    if operation is _parser.BRANCH and any(value[1]) and not all(value[1]):
        options = [option for option in value[1] if option]
        return _parser.MAX_REPEAT, (0, 1, [(operation, (None, options))])
    return node


def _is_one_character(nodes: Sequence[Node]) -> bool:
    return [operation in ONE_CHARACTER for operation, _ in _ungrouped(nodes)] == [True]


def _joined(separator: str, write: Callable[[Any], str], parts: Sequence[Any]) -> str:
    texts, size = [], 0
    for part in parts:
        texts.append(write(part))
        size += len(texts[-1])
        if size > MAX_TRANSLATED_CHARACTERS:
            raise UnsupportedRegexError("it is too large once its classes are spelled out")
    return separator.join(texts)


def _repeated(text: str, least: int, most: int) -> str:
    # Taking a count from "no limit" leaves a number that no answer reaches.
    return f"(?:{text}){{{least},{most if most < _parser.MAXREPEAT // 2 else ''}}}"


def _range(first: int, last: int) -> str:
    return _escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}"


def _escaped(code: int) -> str:
    return chr(code) if chr(code).isalnum() else f"\\x{{{code:X}}}"


def _other_cases(first: int, last: int, only_ascii: bool) -> list[int]:
    """The characters outside this range that Python matches with it when it ignores case."""
    one, other = _case_pairs()
    wanted = (first <= one) & (one <= last) & ((other < first) | (last < other))
    if only_ascii:
        wanted &= (one < 128) & (other < 128)
    return [int(code) for code in other[wanted]]


@cache
def _case_pairs() -> NDArray[np.int64]:
    """[2, pairs] of code points that are the same letter. None past the first two planes has a case."""
    letters = defaultdict(list)
    for code in range(0x20000):
        if (character := chr(code)).lower() != character or character.upper() != character:
            letters[character.lower()[0].upper()].append(code)
    return np.array([pair for codes in letters.values() for pair in permutations(codes, 2)]).T.copy()


@cache
def _python_category(letter: str, ascii_flag: int) -> str:
    """The ranges of \\d, \\w or \\s, in this Python's version of Unicode."""
    everything = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    runs = re.finditer(f"\\{letter}+", everything, ascii_flag)
    return "".join(_range(run.start(), run.end() - 1) for run in runs)
