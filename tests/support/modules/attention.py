"""Ways to compute attention's weights."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.modules.stack import HEAD_SIZE, HEADS, WIDTH, Attention, distances

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])


class LateWindow(Attention):
    """It makes no mask until the sequence is longer than its window."""

    def __init__(self, window=33):
        super().__init__()
        self.window = window

    def attend(self, q, k, v):
        if q.shape[2] <= self.window:
            return super().attend(q, k, v)
        seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(1 - self.window)
        return F.scaled_dot_product_attention(q, k, v, seen)


class SoftCap(Attention):
    def attend(self, q, k, v):
        scores = 5 * torch.tanh(q @ k.mT * 0.3 / 5)
        return (scores - 1e4 * (distances(q) < 0)).softmax(-1) @ v


class Alibi(Attention):
    def attend(self, q, k, v):
        bias = -SLOPES[:, None, None] * distances(q)
        return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(distances(q) < 0, -math.inf))


class AlibiByKey(Attention):
    """Softmax ignores what a row shares, so a bias by the key's position alone is one by distance."""

    def attend(self, q, k, v):
        batch, _, length, _ = q.shape
        bias = (SLOPES[:, None, None] * torch.arange(length)).repeat(batch, 1, 1)
        scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=HEAD_SIZE**-0.5)
        scores += torch.full((length, length), torch.finfo(torch.float32).min).triu_(1)
        return torch.bmm(scores.softmax(-1), v.flatten(0, 1)).view(q.shape)


class Buckets(Attention):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(5, HEADS)

    def attend(self, q, k, v):
        buckets = distances(q).clamp(min=0).add(1).log2().long().clamp(max=4)
        scores = q @ k.mT + self.bias(buckets).permute(2, 0, 1)
        return scores.masked_fill(distances(q) < 0, -1e9).softmax(-1) @ v


class Sinks(Attention):
    def __init__(self):
        super().__init__()
        self.sinks = nn.Parameter(torch.randn(HEADS))

    def attend(self, q, k, v):
        scores = (q @ k.mT / 2).masked_fill(distances(q) < 0, -math.inf)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([sinks, scores], -1).softmax(-1)[..., 1:] @ v


class SoftmaxPlusOne(Attention):
    def attend(self, q, k, v):
        scores = (q @ k.mT / 3).masked_fill(distances(q) < 0, -math.inf)
        top = scores.max(-1, keepdim=True).values
        powers = torch.exp(scores - top)
        return powers / (powers.sum(-1, keepdim=True) + torch.exp(-top)) @ v


class DividedLast(Attention):
    """It mixes the values before it divides by the total, as fused kernels do."""

    def attend(self, q, k, v):
        scores = (q @ k.mT / 3).masked_fill(distances(q) < 0, -math.inf)
        powers = torch.exp(scores - scores.amax(-1, keepdim=True))
        return (powers @ v) / powers.sum(-1, keepdim=True)


class FoldedHeads(Attention):
    """One KV head, with the queries of all heads as the rows of one matrix."""

    def attend(self, q, k, v):
        batch, heads, length, size = q.shape
        scores = torch.bmm(q.transpose(1, 2).reshape(batch, -1, size), k[:, 0].mT).view(
            batch, length, heads, -1
        )
        weights = torch.where(distances(q)[:, None] >= 0, scores * 0.4, -math.inf).softmax(-1)
        return (
            torch.bmm(weights.view(batch, -1, length), v[:, 0]).view(batch, length, heads, -1).transpose(1, 2)
        )


class HeadTemperatures(Attention):
    def __init__(self):
        super().__init__()
        self.log_scales = nn.Parameter(torch.zeros(HEADS, 1, 1))

    def attend(self, q, k, v):
        scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.log_scales.exp()
        return scores.masked_fill(distances(q) < 0, -math.inf).softmax(-1) @ v


