"""Chooses the conversations to validate on."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptserve_model.training.data.splitting import MAX_VALIDATION_TOKENS, Split, split_documents
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)


def split_conversations(table: NDArray[Any], settings: TrainSettings, has_validation_files: bool) -> Split:
    """`table` has a row of the store for each conversation."""
    if has_validation_files:
        return _without_copies(table, np.asarray(table["is_validation"]))
    if settings.split == "last":
        tokens = table["tokens"]
        share = min(settings.validation * tokens.sum(), MAX_VALIDATION_TOKENS)
        count = min(max(1, int(np.searchsorted(np.cumsum(tokens[::-1]), share, "right"))), len(table) - 1)
        return _without_copies(table, np.arange(len(table)) >= len(table) - count)
    split = _by_question(table, settings.validation) or split_documents(
        table["digest"], table["tokens"], settings.validation
    )
    if copies := len(table) - len(split.training) - len(split.validation):
        log.info("Left out %d copies of held-out conversations.", copies)
    return split


def _by_question(table: NDArray[Any], share: float) -> Split | None:
    """Conversations that open alike stay together, or the model would have seen an answer to the question.

    Where they open in too few ways, such as with a greeting, that gives no split of about the right size.
    """
    questions, group = np.unique(table["question"], return_inverse=True)
    sizes = np.bincount(group, table["tokens"], len(questions))
    chosen = split_documents(questions, sizes, share).validation
    target = min(share * sizes.sum(), MAX_VALIDATION_TOKENS)
    if not target / 2 <= sizes[chosen].sum() <= 2 * target:
        return None
    is_held_out = np.isin(group, chosen)
    held_out = np.flatnonzero(is_held_out)
    _, distinct = np.unique(table["digest"][held_out], return_index=True)
    return Split(np.flatnonzero(~is_held_out), held_out[np.sort(distinct)])


def _without_copies(table: NDArray[Any], is_held_out: NDArray[np.bool_]) -> Split:
    is_copy = ~is_held_out & np.isin(table["digest"], table["digest"][is_held_out])
    if is_copy.any():
        log.warning("Left out of training: %d copies of conversations that are validated on.", is_copy.sum())
    return Split(np.flatnonzero(~is_held_out & ~is_copy), np.flatnonzero(is_held_out))
