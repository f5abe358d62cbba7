"""Chooses the conversations to validate on. Their text decides, so the tokenizer makes no difference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptserve_model.training.data.conversations.dialogue import Dialogue
from gptserve_model.training.data.splitting import (
    MAX_VALIDATION_TOKENS,
    Split,
    content_digest,
    is_among,
    split_documents,
)
from gptserve_model.training.settings import TrainSettings

# The digests are of the whole conversation and of its first question, and the size is in characters.
SUMMARY = np.dtype([("digest", "<u8"), ("question", "<u8"), ("size", "<i8"), ("is_validation", "?")])
MAX_VALIDATION_CHARACTERS = 4 * MAX_VALIDATION_TOKENS  # English has about 4 characters to a token.


def summary_of(dialogue: Dialogue, is_validation: bool) -> tuple[int, int, int, bool]:
    """A row of SUMMARY, which is all that the split needs to know of a conversation."""
    turns = [
        f"{message.role}:{message.content or ''}{[call.function for call in message.tool_calls or ()]}"
        for message in dialogue.messages
    ]
    whole = "".join(turns)
    question = next((turn for turn in turns if turn.startswith("user:")), whole)
    return content_digest(whole), content_digest(question), len(whole), is_validation


def split_conversations(table: NDArray[Any], settings: TrainSettings, has_validation_files: bool) -> Split:
    """`table` has a SUMMARY of each conversation. Copies of held-out ones are on neither side."""
    if has_validation_files:
        return _without_copies(table, np.asarray(table["is_validation"]))
    sizes = table["size"]
    target = min(settings.validation * sizes.sum(), MAX_VALIDATION_CHARACTERS)
    if settings.split == "last":
        count = min(max(1, int(np.searchsorted(np.cumsum(sizes[::-1]), target, "right"))), len(table) - 1)
        return _without_copies(table, np.arange(len(table)) >= len(table) - count)
    return _by_question(table, settings.validation, target) or split_documents(
        table["digest"], sizes, settings.validation, MAX_VALIDATION_CHARACTERS
    )


def _by_question(table: NDArray[Any], share: float, target: float) -> Split | None:
    """Conversations that open alike stay together, or the model would have seen an answer to the question.

    Where they open in too few ways, such as with a greeting, that gives no split of about the target's size.
    """
    questions, group = np.unique(table["question"], return_inverse=True)
    sizes = np.bincount(group, table["size"], len(questions))
    chosen = split_documents(questions, sizes, share, MAX_VALIDATION_CHARACTERS).validation
    if not target / 2 <= sizes[chosen].sum() <= 2 * target:
        return None
    is_held_out = np.isin(group, chosen)
    held_out = np.flatnonzero(is_held_out)
    _, distinct = np.unique(table["digest"][held_out], return_index=True)
    return Split(np.flatnonzero(~is_held_out), held_out[np.sort(distinct)])


def _without_copies(table: NDArray[Any], is_held_out: NDArray[np.bool_]) -> Split:
    is_copy = ~is_held_out & is_among(table["digest"], table["digest"][is_held_out])
    return Split(np.flatnonzero(~is_held_out & ~is_copy), np.flatnonzero(is_held_out))