class Differential(Attention):
    """The difference of two softmaxes weights the values."""

    def __init__(self):
        super().__init__()
        self.balance = nn.Parameter(torch.tensor(0.5))

    def attend(self, q, k, v):
        weights = (q @ k.mT / 2).masked_fill(distances(q) < 0, -math.inf).softmax(-1).unflatten(1, (2, 2))
        difference = weights[:, :, 0] - self.balance * weights[:, :, 1]
        return (difference @ v[:, :2]).repeat(1, 2, 1, 1)


class Latent(nn.Module):
    """Keys and values come from a small shared vector, and values are narrower than keys."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, HEADS * 8, bias=False)
        self.down = nn.Linear(WIDTH, 10 + 2, bias=False)
        self.up = nn.Linear(10, HEADS * (6 + 5), bias=False)
        self.out = nn.Linear(HEADS * 5, WIDTH, bias=False)

    def forward(self, x):
        latent, shared = self.down(x).split([10, 2], -1)
        own, v = self.up(latent).unflatten(-1, (HEADS, -1)).split([6, 5], -1)
        k = own.new_empty(*own.shape[:-1], 8)
        k[..., :6], k[..., 6:] = own, shared[:, :, None]
        q, k, v = (each.transpose(1, 2) for each in (self.query(x).unflatten(-1, (HEADS, -1)), k, v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Multihead(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, attn_mask=distances(x) < 0)[0]


class ZeroKey(Multihead):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, add_zero_attn=True, **options)


class LearnedAndZeroKey(ZeroKey):
    def __init__(self):
        super().__init__(add_bias_kv=True)


class MemorySlots(Attention):
    """Learned keys and values come before the tokens', with a bias, and each head has a scale."""

    def __init__(self):
        super().__init__()
        self.memory = nn.Parameter(torch.randn(2, 1, HEADS, 3, HEAD_SIZE))
        self.bias = nn.Parameter(torch.zeros(HEADS, 1, 3))

    def attend(self, q, k, v):
        slots = self.memory.expand(-1, len(q), -1, -1, -1)
        k, v = torch.cat([slots[0], k], 2), torch.cat([slots[1], v], 2)
        bias = (-SLOPES[:, None, None] * distances(q)).masked_fill(distances(q) < 0, -math.inf)
        bias = torch.cat([self.bias.expand(-1, q.shape[2], -1), bias], -1)
        return (q @ k.mT * (0.2 + SLOPES[:, None, None]) + bias).softmax(-1) @ v


class SummedScores(Attention):
    """Each head's own product is added to one with a key that all heads share."""

    def attend(self, q, k, v):
        own = q[..., :4] @ k[..., :4].mT / 2
        shared = torch.einsum("bhqd,bkd->bhqk", q[..., 4:], k[:, 0, :, 4:]) * 0.7
        return (own + shared).masked_fill(distances(q) < 0, -math.inf).softmax(-1) @ v


class SummedSharedScores(Attention):
    """All heads share both keys, and the scores have the heads after the queries."""

    def attend(self, q, k, v):
        q = q.transpose(1, 2)
        scores = torch.einsum("bqhd,bkd->bqhk", q[..., :4], k[:, 0, :, :4])
        scores = scores + torch.einsum("bqhd,bkd->bqhk", q[..., 4:], k[:, 1, :, 4:])
        weights = scores.masked_fill(distances(q[:, :, 0])[:, None] < 0, -math.inf).softmax(-1)
        return torch.einsum("bqhk,bkd->bhqd", weights, v[:, 0])


class Flex(Attention):
    """It is not among the named modules, since running it imports torch's compiler."""

    def attend(self, q, k, v):
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        def near(batch, head, query, key):
            return (query >= key) & (query - key < 7)

        def biased(score, batch, head, query, key):
            return score - SLOPES[head] * (query - key)

        mask = create_block_mask(near, None, None, q.shape[2], q.shape[2], device="cpu")
        return flex_attention(q, k[:, :2], v[:, :2], biased, mask, enable_gqa=True)
