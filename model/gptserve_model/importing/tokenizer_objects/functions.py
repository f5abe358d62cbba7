"""An author's `encode` and `decode`, as the authority that a tokenizer of ours is checked against."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import PROBES, Tokenizer

# Set by hand: every token of a small vocabulary comes up, in well under a second.
SAMPLES, SAMPLE_TOKENS = 64, 32


@dataclass(frozen=True)
class Functions:
    """Text to ids, and ids to text. The ids may be lists or tensors."""

    encode: Callable[[str], Any]
    decode: Callable[[Any], Any]

    def texts(self, rows: int) -> dict[int, str]:
        """What each id decodes to alone. The ids that only pad the embedding usually raise."""
        texts = {}
        for id_ in range(rows):
            with suppress(Exception):  # The author's code can raise anything.
                if text := self._text([id_]):
                    texts[id_] = text
        return texts

    def difference_from(self, tokenizer: Tokenizer) -> str | None:
        """An example of what `tokenizer` does otherwise, if the samples show one."""
        compared = 0
        for text in self._samples(tokenizer):
            try:
                expected = self._ids(text)
                decoded = self._text(expected)
            except Exception:  # A small vocabulary lacks some characters of the probes.
                continue
            try:
                ids = tokenizer.encode(text)
            except TextError:
                if decoded != text:  # They drop or replace what they lack, and we refuse it.
                    continue
                return f"{text[:40]!a} is {expected[:12]}, and gptserve would have no token for it"
            if expected not in (ids, tokenizer.encode(text, with_bos=False)):
                return f"{text[:40]!a} is {expected[:12]}, and gptserve would read it as {ids[:12]}"
            # Words may be joined with other spaces, which changes nothing that the model sees.
            ours = tokenizer.decode(expected)
            if not tokenizer.special_ids & set(expected) and ours.replace(" ", "") != decoded.replace(
                " ", ""
            ):
                return f"{expected[:12]} is {decoded[:40]!a}, and gptserve would write {ours[:40]!a}"
            compared += 1
        return None if compared else "they fail on every text that was tried"

    def _samples(self, tokenizer: Tokenizer) -> Iterator[str]:
        yield from PROBES
        ordinary, generator = sorted(tokenizer.ids - tokenizer.special_ids), random.Random(0)
        for _ in range(SAMPLES):
            with suppress(Exception):  # Random bytes are not always text.
                yield self._text(generator.choices(ordinary, k=SAMPLE_TOKENS))

    def _ids(self, text: str) -> list[int]:
        ids = self.encode(text)
        ids = getattr(ids, "ids", ids)
        return [int(id_) for id_ in (ids.reshape(-1) if hasattr(ids, "reshape") else ids)]

    def _text(self, ids: list[int]) -> str:
        try:
            text = self.decode(ids)
        except (AttributeError, TypeError):
            text = self.decode(torch.tensor(ids, device="cpu"))
        if not isinstance(text, str):
            raise TypeError(f"decode returned a {type(text).__name__}")
        return text
