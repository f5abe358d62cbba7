"""Finds stop strings in a text as it grows, and holds back whatever could become one."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from gptserve_model.tokenizers.tokenizer import Tokenizer

SURROGATES = range(0xD800, 0xE000)  # No decoded text has one, so they can stand for hidden special tokens.


class StopStrings:
    """One answer's stop strings. A hidden token that one of them names goes in as its `stand_ins` entry."""

    def __init__(
        self, tokenizer: Tokenizer | None, stops: Sequence[str], keep_stop: bool, keep_special: bool
    ) -> None:
        self.stopped = False
        self.stand_ins = _stand_ins(tokenizer, stops) if tokenizer and stops and not keep_special else {}
        self._tokenizer, self._keep_stop = tokenizer, keep_stop
        self.matched: str | None = None  # This is the one that ended the text, as it was given.
        self._as_given = {form: stop for stop in stops for form in (stop, self._with_stand_ins(stop))}
        self._stops = _shortest(self._as_given)
        self._held = ""

    def release(self, new: str, may_stop: bool) -> str:
        """The text that is now known to come before any stop string."""
        text, stops = self._held + new, self._stops
        if not stops:
            return text
        if self.stopped:
            return ""
        safe = len(text)
        for at in range(len(text)):
            # A stop that the rest begins with sorts just before it, and one that it could become just after.
            index = bisect_right(stops, rest := text[at:])
            if may_stop and index and rest.startswith(stop := stops[index - 1]):
                end = at + len(stop)
                if end > len(self._held):  # Otherwise it was complete before `min_tokens` had passed.
                    self.stopped, self.matched, self._held = True, self._as_given[stop], ""
                    return self._visible(text[: end if self._keep_stop else at])
            if at < safe and index < len(stops) and stops[index].startswith(rest):
                safe = at
        self._held = text[safe:]
        return self._visible(text[:safe])

    def flush(self) -> str:
        """What was held back, now that nothing follows it."""
        held, self._held = self._held, ""
        return self._visible(held)

    def _with_stand_ins(self, stop: str) -> str:
        for token, stand_in in self.stand_ins.items():
            assert self._tokenizer
            stop = stop.replace(self._tokenizer.label(token), stand_in)
        return stop

    def _visible(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self.stand_ins else text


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
