"""Whole models, each in its own style. One whose forward gives more than logits has a `logits` method."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.modules.stack import CONTEXT, HEAD_SIZE, HEADS, HIDDEN, LAYERS, VOCABULARY, WIDTH, Mlp


class ClassicBlock(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out, self.mlp = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), Mlp()
        self.drop_weights, self.drop = nn.Dropout(0.2), nn.Dropout(0.3)
        self.register_buffer("seen", torch.ones(context, context).tril())

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.qkv(self.first_norm(x)).split(WIDTH, 2)
        q, k, v = (part.view(batch, length, HEADS, HEAD_SIZE).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1) / math.sqrt(HEAD_SIZE)).masked_fill(
            self.seen[:length, :length] == 0, -math.inf
        )
        mixed = self.drop_weights(F.softmax(scores, -1)) @ v
        x = x + self.drop(self.out(mixed.transpose(1, 2).contiguous().view(x.shape)))
        return x + self.drop(self.mlp(self.second_norm(x)))


class Classic(nn.Module):
    """Learned positions, a tied head, dropout, and a loss that it always computes."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(context, WIDTH)
        self.drop = nn.Dropout(0.1)
        self.blocks = nn.Sequential(*(ClassicBlock(context) for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        assert ids.max() < VOCABULARY
        x = self.drop(self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        logits = self.head(self.norm(self.blocks(x)))
        return logits, F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())

    def logits(self, ids):
        return self(ids)[0]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, HEAD_SIZE, bias=False) for _ in range(3))

    def forward(self, x):
        powers = torch.exp(self.query(x) @ self.key(x).mT * WIDTH**-0.5).tril()
        return powers / powers.sum(-1, keepdim=True) @ self.value(x)


class PerHead(nn.Module):
    """A module for each head, sinusoids, and a norm, a softmax and a GELU that are written out."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.heads = nn.ModuleList(nn.ModuleList(Head() for _ in range(HEADS)) for _ in range(LAYERS))
        self.ups = nn.ModuleList(nn.Linear(WIDTH, HIDDEN) for _ in range(LAYERS))
        self.downs = nn.ModuleList(nn.Linear(HIDDEN, WIDTH) for _ in range(LAYERS))
        self.gain, self.shift = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def norm(self, x):
        return self.gain * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5) + self.shift

    def forward(self, ids):
        angles = torch.arange(ids.shape[1])[:, None] / 100 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        waves = torch.zeros(ids.shape[1], WIDTH)
        waves[:, 0::2], waves[:, 1::2] = angles.sin(), angles.cos()
        x = self.tokens(ids) + waves
        for heads, up, down in zip(self.heads, self.ups, self.downs, strict=True):
            x += torch.cat([head(self.norm(x)) for head in heads], -1)
            h = up(self.norm(x))
            x += down(0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))))
        return self.head(self.norm(x))


class TorchEncoder(nn.Module):
    """torch's own layers, over [time, batch]. It keeps its mask, and gives log-probabilities."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.register_buffer("places", torch.randn(context, 1, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN)
        self.encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        self.head, self.mask = nn.Linear(WIDTH, VOCABULARY), None

    def forward(self, ids):
        if self.mask is None or len(self.mask) != len(ids):
            self.mask = torch.ones(len(ids), len(ids)).tril().log()
        return self.head(self.encoder(self.tokens(ids) * 2 + self.places[: len(ids)], self.mask)).log_softmax(
            -1
        )

    def logits(self, ids):
        return self(ids.T).transpose(0, 1)


