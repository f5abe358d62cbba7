"""A corpus as memory-mapped token ids, split for training and validation."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from platformdirs import user_cache_path
from torch import Tensor

from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.training import tokenizing
from gptserve_model.training.settings import TrainSettings
from gptserve_model.training.texts import Texts, find_files

CACHE_VERSION = 1
CACHED_CORPORA = 8
MAX_VALIDATION = 1 << 20  # tokens
DEFAULT_VOCAB_SIZE = 4096


class Corpus:
    def __init__(
        self, sources: Sequence[Path], settings: TrainSettings, base: ModelInfo | None = None
    ) -> None:
        """With `base`, that model's tokenizer is used."""
        texts = Texts(find_files(sources), settings.encoding, settings.text_field)
        recipe = (settings.tokenizer or "char", settings.vocab_size or DEFAULT_VOCAB_SIZE)
        folder = _cached_tokens(texts, recipe, base)
        self.tokenizer = Tokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"))
        self.name = ", ".join(map(str, sources[:3])) + (", ..." if len(sources) > 3 else "")
        self.digest = (folder / "digest").read_text()  # of the tokens, so the files may be moved or re-saved
        if not (folder / "tokens").stat().st_size:
            raise TextError(f"{self.name}: there is no text")
        ids = np.memmap(folder / "tokens", _id_type(self.tokenizer), "r")
        split = max(int(len(ids) * (1 - settings.validation)), len(ids) - MAX_VALIDATION)
        self._training, self.validation = ids[:split], torch.from_numpy(ids[split:].astype(np.int64))
        self.training_tokens = split

    def check_size(self, context: int) -> None:
        if self.training_tokens <= context or len(self.validation) < 2:
            total = self.training_tokens + len(self.validation)
            raise TextError(
                f"{self.name}: {total} tokens are too few for a context of {context}; "
                "add text or lower --context"
            )

    def windows(self, first: int, count: int, context: int, seed: int) -> Tensor:
        """[count, context + 1] tokens: the windows from `first` on, in an endless shuffled series.

        Each pass covers the text once. There is no state, so resuming needs none.
        """
        in_a_pass = max(1, self.training_tokens // context - 1)
        starts = [
            _shuffled(self.training_tokens, context, seed, index // in_a_pass)[index % in_a_pass]
            for index in range(first, first + count)
        ]
        return torch.from_numpy(self._training[np.add.outer(starts, np.arange(context + 1))].astype(np.int64))


@lru_cache(maxsize=2)
def _shuffled(tokens: int, context: int, seed: int, epoch: int) -> NDArray[np.int64]:
    rng, count = np.random.default_rng([seed, epoch]), max(1, tokens // context - 1)
    return rng.permutation(count) * context + rng.integers(tokens - count * context)


def _id_type(tokenizer: Tokenizer) -> type[np.unsignedinteger[Any]]:
    return np.uint16 if max(tokenizer.ids) < 1 << 16 else np.uint32


def _cached_tokens(texts: Texts, recipe: tuple[str, int], base: ModelInfo | None) -> Path:
    """A folder that is named after the files' contents and all else that decides their tokens."""
    given = base and base.tokenizer and (base.tokenizer.definition, base.defaults.eos_ids)
    key = hashlib.sha256(repr((CACHE_VERSION, texts.encoding, texts.text_field, given or recipe)).encode())
    for path in texts.files:
        with path.open("rb") as file:
            key.update(ascii(path.suffix.lower()).encode() + hashlib.file_digest(file, "sha256").digest())
    root = user_cache_path("gptserve", appauthor=False) / "corpora"
    folder = root / key.hexdigest()[:24]
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            _tokenize(texts, recipe, base, Path(scratch, "tokens"))
            try:
                Path(scratch, "tokens").rename(folder)
            except OSError:
                if not folder.exists():  # or else another process finished first
                    raise
    folder.touch()
    for stale in sorted(root.iterdir(), key=lambda entry: -entry.stat().st_mtime)[CACHED_CORPORA:]:
        shutil.rmtree(stale, ignore_errors=True)
    return folder


def _tokenize(texts: Texts, recipe: tuple[str, int], base: ModelInfo | None, folder: Path) -> None:
    if base and base.tokenizer:
        tokenizer, ends = base.tokenizer, base.defaults.eos_ids
        ids = tokenizing.by_tokenizer(texts, tokenizer, tokenizer.label(ends[0]) if ends else "\n")
    else:
        tokenizer, ids = (
            tokenizing.by_bpe(texts, recipe[1]) if recipe[0] == "bpe" else tokenizing.by_character(texts)
        )
    folder.mkdir()
    kind, digest = _id_type(tokenizer), hashlib.sha256()
    with (folder / "tokens").open("wb") as file:
        for part in ids:
            file.write(data := part.astype(kind).tobytes())
            digest.update(data)
        file.flush()
        os.fsync(file.fileno())
    (folder / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    (folder / "digest").write_text(digest.hexdigest())
