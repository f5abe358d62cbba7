"""Divides a corpus's text into what is trained on and what is held out, before it is tokenized."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gptserve_model.training.data.passages import MIN_STRETCH_LETTERS, Passage, PassageSizes, passages
from gptserve_model.training.data.splitting import choose_held_out, content_digest
from gptserve_model.training.data.texts import Part, Texts

# These were set by hand. Changing any of them changes the split, and so stops saved runs from resuming.
MAX_HELD_OUT_BYTES = 1 << 20  # A token is a byte or more, so this bounds the tokens of any tokenizer.
HELD_OUT_STRETCHES = 64  # So many reach all through a text, and still make few seams in it.
SHORT_STRETCH_LETTERS = 512  # Only a tiny corpus gets shorter ones, which would not fill a window.
HELD_OUT_DOCUMENTS = 4  # A document is cut if it would leave room for fewer than this many.
MAX_WHOLE_LETTERS = 1 << 16
SURVEYED_BYTES = 8 * MAX_HELD_OUT_BYTES  # The split is chosen among so much text, to bound its memory.
# Against validation files, stretches are short, to find a part of a training file that one of them copies.
MATCHING_SIZES = PassageSizes(whole=4096, stretch=2048)

SURVEY_BATCH_PASSAGES = 1 << 15  # Set by hand, to hide the cost of a merge. It does not affect the split.
DIGEST_COUNT = 1 << 64


@dataclass
class Tally:
    """What a split did, for the log."""

    held_out_passages: int = 0
    dropped_documents: int = 0  # Each lost all or a part of its text, as a copy of held-out text.
    dropped_bytes: int = 0


@dataclass
class TextSplit:
    """Keeps the passages with certain digests out of the training text."""

    texts: Texts
    sizes: PassageSizes
    digests: set[int]
    validation_texts: Texts | None = None  # Without them, the first passage with each digest is held out.
    tally: Tally = field(default_factory=Tally)
    _held_out: dict[int, Passage] = field(default_factory=dict)

    def training(self) -> Iterator[Part]:
        """The text to train on. Reading it to its end also completes `validation` and `tally`."""
        return _parts(self._kept_passages())

    def validation(self) -> Iterator[Part]:
        """The held-out text, in the order of the files."""
        if self.validation_texts:
            return self.validation_texts.documents()
        return _parts(self._held_out.values())

    def _kept_passages(self) -> Iterator[Passage]:
        self.tally, self._held_out = Tally(), {}
        last_dropped = None
        for passage in passages(self.texts.documents(), self.sizes):
            if passage.digest not in self.digests:
                yield passage
            elif self.validation_texts or passage.digest in self._held_out:
                self.tally.dropped_documents += passage.document != last_dropped
                self.tally.dropped_bytes += len(passage.text)
                last_dropped = passage.document
            else:
                self._held_out[passage.digest] = passage
                self.tally.held_out_passages += 1


def split_by_files(texts: Texts, validation_texts: Texts) -> TextSplit:
    """Hold out `validation_texts`, and drop their copies from `texts`."""
    digests = {passage.digest for passage in passages(validation_texts.documents(), MATCHING_SIZES)}
    return TextSplit(texts, MATCHING_SIZES, digests - {content_digest("")}, validation_texts)


def split_by_content(texts: Texts, share: float) -> TextSplit:
    """Hold out about `share` of the distinct text, from all through it."""
    sizes = _passage_sizes(texts, share)
    survey = _Survey(passages(texts.documents(), sizes))
    digests, largest, with_copies = survey.columns()
    chosen = choose_held_out(largest, with_copies, share / survey.coverage, MAX_HELD_OUT_BYTES)
    return TextSplit(texts, sizes, set(digests[chosen].tolist()))


def _passage_sizes(texts: Texts, share: float) -> PassageSizes:
    """Sizes to suit the amount that is held out. A large corpus is read only until that is at its limit."""
    total = 0
    for _, text in texts.documents():
        total += len(text.encode())
        if share * total >= MAX_HELD_OUT_BYTES:
            break
    # As a power of two, it seldom changes when a little text is added, and so neither do the cuts.
    budget = min(1 << int(1.5 * share * total).bit_length() >> 1, MAX_HELD_OUT_BYTES)
    shortest = max(min(SHORT_STRETCH_LETTERS, budget // 2), MIN_STRETCH_LETTERS)
    return PassageSizes(
        whole=min(budget // HELD_OUT_DOCUMENTS, MAX_WHOLE_LETTERS),
        stretch=max(budget // HELD_OUT_STRETCHES, shortest),
    )


class _Survey:
    """The distinct passages with the lowest digests: a sample that no order of files changes."""

    def __init__(self, found: Iterable[Passage]) -> None:
        self._end = DIGEST_COUNT  # Every passage with a digest below this is in the sample.
        self._rows = np.zeros(
            (0, 3), np.uint64
        )  # Each is a digest, its largest size and the sum of its sizes.
        blank = content_digest("")
        new: list[tuple[int, int, int]] = []
        for _, text, digest in found:
            if digest < self._end and digest != blank:
                size = len(text) + 1  # The end of a document takes a token too.
                new.append((digest, size, size))
                if len(new) == SURVEY_BATCH_PASSAGES:
                    self._merge(new)
                    new = []
        self._merge(new)

    @property
    def coverage(self) -> float:
        """The share of all distinct passages that are in the sample, since digests are uniform."""
        return self._end / DIGEST_COUNT

    def columns(self) -> tuple[NDArray[np.uint64], NDArray[np.int64], NDArray[np.int64]]:
        """The digests in order, the size of each, and its size with all of its copies."""
        return self._rows[:, 0], self._rows[:, 1].astype(np.int64), self._rows[:, 2].astype(np.int64)

    def _merge(self, new: list[tuple[int, int, int]]) -> None:
        if not new:
            return
        rows = np.concatenate([self._rows, np.array(new, np.uint64)])
        rows = rows[rows[:, 0].argsort(kind="stable")]
        (firsts,) = np.nonzero(np.append(True, rows[1:, 0] != rows[:-1, 0]))
        digests = rows[firsts, 0]
        largest = np.maximum.reduceat(rows[:, 1], firsts)
        count = int(largest.cumsum().searchsorted(SURVEYED_BYTES)) + 1
        if count < len(digests):
            self._end = int(digests[count])
        self._rows = np.stack([digests, largest, np.add.reduceat(rows[:, 2], firsts)], axis=1)[:count]


def _parts(kept: Iterable[Passage]) -> Iterator[Part]:
    """Stretches of one document are joined with nothing between, so that a model learns no false ends."""
    previous = None
    for document, text, _ in kept:
        yield document != previous, text.decode()
        previous = document
