"""Makes a tokenizer for a corpus, and turns the corpus into ids."""

import itertools
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from gptserve_model.training.data.texts import Part, Texts, pieces

Ids = Iterator[NDArray[Any]]
Reader = Callable[[], Iterable[Part]]  # Each call reads a text again.
# Set by hand, to bound the trainer's memory. docs/performance.md gives what a new BPE then takes.
BPE_SAMPLE_CHARACTERS = 16 << 20
BATCH_PIECES = 16  # Set by hand, so that the tokenizer has a piece for each of its threads.
EOS_POINT = sys.maxunicode + 1  # This stands for the end of a text among code points.
ASCII_EOS_POINT = 0x80  # This does so in ASCII, where a character is one byte.


@dataclass(frozen=True)
class Encoder:
    """A tokenizer, and the way from documents to its ids."""

    tokenizer: Tokenizer
    ids: Callable[[Iterable[Part]], Ids]


def by_character(parts: Iterable[Part]) -> Encoder:
    """A token for each character of `parts`. A table gives the ids far faster than the tokenizer would."""
    characters = _characters(parts)
    tokenizer = Tokenizer.from_characters(*characters)
    table = np.zeros(EOS_POINT + 1, np.uint32)
    points = [*map(ord, characters), EOS_POINT]
    table[points] = np.array([tokenizer.id_of(token) for token in [*characters, END_OF_TEXT]])
    ascii_table = np.append(table[:ASCII_EOS_POINT], table[EOS_POINT])

    def look_up(piece: str) -> NDArray[np.uint32]:
        if piece.isascii():
            return ascii_table.take(np.frombuffer(_ascii_points(piece), np.uint8))
        return table.take(_code_points(piece))

    return Encoder(tokenizer, lambda text: map(look_up, pieces(text, END_OF_TEXT)))


def _characters(parts: Iterable[Part]) -> list[str]:
    seen = np.zeros(EOS_POINT + 1, bool)
    known_ascii = bytes([ASCII_EOS_POINT])
    for piece in pieces(parts, END_OF_TEXT):
        if piece.isascii():
            known_ascii += bytes(set(_ascii_points(piece).translate(None, known_ascii)))
        else:
            seen[_code_points(piece).astype(np.intp)] = True
    seen[list(known_ascii[1:])] = True
    return [chr(point) for point in np.flatnonzero(seen[:-1])]


def _ascii_points(text: str) -> bytes:
    return text.encode().replace(END_OF_TEXT.encode(), bytes([ASCII_EOS_POINT]))


def _code_points(text: str) -> NDArray[np.uint32]:
    documents = unicodedata.normalize("NFC", text).split(END_OF_TEXT)
    end = EOS_POINT.to_bytes(4, "little")
    return np.frombuffer(end.join(document.encode("utf-32-le") for document in documents), "<u4")


def by_bpe(read: Reader, vocab_size: int) -> Encoder:
    """A byte-level BPE, trained on pieces from all through the text."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.normalizer = normalizers.NFC()
    inner.decoder = decoders.ByteLevel()
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stride = 1 + sum(map(len, pieces(read(), END_OF_TEXT))) // BPE_SAMPLE_CHARACTERS
    sample = itertools.islice(pieces(read(), END_OF_TEXT), 0, None, stride)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(
        (document for piece in sample for document in piece.split(END_OF_TEXT)), trainer
    )
    return by_tokenizer(Tokenizer(inner.to_str()), END_OF_TEXT)


def by_tokenizer(tokenizer: Tokenizer, separator: str) -> Encoder:
    """An existing tokenizer, with `separator` between documents."""

    def ids(parts: Iterable[Part]) -> Ids:
        remaining = pieces(parts, separator)
        while batch := list(itertools.islice(remaining, BATCH_PIECES)):
            try:
                encoded = tokenizer.encode_parts(batch)
            except TextError as error:
                raise MissingTokenError(str(error)) from None
            yield from map(np.array, encoded)

    return Encoder(tokenizer, ids)


class MissingTokenError(TextError):
    """Text that an existing tokenizer cannot spell."""


def find_missing_token(texts: Texts, tokenizer: Tokenizer) -> None:
    """Raise an error that names the first line that `tokenizer` cannot spell, if there is one."""
    for file in texts.files:
        for number, text in texts.numbered_lines(file):
            try:
                tokenizer.encode(unicodedata.normalize("NFC", text.replace(END_OF_TEXT, "")))
            except TextError as error:
                raise TextError(f"{file.name}, line {number}: {error}") from None
