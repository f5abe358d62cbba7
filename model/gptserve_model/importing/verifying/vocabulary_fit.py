"""Whether a vocabulary is the one that a model was trained with, as far as the loss on a text shows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gptserve_model.importing.verifying.losses import Predict, Scorer, clearly_worse

SCORED_TOKENS = 16_384
RELABELLED_TOKENS = 128  # the commonest in the text, which are most of it
SWAP_GAIN = 20.0  # nats over the whole text, below which a swap of two ids fits only noise
# The nats for each token by which other ids must do better. Where the model reads the text, one misplaced
# letter costs 0.05 or more. Where it has hardly begun to, shuffling ids can gain 0.1 by luck.
LETTER_MARGIN, COARSE_MARGIN = 0.02, 0.3
# The nats that a higher temperature gains. A model that has hardly begun is unsure, and gained 0.01 in
# trials; one that reads through another model's word pieces is sure and wrong, and gained 0.25 to 0.8.
OVERCONFIDENCE = 0.1
ALPHABET_SIZE = 512  # in a larger vocabulary, a name that is common only in this text gains by another id
# The largest singular value of a random matrix is within a tenth of this ratio's 1. Training raises it.
TRAINED_RATIO = 1.3


@dataclass(frozen=True)
class Fit:
    """How well a model predicts a text through a vocabulary."""

    loss: float
    unigram_loss: float  # of a model that knows only how common each token is
    explained: bool  # it clearly does better than that
    objection: str | None  # why the vocabulary looks wrong, if it does


def measure_fit(predict: Predict, scorer: Scorer, matrices: list[Tensor]) -> Fit:
    windows = scorer.windows(min(scorer.budget, SCORED_TOKENS))
    losses, calibrated = scorer.losses(predict, windows)
    explained, guessing = scorer.explains(calibrated, windows), math.log(scorer.vocab_size)
    unigram, is_sure = scorer.unigram_losses(windows), (losses - calibrated).mean() > OVERCONFIDENCE
    objection = None
    if explained or looks_trained(matrices):  # no vocabulary explains a text to random weights
        by_letter = explained and scorer.sample.own and scorer.vocab_size <= ALPHABET_SIZE
        if not explained and clearly_worse(losses, torch.full_like(losses, guessing), COARSE_MARGIN):
            objection = f"guessing would give {guessing:.2f}"
        elif is_sure and clearly_worse(calibrated, unigram, COARSE_MARGIN):
            objection = f"counting its tokens would give {unigram.mean():.2f}"
        elif gain := _gain_by_other_ids(predict, scorer, windows, losses, by_letter):
            objection = f"giving some of its tokens other ids lowers that by {gain:.2f}"
    return Fit(float(losses.mean()), float(unigram.mean()), explained, objection)


def looks_trained(matrices: list[Tensor]) -> bool:
    """Whether some matrix has a direction that stands out, which independent random entries never give."""
    for matrix in matrices:
        corner = matrix[:512, :512].float()
        corner = corner - corner.mean()
        random_norm = corner.std() * sum(math.sqrt(size) for size in corner.shape)  # Marchenko-Pastur
        if torch.linalg.matrix_norm(corner, 2) > TRAINED_RATIO * random_norm:
            return True
    return False


def _gain_by_other_ids(
    predict: Predict, scorer: Scorer, windows: Tensor, losses: Tensor, by_letter: bool
) -> float | None:
    """Finds better ids on half of the windows, and gives what they gain on the other half if that is clear.

    This sees a vocabulary that is wrong in only a few tokens, where the loss as a whole looks healthy.
    """
    if len(windows) < 2:
        return None
    new_ids = _better_ids(predict, scorer, windows[::2])
    held_out, before = windows[1::2], losses.view(len(windows), -1)[1::2].flatten()
    if torch.equal(new_ids[held_out], held_out):
        return None
    after, _ = scorer.losses(predict, new_ids[held_out])
    clear = clearly_worse(before, after, LETTER_MARGIN if by_letter else COARSE_MARGIN)
    return float((before - after).mean()) if clear else None


def _better_ids(predict: Predict, scorer: Scorer, windows: Tensor) -> Tensor:
    """A permutation of the ids that gives common tokens those that the model expects in their places."""
    counts = windows[:, 1:].flatten().bincount(minlength=scorer.vocab_size)
    common = counts.topk(min(RELABELLED_TOKENS, int(counts.count_nonzero()))).indices
    row_of = torch.full((scorer.vocab_size,), len(common))  # the last row stands for all other tokens
    row_of[common] = torch.arange(len(common))
    totals = torch.zeros(len(common) + 1, scorer.vocab_size)
    for logits, targets in scorer.predictions(predict, windows):
        totals.index_add_(0, row_of[targets], logits.log_softmax(-1))
    totals[-1] = 0

    expected = totals[:-1].topk(min(RELABELLED_TOKENS // 2, scorer.vocab_size)).indices.flatten()
    favourites = expected.bincount().topk(min(RELABELLED_TOKENS, len(expected.unique()))).indices
    ids = torch.cat([common, favourites]).unique()
    scores = totals[:, ids][row_of[ids]]  # [token, id]: the log-probability of that id in that token's places
    order = torch.arange(len(ids))
    for _ in ids:
        gains = scores[:, order] - scores[:, order].diagonal()[:, None]
        gains = gains + gains.T
        if not gains.max() >= SWAP_GAIN:
            break
        first, second = divmod(int(gains.argmax()), len(ids))
        order[[first, second]] = order[[second, first]]
    new_ids = torch.arange(scorer.vocab_size)
    new_ids[ids] = ids[order]
    return new_ids
