"""Chooses the documents to hold out. Only their content decides, so copies never land on both sides."""

import hashlib
import string
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Set by hand: a million tokens give a steady loss, and more would only slow the last evaluation.
MAX_VALIDATION_TOKENS = 1 << 20
LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
WHITE_SPACE = string.whitespace.encode()


@dataclass(frozen=True)
class Split:
    """The indices of the documents on each side, in order. Copies of a held-out one are on neither."""

    training: NDArray[np.intp]
    validation: NDArray[np.intp]


def letters_of(text: bytes, spaces: bytes = WHITE_SPACE) -> bytes:
    """What copies of a UTF-8 text have in common: all but its white space and the case of A to Z."""
    return text.translate(LOWER_CASE, spaces)


def digest_of_letters(letters: bytes) -> int:
    """A number of 64 bits. Changing it would change every split, and no saved run could be resumed."""
    return int.from_bytes(hashlib.sha256(letters).digest()[:8])


def content_digest(text: str) -> int:
    """A number of 64 bits that copies of a text share, whatever their spacing, case or form of accents."""
    return digest_of_letters(letters_of(unicodedata.normalize("NFC", text).encode()))


def is_among(digests: NDArray[np.uint64], others: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """NumPy 2.0 would choose a lookup table for a single other digest, and overflow on it."""
    return np.isin(digests, others, kind="sort")


def split_documents(
    digests: ArrayLike, sizes: ArrayLike, share: float, limit: int = MAX_VALIDATION_TOKENS
) -> Split:
    """Hold out about `share` of the distinct documents by size, and no more than about `limit`.

    Each side gets at least one, unless all are copies of one document: then nothing is held out.
    """
    sizes = np.asarray(sizes, np.int64)
    distinct, first, group = np.unique(np.asarray(digests, np.uint64), return_index=True, return_inverse=True)
    largest = np.zeros(len(distinct), np.int64)
    np.maximum.at(largest, group, sizes)
    held_out = np.zeros(len(distinct), bool)
    held_out[choose_held_out(largest, np.bincount(group, sizes).astype(np.int64), share, limit)] = True
    return Split(np.flatnonzero(~held_out[group]), np.sort(first[held_out]))


def choose_held_out(
    sizes: NDArray[np.int64], sizes_with_copies: NDArray[np.int64], share: float, limit: int
) -> NDArray[np.intp]:
    """The indices to hold out, among distinct documents that are in the order of their digests."""
    if len(sizes) < 2:
        return np.zeros(0, np.intp)
    # A document that would fill the share alone, or with its copies, is worth more to training.
    (eligible,) = np.nonzero((sizes_with_copies <= share * sizes_with_copies.sum()) & (sizes <= limit))
    if not len(eligible):
        return np.array([sizes_with_copies.argmin()])
    target = min(share * sizes.sum(), limit)
    midpoints = np.cumsum(sizes[eligible]) - sizes[eligible] / 2
    count = int(np.searchsorted(midpoints, target))
    return eligible[: min(max(count, 1), len(sizes) - 1)]
