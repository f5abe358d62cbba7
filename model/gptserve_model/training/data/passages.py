"""Cuts long documents into stretches, so that a split can take some from all through them.

This is content-defined chunking: the text before a break decides whether it is cut there.
So copies are cut alike, and a text that is quoted inside another is soon cut alike too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gptserve_model.training.data.splitting import WHITE_SPACE, digest_of_letters, letters_of
from gptserve_model.training.data.texts import Part

SCORED_LETTERS = 8  # So many letters before a break give its score, since they fit in one integer.
MIN_STRETCH_LETTERS = 4 * SCORED_LETTERS
GOLDEN_RATIO_64 = np.uint64(0x9E3779B97F4A7C15)  # This is the multiplier of Fibonacci hashing.
SPACES = WHITE_SPACE.replace(b"\n", b"")
SENTENCE_ENDS = list(b".!?")


# A whole document or a stretch of a long one: the document's number, the text in UTF-8, and its digest.
Passage = tuple[int, bytes, int]


@dataclass(frozen=True)
class PassageSizes:
    """Both count letters, which are the bytes that are not white space."""

    whole: int  # A document up to this size is never cut.
    stretch: int  # A stretch is from a quarter of this to a little over twice it.


def passages(parts: Iterable[Part], sizes: PassageSizes) -> Iterator[Passage]:
    """All of the text, in order."""
    document = 0
    pending = b""
    is_long = False
    for begins, text in parts:
        if begins:
            if pending:
                yield document, pending, digest_of_letters(letters_of(pending))
            document += 1
            pending = b""
            is_long = False
        pending += text.encode()
        is_long = is_long or (len(pending) > sizes.whole and len(letters_of(pending)) > sizes.whole)
        if is_long:
            for stretch in (stretches := _Stretches(pending, sizes.stretch)):
                yield document, *stretch
            pending = stretches.rest
    if pending:
        yield document, pending, digest_of_letters(letters_of(pending))


class _Stretches:
    """The stretches of a text, with their digests, as far as more text could not move a cut."""

    def __init__(self, text: bytes, size: int) -> None:
        self._text = text
        self._shortest, self._longest = size // 4, 2 * size
        lines = letters_of(text, SPACES)
        self._letters = lines.replace(b"\n", b"")
        self._start = self._start_letter = 0  # The next stretch begins at this byte, and at this letter.

        self._line_ends = _newlines(text) + 1
        self._line_end_letters = _newlines(lines) - np.arange(len(self._line_ends))
        is_blank = np.diff(self._line_end_letters, prepend=-1) == 0
        self._line_scores = self._scores(self._line_end_letters, is_blank)

    @property
    def rest(self) -> bytes:
        """What the stretches so far have left."""
        return self._text[self._start :]

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        while len(self._letters) - self._start_letter > self._longest + self._shortest:
            end, end_letter = self._line_break() or self._word_break()
            digest = digest_of_letters(self._letters[self._start_letter : end_letter])
            yield self._text[self._start : end], digest
            self._start, self._start_letter = end, end_letter

    def _line_break(self) -> tuple[int, int] | None:
        """The byte and the letter at the best end of a paragraph within reach, or else of a line."""
        reach = self._start_letter + self._shortest, self._start_letter + self._longest
        first, last = self._line_end_letters.searchsorted(reach)
        if first == last:
            return None
        best = first + _last_highest(self._line_scores[first:last])
        return int(self._line_ends[best]), int(self._line_end_letters[best])

    def _word_break(self) -> tuple[int, int]:
        """The same for the best end of a sentence, or else of a word, or else the last character."""
        text = np.frombuffer(self._text, np.uint8, offset=self._start)
        length = 2 * self._longest
        while len(places := np.flatnonzero(_is_letter(text[:length]))) < self._longest:
            length *= 2
        places = places[self._shortest - 1 : self._longest]
        before, after = places[:-1], places[1:]
        (breaks,) = np.nonzero(after - before > 1)
        if not len(breaks):
            last = len(after) - 1
            while text[after[last]] & 0xC0 == 0x80:  # The later bytes of a UTF-8 character begin with 10.
                last -= 1
            breaks = np.array([last])
        letters = self._start_letter + self._shortest + breaks
        ends_sentence = (text[before[breaks], None] == SENTENCE_ENDS).any(axis=1)
        best = _last_highest(self._scores(letters, ends_sentence))
        return self._start + int(after[breaks[best]]), int(letters[best])

    def _scores(self, letters: NDArray[np.intp], preferred: NDArray[np.bool_]) -> NDArray[np.uint64]:
        """A hash of the text before each of these letters, with the top bit set for the preferred ones."""
        if len(self._letters) < SCORED_LETTERS:
            return np.zeros(len(letters), np.uint64)
        count = len(self._letters) - SCORED_LETTERS + 1
        words: NDArray[np.uint64] = np.ndarray(count, "<u8", self._letters, strides=(1,))
        hashes: NDArray[np.uint64] = words[np.maximum(letters - SCORED_LETTERS, 0)] * GOLDEN_RATIO_64
        return hashes >> np.uint64(1) | preferred.astype(np.uint64) << np.uint64(63)


def _last_highest(scores: NDArray[np.uint64]) -> int:
    """Taking the last of equals keeps a run of blank lines together."""
    return len(scores) - 1 - int(scores[::-1].argmax())


def _newlines(text: bytes) -> NDArray[np.intp]:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))


def _is_letter(text: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """False for the bytes of WHITE_SPACE, which are the space and those from tab to carriage return."""
    is_letter: NDArray[np.bool_] = (text != ord(" ")) & ((text < ord("\t")) | (text > ord("\r")))
    return is_letter
