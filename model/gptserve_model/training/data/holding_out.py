"""Divides a corpus's text into what is trained on and what is held out, before it is tokenized."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptserve_model.tokenizers.tokenizer import END_OF_TEXT
from gptserve_model.training.data.passages import MIN_STRETCH_LETTERS, Passage, PassageSizes, passages
from gptserve_model.training.data.splitting import choose_held_out, content_digest, is_among
from gptserve_model.training.data.texts import Part, Texts

# These were set by hand. Changing any of them changes the split, and so stops saved runs from resuming.
MAX_HELD_OUT_BYTES = 1 << 20  # A token is a byte or more, so this bounds the tokens of any tokenizer.
HELD_OUT_STRETCHES = 64  # Up to about so many reach all through a text, and still make few seams in it.
SHORT_STRETCH_LETTERS = 512  # Only a tiny corpus gets shorter ones, which would not fill a window.
HELD_OUT_DOCUMENTS = 4  # A document is cut if it would leave room for fewer than this many.
MAX_WHOLE_LETTERS = 1 << 16
SURVEYED_BYTES = 8 * MAX_HELD_OUT_BYTES  # The split is chosen among so much text, to bound its memory.
# Against validation files, stretches are short, to find a part of a training file that one of them copies.
MATCHING_SIZES = PassageSizes(whole=4096, stretch=2048)

# These were set by hand too, to hide NumPy's cost for each call in little memory. They change no split.
BATCH_BYTES, BATCH_PASSAGES, INDEX_MEMORY_BYTES = 1 << 18, 1 << 16, 1 << 22
INDEX_ROW = np.dtype([("document", "<u4"), ("size", "<u4"), ("digest", "<u8")])
DIGEST_COUNT = 1 << 64


@dataclass
class Tally:
    """What a split did, for the log."""

    held_out_passages: int = 0
    dropped_documents: int = 0  # Each lost all or a part of its text, as a copy of held-out text.
    dropped_bytes: int = 0


class _Gap(NamedTuple):
    """A passage that is not trained on. Its offsets count the bytes of all documents, end to end."""

    start: int
    end: int
    document: int
    is_held_out: bool  # Any other is a copy of held-out text.


NO_MORE_GAPS = _Gap(1 << 63, 1 << 63, 0, False)


class _Index:
    """A row for each passage of a corpus, in a file, since tiny documents may run to many millions."""

    def __init__(self, file: IO[bytes], found: Iterable[Passage], on_text: Callable[[str], None]) -> None:
        self._file = file
        for batch in _batches(found):
            rows = [(document, len(text), digest) for document, text, digest in batch]
            file.write(np.array(rows, INDEX_ROW).tobytes())
            on_text(END_OF_TEXT.encode().join([text for _, text, _ in batch]).decode())

    def __iter__(self) -> Iterator[NDArray[Any]]:
        self._file.seek(0)
        while rows := self._file.read(BATCH_PASSAGES * INDEX_ROW.itemsize):
            yield np.frombuffer(rows, INDEX_ROW)


class TextSplit:
    """Keeps the passages with certain digests out of the training text."""

    def __init__(self, texts: Texts, validation: Texts, index: _Index, digests: NDArray[np.uint64]) -> None:
        """Unless `validation` has files, the first passage with each of the digests is held out."""
        self._texts, self._validation = texts, validation
        self._index, self._digests = index, digests
        self._held_out: list[tuple[int, str]] = []

    def training(self) -> Iterator[Part]:
        """The text to train on."""
        return _parts(self._around_gaps())

    def validation(self) -> Iterator[Part]:
        """The held-out text. To save a pass over the files, it is gathered while `training` is read."""
        return self._validation.documents() if self._validation.files else _parts(self._held_out)

    def tally(self) -> Tally:
        """Count what is held out, and what is dropped."""
        tally, last_dropped = Tally(), None
        for gap in self._gaps():
            if gap.is_held_out:
                tally.held_out_passages += 1
            else:
                tally.dropped_documents += gap.document != last_dropped
                tally.dropped_bytes += gap.end - gap.start
                last_dropped = gap.document
        return tally

    def _gaps(self) -> Iterator[_Gap]:
        wanted = set() if self._validation.files else set(self._digests.tolist())
        offset = 0
        for rows in self._index:
            ends = offset + rows["size"].cumsum(dtype=np.int64)
            offset = int(ends[-1])
            is_gap = is_among(rows["digest"], self._digests)
            for (document, size, digest), end in zip(
                rows[is_gap].tolist(), ends[is_gap].tolist(), strict=True
            ):
                yield _Gap(end - size, end, document, digest in wanted)
                wanted.discard(digest)

    def _around_gaps(self) -> Iterator[tuple[int, str]]:
        """The text between the gaps, with the number of its document."""
        self._held_out = []
        gaps = self._gaps()
        gap = next(gaps, NO_MORE_GAPS)
        document = end = 0
        for begins, text in self._texts.documents():
            document += begins
            start = end
            end += len(text) if text.isascii() else len(text.encode())
            if end <= gap.start:
                yield document, text
                continue
            # Only a file that has changed can be cut inside a character, and its digest will show that.
            data, done = text.encode(), 0
            while gap.start < end:
                first, last = max(gap.start - start, 0), gap.end - start
                yield document, data[done:first].decode(errors="ignore")
                if gap.is_held_out:
                    self._held_out.append((document, data[first:last].decode(errors="ignore")))
                done = last
                if gap.end > end:
                    break
                gap = next(gaps, NO_MORE_GAPS)
            yield document, data[done:].decode(errors="ignore")


@contextmanager
def split_texts(
    texts: Texts, validation: Texts, share: float, on_text: Callable[[str], None]
) -> Iterator[TextSplit]:
    """Hold out `validation` if it has files, and otherwise about `share` of the distinct text.

    `on_text` is shown all of the text once, which saves whoever needs it a pass over the files.
    """
    sizes = MATCHING_SIZES if validation.files else _passage_sizes(texts, share)
    with tempfile.SpooledTemporaryFile(INDEX_MEMORY_BYTES, prefix="gptserve-") as file:
        index = _Index(file, passages(texts.documents(), sizes), on_text)
        digests = _digests_in(validation, on_text) if validation.files else _chosen_digests(index, share)
        yield TextSplit(texts, validation, index, digests)


def _passage_sizes(texts: Texts, share: float) -> PassageSizes:
    """Sizes to suit the amount that is held out. A large corpus is read only until that is at its limit."""
    total = 0
    for _, text in texts.documents():
        total += len(text.encode())
        if _nearest_power_of_two(share * total) >= MAX_HELD_OUT_BYTES:
            break
    # As a power of two, it seldom changes when a little text is added, and so neither do the cuts.
    budget = min(_nearest_power_of_two(share * total), MAX_HELD_OUT_BYTES)
    shortest = max(min(SHORT_STRETCH_LETTERS, budget // 2), MIN_STRETCH_LETTERS)
    return PassageSizes(
        whole=min(budget // HELD_OUT_DOCUMENTS, MAX_WHOLE_LETTERS),
        stretch=max(budget // HELD_OUT_STRETCHES, shortest),
    )


def _nearest_power_of_two(number: float) -> int:
    return (1 << int(1.5 * number).bit_length()) // 2


def _digests_in(validation: Texts, on_text: Callable[[str], None]) -> NDArray[np.uint64]:
    digests = set()
    for _, text, digest in passages(validation.documents(), MATCHING_SIZES):
        digests.add(digest)
        on_text(text.decode())
    return np.array(list(digests - {content_digest("")}), np.uint64)


def _chosen_digests(index: _Index, share: float) -> NDArray[np.uint64]:
    """Chooses among the distinct passages with the lowest digests, whatever the order of the files."""
    digests = np.zeros(0, np.uint64)
    sizes = sizes_with_copies = np.zeros(0, np.int64)
    highest = DIGEST_COUNT - 1  # Every passage with a digest up to this is in the sample.
    for batch in index:
        rows = batch[(batch["digest"] <= highest) & (batch["digest"] != content_digest(""))]
        if not len(rows):
            continue
        new_sizes = rows["size"].astype(np.int64) + 1  # The end of a document takes a token too.
        digests = np.append(digests, rows["digest"])
        order = digests.argsort(kind="stable")
        digests = digests[order]
        (firsts,) = np.nonzero(np.append(True, digests[1:] != digests[:-1]))
        digests = digests[firsts]
        sizes = np.maximum.reduceat(np.append(sizes, new_sizes)[order], firsts)
        sizes_with_copies = np.add.reduceat(np.append(sizes_with_copies, new_sizes)[order], firsts)
        count = int(sizes.cumsum().searchsorted(SURVEYED_BYTES)) + 1
        if count <= len(digests):
            digests, sizes, sizes_with_copies = digests[:count], sizes[:count], sizes_with_copies[:count]
            highest = int(digests[-1])
    coverage = (highest + 1) / DIGEST_COUNT  # Digests are uniform, so the sample is this share of the text.
    chosen: NDArray[np.uint64] = digests[
        choose_held_out(sizes, sizes_with_copies, share / coverage, MAX_HELD_OUT_BYTES)
    ]
    return chosen


def _batches(found: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    size = 0
    for passage in found:
        batch.append(passage)
        size += len(passage[1])
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _parts(texts: Iterable[tuple[int, str]]) -> Iterator[Part]:
    """Stretches of one document are joined with nothing between, so that a model learns no false ends."""
    previous = None
    for document, text in texts:
        if text:
            yield document != previous, text
            previous = document
