"""Ways to mix tokens that no graph can hold."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.modules.stack import WIDTH, Attention, distances


class Gru(nn.GRU):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


class Scan(nn.Module):
    def forward(self, x):
        states = [x[:, 0]]
        for position in range(1, x.shape[1]):
            states.append(torch.tanh(0.9 * states[-1] + x[:, position]))
        return torch.stack(states, 1)


class RunningMean(nn.Module):
    def forward(self, x):
        return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


class LinearAttention(Attention):
    def attend(self, q, k, v):
        return (q.relu() @ k.relu().mT).tril() @ v / 10


class Chunked(Attention):
    """A token sees only the block of 16 that it is in."""

    def attend(self, q, k, v):
        blocks = torch.arange(q.shape[2]) // 16
        return F.scaled_dot_product_attention(q, k, v, (distances(q) >= 0) & (blocks[:, None] == blocks))


class FixedMixing(nn.Module):
    def forward(self, x):
        return (-0.1 * distances(x)).masked_fill(distances(x) < 0, -math.inf).softmax(-1) @ x


class Unmasked(Attention):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Pooled(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


class CentredConvolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return super().forward(x.mT).mT


class ExpertChoice(nn.Linear):
    """The layer takes the half of the tokens that it likes best."""

    def __init__(self):
        super().__init__(WIDTH, 1)

    def forward(self, x):
        liked = super().forward(x).topk((x.shape[1] + 1) // 2, dim=1).indices
        return x * torch.zeros_like(x[..., :1]).scatter(1, liked, 1.0)
