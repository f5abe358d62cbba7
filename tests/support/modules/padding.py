"""Models that make a mask from the padding's id."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.modules.stack import CONTEXT, HEADS, HIDDEN, VOCABULARY, WIDTH, Stack, distances

PADDING = 3


class EncoderPadding(Stack):
    def __init__(self, context=CONTEXT):
        super().__init__(context=context, layers=0)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        x = self.encoder(x, distances(x) < 0, src_key_padding_mask=ids == PADDING)
        return self.head(self.norms[0](x))


class KeptKeys(nn.Module):
    """Its flags say which tokens are seen."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = self.attend(q, k, v, self.seen(ids != PADDING) & (distances(x) >= 0))
        return self.head(x + mixed.transpose(1, 2).flatten(2))

    def seen(self, kept):
        return kept[:, None, None, :]

    def attend(self, q, k, v, seen):
        return F.scaled_dot_product_attention(q, k, v, seen)


class KeptQueries(KeptKeys):
    def seen(self, kept):
        return kept[:, None, :, None]


class FiniteMask(KeptKeys):
    """If every key is hidden then all are equal, the later ones too."""

    def attend(self, q, k, v, seen):
        return torch.where(seen, q @ k.mT, -1e9).softmax(-1) @ v


class AddedMask(KeptKeys):
    """A mask that is added leaves the scores of hidden keys apart, unless it is huge."""

    penalty = -1e4

    def attend(self, q, k, v, seen):
        return (q @ k.mT + ~seen * self.penalty).softmax(-1) @ v


class HugeAddedMask(AddedMask):
    penalty = -1e9


class InfiniteMask(KeptKeys):
    """Leading padding gives NaN."""

    def attend(self, q, k, v, seen):
        return (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v


class TwoMasks(KeptKeys):
    """Later tokens are hidden for good, and padding only by a finite mask."""

    def attend(self, q, k, v, seen):
        later = torch.ones(seen.shape[-2:], dtype=torch.bool).triu(1)
        return (q @ k.mT).masked_fill(~seen, -1e9).masked_fill(later, -torch.inf).softmax(-1) @ v


class FiniteMaskInAWindow(FiniteMask):
    def seen(self, kept):
        return super().seen(kept) & (distances(kept[..., None]) < 5)
