"""Makes a tokenizer for a corpus, and turns the corpus into ids."""

import itertools
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from gptserve_model.training.data.texts import Part, Texts, pieces, split_at_ends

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


class Characters:
    """Gathers the characters of a text whose accents are composed."""

    def __init__(self) -> None:
        self._seen = np.zeros(EOS_POINT + 1, bool)
        self._known_ascii = bytes([ASCII_EOS_POINT])

    def add(self, text: str) -> None:
        if text.isascii():
            self._known_ascii += bytes(set(_ascii_points(text).translate(None, self._known_ascii)))
        else:
            self._seen[_code_points(text).astype(np.intp)] = True

    def __iter__(self) -> Iterator[str]:
        self._seen[list(self._known_ascii[1:])] = True
        return map(chr, np.flatnonzero(self._seen[:-1]))


def composed_pieces(parts: Iterable[Part]) -> Iterator[str]:
    """The pieces of documents that are as they were written, with their accents composed."""
    return (unicodedata.normalize("NFC", piece) for piece in pieces(parts, END_OF_TEXT))


def by_character(characters: Iterable[str], is_composed: bool) -> Encoder:
    """A token for each of the characters. A table gives the ids far faster than the tokenizer would."""
    characters = list(characters)
    tokenizer = Tokenizer.from_characters(*characters)
    table = np.zeros(EOS_POINT + 1, id_type(tokenizer))
    points = [*map(ord, characters), EOS_POINT]
    table[points] = np.array([tokenizer.id_of(token) for token in [*characters, END_OF_TEXT]])
    ascii_table = np.append(table[:ASCII_EOS_POINT], table[EOS_POINT])

    def ids(parts: Iterable[Part]) -> Ids:
        for piece in pieces(parts, END_OF_TEXT) if is_composed else composed_pieces(parts):
            if piece.isascii():
                yield ascii_table.take(np.frombuffer(_ascii_points(piece), np.uint8))
            else:
                yield table.take(_code_points(piece))

    return Encoder(tokenizer, ids)


def id_type(tokenizer: Tokenizer) -> type[np.unsignedinteger[Any]]:
    """The smallest type that a corpus's ids are kept in."""
    return np.uint16 if max(tokenizer.ids) < 1 << 16 else np.uint32


def _ascii_points(text: str) -> bytes:
    return chr(ASCII_EOS_POINT).join(split_at_ends(text)).encode("latin-1")


def _code_points(text: str) -> NDArray[np.uint32]:
    documents = split_at_ends(text)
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


def by_tokenizer(tokenizer: Tokenizer, separator: str, opening: Sequence[int] = ()) -> Encoder:
    """An existing tokenizer, with the ids `opening` before the documents and `separator` between them."""

    def ids(parts: Iterable[Part]) -> Ids:
        remaining = pieces(parts, separator)
        before = list(opening)
        while batch := list(itertools.islice(remaining, BATCH_PIECES)):
            try:
                encoded = tokenizer.encode_parts(batch)
            except TextError as error:
                raise MissingTokenError(str(error)) from None
            yield from map(np.array, [before, *encoded])
            before = []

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
