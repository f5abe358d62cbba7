"""Turns tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from gptserve_model.tokenizers.tokenizer import Tokenizer

SURROGATES = range(0xD800, 0xE000)  # No decoded text has one, so they can stand for hidden special tokens.


class TextStream:
    """One answer's text, released token by token."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int],
        stops: Sequence[str],
        verbatim: bool = False,
        keep_stop: bool = False,
        keep_special: bool = False,
        min_tokens: int = 0,
    ) -> None:
        """The text continues `prompt`: it may complete a character, and keeps a space unless it comes first.

        A `verbatim` text is just the bytes of its tokens, which is what a grammar has checked.
        """
        self.stopped = False
        self._tokenizer, self._keep_stop, self._keep_special = tokenizer, keep_stop, keep_special
        self._unstoppable_tokens = min_tokens
        self._stand_ins = _stand_ins(tokenizer, stops) if tokenizer and stops and not keep_special else {}
        self._stops = _shortest([*stops, *map(self._with_stand_ins, stops)])
        self._given_stops, self._matched = stops, ""
        self._held = ""
        # With no stop string, most tokens need no more than a lookup.
        self._between_characters, self._whole_texts = False, tokenizer.whole_texts if tokenizer else {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = False
        if tokenizer and not verbatim:
            self._at_start = not any(map(tokenizer.piece, prompt))
            self._decoder.decode(b"".join(map(tokenizer.piece, prompt[-3:])))

    @property
    def inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the text, as it was given."""
        return next((s for s in self._given_stops if self._matched in (s, self._with_stand_ins(s))), None)

    def push(self, token: int) -> str:
        """The text that this token releases."""
        if self._between_characters and (text := self._whole_texts.get(token)):
            return text
        if self._tokenizer is None:
            return ""
        if self._keep_special and token in self._tokenizer.special_ids:
            piece, self._at_start = self._tokenizer.label(token).encode(), False
        else:
            piece = self._tokenizer.piece(token, self._at_start)
        if self._at_start:
            self._at_start = not self._tokenizer.piece(token)
        text = self._decoder.decode(piece)
        if not self._stops:
            self._between_characters = not (self._at_start or self.inside_character)
            return text
        text = self._release(text + self._stand_ins.get(token, ""), may_stop=self._unstoppable_tokens <= 0)
        self._unstoppable_tokens -= 1
        return text

    def flush(self) -> str:
        """What was held back, now that nothing follows it."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True), may_stop=self._unstoppable_tokens < 0)
        return text + self._visible(self._held)

    def _release(self, new: str, may_stop: bool) -> str:
        text, stops = self._held + new, self._stops
        safe = len(text)
        for at in range(len(text)):
            # A stop that the rest begins with sorts just before it, and one that it could become just after.
            index = bisect_right(stops, rest := text[at:])
            if may_stop and index and rest.startswith(stop := stops[index - 1]):
                end = at + len(stop)
                if end > len(self._held):  # Otherwise it was complete before `min_tokens` had passed.
                    self.stopped, self._matched, self._held = True, stop, ""
                    return self._visible(text[: end if self._keep_stop else at])
            if at < safe and index < len(stops) and stops[index].startswith(rest):
                safe = at
        self._held = text[safe:]
        return self._visible(text[:safe])

    def _with_stand_ins(self, stop: str) -> str:
        for token, stand_in in self._stand_ins.items():
            assert self._tokenizer
            stop = stop.replace(self._tokenizer.label(token), stand_in)
        return stop

    def _visible(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._stand_ins else text


def _stand_ins(tokenizer: Tokenizer, stops: Iterable[str]) -> dict[int, str]:
    """A character for each special token that a stop string names, so that it can match while hidden."""
    all_stops = "\0".join(stops)
    named = (token for token in tokenizer.special_ids if tokenizer.label(token) in all_stops)
    return dict(zip(named, map(chr, SURROGATES), strict=False))


def _shortest(stops: Iterable[str]) -> list[str]:
    """Sorted, and without those that begin with another, since the shorter one always comes first."""
    kept: list[str] = []
    for stop in sorted(stops):
        if not (kept and stop.startswith(kept[-1])):
            kept.append(stop)
    return kept
