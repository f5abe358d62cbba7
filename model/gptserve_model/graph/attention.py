"""Attention in torch, over [..., heads, tokens, size]. The queries are those of the last tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.graph.operations import Attention

PLAIN_ATTENTION_TOKENS = 512  # Beyond this, whole score matrices take too much memory.
QUERIES_AT_ONCE = 256  # With 32 heads and 8,192 keys, their scores take 270 MB.


@dataclass(frozen=True)
class AttentionLayer:
    """An attention node with its tensors."""

    node: Attention
    distance_bias: Tensor | None
    sinks: Tensor | None
    dropout: float

    @property
    def is_plain(self) -> bool:
        """Whether its scores are products under a mask, which is all that torch's fused kernels compute."""
        return self.node.soft_cap is None and self.distance_bias is None and self.sinks is None

    def hides(self, distances: Tensor) -> Tensor:
        """Which keys lie ahead of their query, or behind its window."""
        return (distances < 0) | (distances >= self.node.window) if self.node.window else distances < 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        node, queries, keys = self.node, q.shape[-2], k.shape[-2]
        if self.is_plain and queries == keys <= (node.window or keys):
            return self._attend_plainly(q, k, v)
        parts = []
        for start in range(0, queries, QUERIES_AT_ONCE):
            block = q[..., start : start + QUERIES_AT_ONCE, :]
            position = keys - queries + start
            seen = slice(max(0, position + 1 - (node.window or keys)), position + block.shape[-2])
            seen_keys = k[..., seen, :]
            parts.append(self.attend_at(block, seen_keys, v[..., seen, :], _consecutive(block, seen_keys)))
        return torch.cat(parts, dim=-2)

    def attend_at(self, q: Tensor, k: Tensor, v: Tensor, distances: Tensor) -> Tensor:
        """`distances` is how far each key lies before each query. A key at a negative one is hidden."""
        weights = F.dropout(self.weights(q, k, distances), self.dropout)
        return weights.to(v.dtype) @ self._for_each_head(v)

    def weights(self, q: Tensor, k: Tensor, distances: Tensor | None = None) -> Tensor:
        """The [..., heads, queries, keys] probabilities, in at least float32."""
        node = self.node
        distances = _consecutive(q, k) if distances is None else distances
        products = q @ self._for_each_head(k).mT
        scores = products.to(torch.promote_types(products.dtype, torch.float32)) * node.scale
        if node.soft_cap is not None:
            scores = node.soft_cap * torch.tanh(scores / node.soft_cap)
        if self.distance_bias is not None:
            scores = scores + self.distance_bias[:, distances.clamp(0, self.distance_bias.shape[1] - 1)]
        scores = scores.masked_fill(self.hides(distances), -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def attend_fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """A plain layer by torch's kernels. `mask` is added to the scores, and is causal by default."""
        # Without a batch axis, torch does not use its fused kernel, and holds every score.
        batched = q.ndim > 3
        q, k, v = (x if batched else x[None] for x in (q, k, v))
        attended = F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, dropout_p=self.dropout, is_causal=mask is None, scale=self.node.scale,
            enable_gqa=q.shape[-3] > k.shape[-3],
        )  # fmt: skip
        return attended if batched else attended[0]

    def attend_unfused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """A plain layer by two products. Heads that share their keys are more rows of the same product."""
        k, v = k.flatten(0, -3), v.flatten(0, -3)
        masks = mask.repeat(self.node.heads // self.node.kv_heads, 1)
        scores = torch.baddbmm(masks, q.reshape(len(k), len(masks), -1), k.mT, alpha=self.node.scale)
        return (F.dropout(scores.softmax(-1), self.dropout) @ v).view(*q.shape[:-1], -1)

    def _attend_plainly(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tokens = q.shape[-2]
        if fuses_well(q) or tokens > PLAIN_ATTENTION_TOKENS:
            return self.attend_fused(q, k, v)
        return self.attend_unfused(q, k, v, q.new_full((tokens, tokens), -torch.inf).triu(1))

    def _for_each_head(self, x: Tensor) -> Tensor:
        group = self.node.heads // self.node.kv_heads
        return x.repeat_interleave(group, -3) if group > 1 else x


def fuses_well(q: Tensor) -> bool:
    """In bfloat16 on a CPU, torch's fused kernel trains four times slower than the plain formula."""
    return not q.is_cpu or q.dtype != torch.bfloat16 or torch.compiler.is_compiling()


def _consecutive(q: Tensor, k: Tensor) -> Tensor:
    """The distances if the keys follow one another, and the queries are those of the last."""
    keys = torch.arange(k.shape[-2], device=q.device)
    return keys[len(keys) - q.shape[-2] :, None] - keys
