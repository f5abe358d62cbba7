"""Makes a tokenizer for a corpus, and turns the corpus into ids."""

import itertools
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from gptserve_model.training.data.texts import Texts

Ids = Iterator[NDArray[Any]]
# Set by hand, to bound the trainer's memory. docs/performance.md gives what a new BPE then takes.
BPE_SAMPLE_CHARACTERS = 16 << 20
BATCH_PIECES = 16  # Set by hand, so that the tokenizer has a piece for each of its threads.
EOS_POINT = sys.maxunicode + 1  # This stands for the end of a text among code points.


def by_character(texts: Texts) -> tuple[Tokenizer, Ids]:
    """A character-level tokenizer and its ids. A table gives them far faster than the tokenizer would."""
    seen = np.zeros(EOS_POINT + 1, bool)
    for piece in texts.pieces(END_OF_TEXT):
        seen[_code_points(piece)] = True
    characters = [chr(point) for point in np.flatnonzero(seen[:-1])]
    tokenizer = Tokenizer.from_characters(*characters)
    table = np.zeros(len(seen), np.uint32)
    seen[EOS_POINT] = True
    table[seen] = np.array([tokenizer.id_of(token) for token in [*characters, END_OF_TEXT]])
    return tokenizer, (table[_code_points(piece)] for piece in texts.pieces(END_OF_TEXT))


def _code_points(text: str) -> NDArray[np.uint32]:
    documents = unicodedata.normalize("NFC", text).split(END_OF_TEXT)
    end = EOS_POINT.to_bytes(4, "little")
    return np.frombuffer(end.join(document.encode("utf-32-le") for document in documents), "<u4")


def by_bpe(texts: Texts, vocab_size: int) -> tuple[Tokenizer, Ids]:
    """A byte-level BPE, trained on pieces from all through the corpus."""
    inner = tokenizers.Tokenizer(models.BPE())
    inner.normalizer = normalizers.NFC()
    inner.decoder = decoders.ByteLevel()
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    stride = 1 + sum(map(len, texts.pieces(END_OF_TEXT))) // BPE_SAMPLE_CHARACTERS
    sample = itertools.islice(texts.pieces(END_OF_TEXT), 0, None, stride)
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
    tokenizer = Tokenizer(inner.to_str())
    return tokenizer, by_tokenizer(texts, tokenizer, END_OF_TEXT)


def by_tokenizer(texts: Texts, tokenizer: Tokenizer, separator: str) -> Ids:
    """The ids from an existing tokenizer, with `separator` between documents."""
    pieces = texts.pieces(separator)
    while batch := list(itertools.islice(pieces, BATCH_PIECES)):
        yield from map(np.array, tokenizer.encode_parts(batch))
