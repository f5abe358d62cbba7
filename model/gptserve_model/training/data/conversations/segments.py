"""A tokenizer that does not tokenize a conversation's earlier turns again for each of its answers."""

import re
from contextlib import suppress

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer


class SegmentTokenizer(Tokenizer):
    """Cuts a text before special tokens, where the tokenizer would cut it too, and remembers the segments."""

    def __init__(self, definition: str) -> None:
        super().__init__(definition)
        # A token that could lie inside another is not always read as itself.
        inner_letters = {letter for token in self.added.values() for letter in token.content[1:]}
        names = [
            token.content
            for token in self.added.values()
            if token.special and not (token.single_word or token.normalized)
            if token.content[0] not in inner_letters and not token.content[0].isspace()
        ]
        # A token with lstrip swallows the white space before it, which a cut there would keep from it.
        takers = [token.content for token in self.added.values() if token.lstrip]
        names = [name for name in names if not any(taker.startswith(name) for taker in takers)]
        self._boundary = re.compile(f"(?={'|'.join(map(re.escape, names))})" if names else "(?!)")
        self._known: dict[str, list[int]] = {}

    def prepare(self, texts: list[str]) -> None:
        """Tokenize the segments of these texts together, on every core, and forget all earlier ones."""
        segments = list({segment for text in texts for segment in self._boundary.split(text)})
        self._known = {}
        with suppress(TextError):  # It is raised again for the conversation that has the fault.
            self._known = dict(zip(segments, super().encode_parts(segments), strict=True))

    def encode_parts(self, texts: list[str]) -> list[list[int]]:
        return list(map(self._encode_text, texts))

    def _encode_text(self, text: str) -> list[int]:
        ids: list[int] = []
        for segment in self._boundary.split(text):
            if segment not in self._known:
                (self._known[segment],) = super().encode_parts([segment])
            ids += self._known[segment]
        return ids