class Einsums(nn.Module):
    """Bare parameters, with an axis for the layer and one for the head."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.embed, self.place = (nn.Parameter(torch.randn(rows, WIDTH)) for rows in (VOCABULARY, context))
        self.qkv = nn.Parameter(torch.zeros(LAYERS, 3, HEADS, WIDTH, HEAD_SIZE))
        self.out = nn.Parameter(torch.zeros(LAYERS, HEADS, HEAD_SIZE, WIDTH))
        self.unembed = nn.Parameter(torch.zeros(WIDTH, VOCABULARY))

    def forward(self, ids):
        x = self.embed[ids] + self.place[: ids.shape[1]]
        later = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool()
        for qkv, out in zip(self.qkv, self.out, strict=True):
            q, k, v = (torch.einsum("btd,hds->bths", x, matrix) for matrix in qkv)
            weights = torch.einsum("bqhs,bkhs->bhqk", q, k).div_(4).masked_fill_(later, -1e5).softmax(-1)
            x = x + torch.einsum("bqhs,hsd->bqd", torch.einsum("bkhs,bhqk->bqhs", v, weights), out)
        return x @ self.unembed


class OffsetNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * (
            1 + self.weight
        )


class RotaryBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = OffsetNorm(), OffsetNorm()
        self.query, self.out = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.key, self.value = (nn.Linear(WIDTH, WIDTH // 2, bias=False) for _ in range(2))
        self.gate_up, self.down = (
            nn.Linear(WIDTH, 2 * HIDDEN, bias=False),
            nn.Linear(HIDDEN, WIDTH, bias=False),
        )

    def forward(self, x, turns):
        h = self.first_norm(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        q, k = (
            torch.view_as_real(torch.view_as_complex(z.unflatten(-1, (-1, 2))) * turns).flatten(3)
            for z in (q, k)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class ComplexRotary(nn.Module):
    """Rotation by complex numbers, shared KV heads, gains of 1 + w, and a gated MLP."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(VOCABULARY, WIDTH), OffsetNorm()
        self.blocks = nn.ModuleList(RotaryBlock() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        angles = torch.outer(torch.arange(ids.shape[1]), 1000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, torch.polar(torch.ones_like(angles), angles))
        return self.head(self.norm(x))


def plain_norm(x):
    return F.rms_norm(x, x.shape[-1:])


class SpeedrunBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkvo = nn.Parameter(torch.zeros(4, WIDTH, WIDTH))
        self.values, self.gate = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(8, HEADS, bias=False)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.cos = self.sin = None

    def rotated(self, x):
        if self.cos is None or len(self.cos) != x.shape[1]:
            angles = torch.arange(x.shape[1])[:, None, None] * torch.tensor([1.0, 0.1])
            self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        a, b, rest = x.split([2, 2, HEAD_SIZE - 4], -1)
        return torch.cat([a * self.cos + b * self.sin, b * self.cos - a * self.sin, rest], -1)

    def forward(self, x, ids):
        h = plain_norm(x)
        q, k, v = (
            F.linear(h, self.qkvo[:3].flatten(0, 1).type_as(h)).unflatten(-1, (3 * HEADS, -1)).chunk(3, 2)
        )
        v = v + self.gate(h[..., :8]).sigmoid()[..., None] * self.values(ids).view_as(v)
        q, k, v = (z.transpose(1, 2) for z in (self.rotated(plain_norm(q)), self.rotated(plain_norm(k)), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.7)
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), self.qkvo[3])
        return x + self.down(self.up(plain_norm(x)).relu().square())


class Speedrun(nn.Module):
    """Hashed pairs of tokens, a smear, residual weights, value embeddings, and capped, padded logits."""

    def __init__(self, context=CONTEXT):
        super().__init__()
        self.tokens, self.pairs = nn.Embedding(64, WIDTH), nn.Embedding(98, WIDTH)
        self.smear, self.scalars = nn.Linear(8, 1, bias=False), nn.Parameter(torch.ones(LAYERS, 2))
        self.blocks = nn.ModuleList(SpeedrunBlock() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 64, bias=False)

    def forward(self, ids):
        hashes = torch.full_like(ids, 97)
        hashes[:, 1:] = ((2**61 - 1) * ids[:, 1:] ^ 1_000_003 * ids[:, :-1]) % 97
        x = plain_norm(self.tokens(ids)) + self.pairs(hashes)
        x = first = torch.cat([x[:, :1], x[:, 1:] + self.smear(x[:, 1:, :8]).sigmoid() * x[:, :-1]], 1)
        for block, (kept, added) in zip(self.blocks, self.scalars, strict=True):
            x = block(kept * x + added * first, ids)
        return 15 * torch.tanh(self.head(plain_norm(x))[..., :VOCABULARY] / 15)
