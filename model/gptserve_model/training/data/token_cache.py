"""Keeps the tokens of the last few corpora. They spell the user's text, so the files are private."""

import hashlib
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gptserve_model.errors import TextError
from gptserve_model.storage.cache import PRIVATE_FOLDER_MODE, cache_folder, evict, remove_entry
from gptserve_model.storage.files import file_digest, writing
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.data import tokenizing
from gptserve_model.training.data.given_tokenizer import GivenTokenizer
from gptserve_model.training.data.holding_out import Tally, TextSplit, split_by_content, split_by_files
from gptserve_model.training.data.texts import Texts
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)

ENTRY_PREFIX = "v3-"  # Change it whenever the same files would give other tokens.
SCRATCH_PREFIX = "partial-"
CACHED_CORPORA = 8  # Set by hand: enough to compare a few texts and tokenizers without filling the disk.
ABANDONED_SECONDS = 24 * 3600  # This is longer than tokenizing takes, so the writer must have been killed.
DEFAULT_VOCAB_SIZE = 4096  # Set by hand, so that the embedding does not outweigh a small model's layers.


@dataclass(frozen=True)
class Tokens:
    """A whole corpus, mapped from its file."""

    tokenizer: Tokenizer
    ids: NDArray[Any]
    digest: str  # This is the SHA-256 of the ids.
    training_tokens: int  # Any after these are held out.
    tally: Tally


def cached_tokens(
    texts: Texts, validation: Texts, settings: TrainSettings, given: GivenTokenizer | None
) -> Tokens | None:
    """The tokens of the texts, or None if there are none. A damaged entry is made again."""
    job = _Job(texts, validation, settings, given)
    try:
        root = cache_folder("corpora")
        entry = root / job.entry_name()
        tokens = _read(entry) or job.tokenize_into(entry)
    except OSError as error:
        log.warning("The tokens are not cached (%s), so they go to a temporary file.", error)
        # A mapping outlives its file, except on Windows, where the file stays.
        with tempfile.TemporaryDirectory(prefix="gptserve-", ignore_cleanup_errors=True) as folder:
            return job.tokenize_into(Path(folder, "corpus"))
    with suppress(OSError):  # Another process may be evicting too.
        _remove_leftovers(root)
        evict(root.glob(f"{ENTRY_PREFIX}*"), CACHED_CORPORA)
    return tokens


