"""A corpus's tokens, which are made once and then mapped from the cache."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptserve_model.errors import TextError
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.data import tokenizing
from gptserve_model.training.data.cache_entries import Create, cached
from gptserve_model.training.data.given_tokenizer import GivenTokenizer
from gptserve_model.training.data.holding_out import Tally, split_texts
from gptserve_model.training.data.texts import Texts
from gptserve_model.training.data.tokenizing import Characters, Encoder, Reader
from gptserve_model.training.settings import TrainSettings

DEFAULT_VOCAB_SIZE = 4096  # Set by hand, so that the embedding does not outweigh a small model's layers.


@dataclass(frozen=True)
class Tokens:
    """A whole corpus, mapped from its file."""

    tokenizer: Tokenizer
    ids: NDArray[Any]
    digest: str  # This is the SHA-256 of the ids.
    training_tokens: int  # Any after these are held out. The split at the end is not made yet.
    tally: Tally


def cached_tokens(
    name: str, texts: Texts, validation: Texts, settings: TrainSettings, given: GivenTokenizer | None
) -> Tokens:
    """The tokens of the texts, which messages call `name`."""
    job = _Job(name, texts, validation, settings, given)
    return cached(job.key(), texts.files + validation.files, job.write, _read)


class _Job:
    """The texts and settings that decide a corpus's tokens."""

    def __init__(
        self,
        name: str,
        texts: Texts,
        validation: Texts,
        settings: TrainSettings,
        given: GivenTokenizer | None,
    ) -> None:
        self._name, self._texts, self._validation, self._given = name, texts, validation, given
        self._all_texts = Texts(texts.files + validation.files, texts.text_field)
        self._share = settings.validation if settings.split == "spread" else None
        self._kind = None if given else settings.tokenizer or "char"
        self._vocab_size = settings.vocab_size or DEFAULT_VOCAB_SIZE

    def key(self) -> object:
        """All that decides the tokens, apart from the bytes of the files."""
        given, texts = self._given, self._all_texts
        tokenizer = (
            (given.tokenizer.definition, given.separator, given.opening)
            if given
            else (self._kind, self._vocab_size)
        )
        formats = [(file.encoding, file.json_lines) for file in texts.files]
        return tokenizer, texts.text_field, formats, len(self._validation.files), self._share

    def write(self, create: Create) -> None:
        """Split and tokenize the texts."""
        characters = Characters()
        if self._share is None:
            if self._kind == "char":
                for piece in tokenizing.composed_pieces(self._texts.parts()):
                    characters.add(piece)
            self._write_sides(create, [self._texts.parts], characters, Tally())
            return
        on_text = characters.add if self._kind == "char" else lambda _: None
        with split_texts(self._texts, self._validation, self._share, on_text) as split:
            self._write_sides(create, [split.training, split.validation], characters, split.tally())

    def _write_sides(
        self, create: Create, sides: Sequence[Reader], characters: Characters, tally: Tally
    ) -> None:
        encoder = self._encoder(sides[0], characters)
        kind = tokenizing.id_type(encoder.tokenizer)
        digest = hashlib.sha256()
        ends = []
        with create("tokens") as file, self._naming_missing_tokens(encoder.tokenizer):
            for read in sides:
                for ids in encoder.ids(read()):
                    data = ids.astype(kind, copy=False).data
                    file.write(data)
                    digest.update(data)
                ends.append(file.tell() // np.dtype(kind).itemsize)
        if not ends[-1]:
            raise TextError(f"{self._name}: there is no text")
        with create("tokenizer.json") as file:
            file.write(encoder.tokenizer.definition.encode())
        with create("summary.json") as file:
            summary = {"digest": digest.hexdigest(), "training_tokens": ends[0], "tally": asdict(tally)}
            file.write(json.dumps(summary).encode())

    def _encoder(self, training: Reader, characters: Characters) -> Encoder:
        if self._given:
            return tokenizing.by_tokenizer(self._given.tokenizer, self._given.separator, self._given.opening)
        if self._kind == "bpe":  # Merges that were learned from held-out text would flatter its loss.
            return tokenizing.by_bpe(training, self._vocab_size)
        return tokenizing.by_character(characters, is_composed=self._share is not None)

    @contextmanager
    def _naming_missing_tokens(self, tokenizer: Tokenizer) -> Iterator[None]:
        try:
            yield
        except tokenizing.MissingTokenError:
            tokenizing.find_missing_token(self._all_texts, tokenizer)
            raise


def _read(entry: Path) -> Tokens:
    tokenizer = Tokenizer((entry / "tokenizer.json").read_text(encoding="utf-8"))
    ids = np.memmap(entry / "tokens", tokenizing.id_type(tokenizer), "r")
    summary = json.loads((entry / "summary.json").read_bytes())
    return Tokens(tokenizer, ids, summary["digest"], summary["training_tokens"], Tally(**summary["tally"]))
