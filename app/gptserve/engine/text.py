"""Turns tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from gptserve_model.tokenizer import Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = sorted(stops)
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = True
        if tokenizer:
            self._at_start = not any(map(tokenizer.piece, prompt))
            # A prompt of ids may end inside a character, which the answer then completes.
            self._decoder.decode(b"".join(map(tokenizer.piece, prompt[-3:])))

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
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
