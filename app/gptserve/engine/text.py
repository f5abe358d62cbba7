"""Turns tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from gptserve_model.tokenizer import Tokenizer


class TextStream:
    def __init__(
        self, tokenizer: Tokenizer | None, prompt: Sequence[int], stops: Iterable[str], apart: bool = False
    ) -> None:
        """A prompt of ids may end inside a character, which the answer completes unless it stands `apart`."""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops: list[str] = []
        for stop in sorted(stops):
            if not (
                self._stops and stop.startswith(self._stops[-1])
            ):  # or the shorter one always comes first
                self._stops.append(stop)
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = True
        if tokenizer:
            self._at_start = not any(map(tokenizer.piece, prompt))
            self._decoder.decode(b"".join(map(tokenizer.piece, () if apart else prompt[-3:])))

    @property
    def inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token: int) -> str:
        """The text that this token releases."""
        if self._tokenizer is None:
            return ""
        piece = self._tokenizer.piece(token, self._at_start)
        if self._at_start:
            self._at_start = not self._tokenizer.piece(token)
        text = self._decoder.decode(piece)
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """What was held back, now that nothing follows it."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        return text + self._held

    def _release(self, new: str) -> str:
        text, stops = self._held + new, self._stops
        safe = len(text)
        for at in range(len(text)):
            # A stop that the rest begins with sorts just before it, and one that it could become just after.
            index = bisect_right(stops, rest := text[at:])
            if index and rest.startswith(stops[index - 1]):
                self.stopped, self._held = True, ""
                return text[:at]
            if at < safe and index < len(stops) and stops[index].startswith(rest):
                safe = at
        self._held = text[safe:]
        return text[:safe]
