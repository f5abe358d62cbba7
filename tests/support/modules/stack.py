"""A plain stack of layers, into which a test puts the part that it is about."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, CONTEXT, WIDTH, HEADS, HIDDEN, LAYERS = 50, 40, 24, 4, 36, 2
HEAD_SIZE = WIDTH // HEADS


def distances(x):
    """[queries, keys], for [..., tokens, features]."""
    positions = torch.arange(x.shape[-2], device=x.device)
    return positions[:, None] - positions


class Attention(nn.Module):
    """Causal attention. A subclass replaces `attend`, which takes [batch, heads, tokens, size]."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Mlp(nn.Sequential):
    def __init__(self, hidden=HIDDEN):
        super().__init__(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


class Stack(nn.Module):
    def __init__(self, mixer=Attention, mlp=Mlp, context=CONTEXT, layers=LAYERS):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(context, WIDTH)
        self.parts = nn.ModuleList(kind() for _ in range(layers) for kind in (mixer, mlp))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2 * layers + 1))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for norm, part in zip(self.norms, self.parts, strict=False):
            x = x + part(norm(x))
        return self.head(self.norms[-1](x))