class _Job:
    """The texts and settings that decide a corpus's tokens, and so the name of its cache entry."""

    def __init__(
        self, texts: Texts, validation: Texts, settings: TrainSettings, given: GivenTokenizer | None
    ) -> None:
        self._texts, self._validation, self._given = texts, validation, given
        self._all_texts = Texts(texts.files + validation.files, texts.text_field)
        self._share = settings.validation if settings.split == "spread" else None
        self._kind = settings.tokenizer or "char"
        self._vocab_size = settings.vocab_size or DEFAULT_VOCAB_SIZE
        self._digests = [file_digest(file.path) for file in self._all_texts.files]

    def entry_name(self) -> str:
        given, texts = self._given, self._all_texts
        tokenizer = (given.tokenizer.definition, given.separator) if given else (self._kind, self._vocab_size)
        formats = [(file.encoding, file.json_lines) for file in texts.files]
        key = (tokenizer, texts.text_field, formats, self._digests, len(self._validation.files), self._share)
        return ENTRY_PREFIX + hashlib.sha256(ascii(key).encode()).hexdigest()[:24]

    def tokenize_into(self, entry: Path) -> Tokens | None:
        """Tokenize the texts into the folder `entry`, which appears whole or not at all."""
        with writing(entry), tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=entry.parent) as scratch:
            partial = Path(scratch, "entry")
            partial.mkdir(PRIVATE_FOLDER_MODE)
            self._write(partial)
            for file, digest in zip(self._all_texts.files, self._digests, strict=True):
                if not file.path.exists() or file_digest(file.path) != digest:
                    raise TextError(f"{file.name} changed while it was read; try again when it is complete")
            if not (partial / "tokens").stat().st_size:
                return None
            if finished_first := _read(entry):
                return finished_first
            remove_entry(entry)
            with suppress(OSError):  # If another process has just got in first, its entry is as good.
                partial.rename(entry)
            if tokens := _read(entry):
                return tokens
            raise OSError("it does not read back as it was written")

    def _write(self, entry: Path) -> None:
        """Write an entry's files. There is no fsync, since the digests show what a power cut has damaged."""
        split = self._split()
        encoder = self._encoder(split)
        kind = _id_type(encoder.tokenizer)
        digest = hashlib.sha256()
        sides = (split.training, split.validation) if split else (self._texts.parts,)
        ends = []
        with _create_private(entry / "tokens") as file, self._naming_missing_tokens(encoder.tokenizer):
            for read in sides:
                for ids in encoder.ids(read()):
                    data = ids.astype(kind).tobytes()
                    file.write(data)
                    digest.update(data)
                ends.append(file.tell() // np.dtype(kind).itemsize)
        layout = {"training_tokens": ends[0], "tally": asdict(split.tally if split else Tally())}
        digests = [digest.hexdigest()]
        for name, content in (
            ("tokenizer.json", encoder.tokenizer.definition),
            ("split.json", json.dumps(layout)),
        ):
            with _create_private(entry / name) as file:
                file.write(content.encode())
            digests.append(hashlib.sha256(content.encode()).hexdigest())
        with _create_private(entry / "digests") as file:
            file.write(" ".join(digests).encode())

    def _split(self) -> TextSplit | None:
        """None for the split at the end, which is made among the tokens."""
        if self._validation.files:
            return split_by_files(self._texts, self._validation)
        return None if self._share is None else split_by_content(self._texts, self._share)

    def _encoder(self, split: TextSplit | None) -> tokenizing.Encoder:
        if self._given:
            return tokenizing.by_tokenizer(self._given.tokenizer, self._given.separator)
        if self._kind == "bpe":  # Merges that were learned from held-out text would flatter its loss.
            return tokenizing.by_bpe(split.training if split else self._texts.parts, self._vocab_size)
        return tokenizing.by_character(self._all_texts.documents() if split else self._texts.parts())

    @contextmanager
    def _naming_missing_tokens(self, tokenizer: Tokenizer) -> Iterator[None]:
        try:
            yield
        except tokenizing.MissingTokenError:
            tokenizing.find_missing_token(self._all_texts, tokenizer)
            raise


def _id_type(tokenizer: Tokenizer) -> type[np.unsignedinteger[Any]]:
    return np.uint16 if max(tokenizer.ids) < 1 << 16 else np.uint32


def _create_private(path: Path) -> IO[bytes]:
    path.touch(0o600, exist_ok=False)
    return path.open("wb")


def _read(entry: Path) -> Tokens | None:
    """An entry's tokens, or None if it is missing or damaged."""
    try:
        digests = [file_digest(entry / name) for name in ("tokens", "tokenizer.json", "split.json")]
        if (entry / "digests").read_bytes() != " ".join(digests).encode():
            return None
        tokenizer = Tokenizer((entry / "tokenizer.json").read_text(encoding="utf-8"))
        ids = np.memmap(entry / "tokens", _id_type(tokenizer), "r")
        layout = json.loads((entry / "split.json").read_bytes())
    except OSError:
        return None
    with suppress(OSError):
        entry.touch()  # The entries that were used last are kept.
    return Tokens(tokenizer, ids, digests[0], layout["training_tokens"], Tally(**layout["tally"]))


def _remove_leftovers(root: Path) -> None:
    """Remove abandoned scratch folders, and entries of other versions, which may not be private."""
    for entry in root.iterdir():
        if entry.name.startswith(SCRATCH_PREFIX):
            if time.time() - entry.stat().st_mtime > ABANDONED_SECONDS:
                remove_entry(entry)
        elif not entry.name.startswith(ENTRY_PREFIX):
            remove_entry(entry)
