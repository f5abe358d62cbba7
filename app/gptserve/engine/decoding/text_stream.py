"""Turns tokens into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

from gptserve.engine.decoding.stop_strings import StopStrings
from gptserve_model.tokenizers.tokenizer import Tokenizer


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
        self._tokenizer, self._keep_special = tokenizer, keep_special
        self._unstoppable_tokens = min_tokens
        self._stops = StopStrings(tokenizer, stops, keep_stop, keep_special) if stops else None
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
        return self._stops.matched if self._stops else None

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
        text = self._stops.release(text + self._stops.stand_ins.get(token, ""), self._unstoppable_tokens <= 0)
        self._unstoppable_tokens -= 1
        self.stopped = self._stops.stopped
        return text

    def flush(self) -> str:
        """What was held back, now that nothing follows it."""
        text = self._decoder.decode(b"", final=True)
        if not self._stops:
            return text
        text = self._stops.release(text, self._unstoppable_tokens < 0)
        self.stopped = self._stops.stopped
        return text + self._stops.flush()
