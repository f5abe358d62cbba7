"""The forward pass's operations in plain torch: differentiable, and the reference for the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.config import Activation, ModelConfig
from gptserve_model.transformer import forward
from gptserve_model.weights import Weights, with_derived

PLAIN_ATTENTION_TOKENS = 512  # beyond this, whole score matrices take too much memory
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


class Dropout(NamedTuple):
    """The share of values that is dropped in each place."""

    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


NO_DROPOUT = Dropout()


@dataclass
class TorchOps:
    """Runs whole sequences with no cache. A subclass adds one by replacing `mix` and `pick`."""

    config: ModelConfig
    weights: Mapping[str, Tensor]  # with the derived ones
    tokens: Tensor  # [..., tokens]
    positions: Tensor  # [tokens]
    dropout: Dropout = NO_DROPOUT
    _rotation_tables: tuple[Tensor, Tensor, Tensor] | None = field(default=None, init=False)

    def embed(self) -> Tensor:
        x = F.embedding(self.tokens, self.weights["embedding.weight"]) * self.config.embedding_scale
        if "positions.weight" in self.weights:
            x = x + self.weights["positions.weight"][self.positions]
        return F.dropout(x, self.dropout.embedding)

    def normalize(self, x: Tensor, norm: str) -> Tensor:
        weight, bias = self._parameters(norm)
        if self.config.norm == "layernorm":
            return F.layer_norm(x, weight.shape, weight, bias, self.config.norm_eps)
        x = F.rms_norm(x, weight.shape, weight, self.config.norm_eps)
        return x if bias is None else x + bias

    def project(self, x: Tensor, linear: str, norm: str | None, activate: bool = False) -> Tensor:
        y = F.linear(self.normalize(x, norm) if norm else x, *self._parameters(linear))
        if not activate:
            return y
        activation = ACTIVATIONS[self.config.activation]
        if self.config.gated:
            gate, up = y.chunk(2, dim=-1)
            return activation(gate) * up
        return activation(y)

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        config = self.config
        heads = qkv.unflatten(-1, (-1, config.head_size)).transpose(-3, -2)  # [..., heads, tokens, size]
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=-3)
        q, k = self._place(q, f"layers.{layer}.query_norm"), self._place(k, f"layers.{layer}.key_norm")
        return self.mix(q, k, v, layer).transpose(-3, -2).flatten(-2)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        """Causal attention over [..., heads, tokens, size]."""
        scale, dropout, tokens = self.config.score_scale, self.dropout.attention, q.shape[-2]
        group = self.config.heads // self.config.kv_heads
        if not (q.is_cpu and q.dtype == torch.bfloat16 and tokens <= PLAIN_ATTENTION_TOKENS):
            return F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=group > 1
            )
        # In bfloat16 on a CPU, torch's fused kernel trains several times slower than the plain formula.
        k, v = ((x.repeat_interleave(group, -3) if group > 1 else x).flatten(0, -3) for x in (k, v))
        mask = q.new_full((tokens, tokens), -torch.inf).triu(1)
        scores = torch.baddbmm(mask, q.flatten(0, -3), k.mT, alpha=scale)
        return (F.dropout(scores.softmax(-1), dropout) @ v).view(q.shape)

    def add_projection(self, x: Tensor, y: Tensor, linear: str) -> Tensor:
        return x + F.dropout(F.linear(y, *self._parameters(linear)), self.dropout.residual)

    def pick(self, x: Tensor) -> Tensor:
        return x

    def _parameters(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def _place(self, x: Tensor, norm: str) -> Tensor:
        """Normalise and rotate query or key heads, as far as the config asks."""
        if self.config.qk_norm:
            weight = self.weights[f"{norm}.weight"].to(x.dtype)
            x = F.rms_norm(x, weight.shape, weight, self.config.norm_eps)
        if self.config.positions == "rotary":
            cos, sin, quarter_turn = self._rotation(x.dtype)
            x = x.contiguous()
            x = torch.addcmul(x * cos, x @ quarter_turn, sin)
        return x

    def _rotation(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The matrix takes each pair (a, b) to (-b, a). It is exact, and faster than slicing."""
        if self._rotation_tables is None:
            cos, sin = self.weights["rotary"][self.positions].to(dtype).chunk(2, dim=-1)
            first, second = torch.eye(self.config.head_size, dtype=dtype, device=cos.device).chunk(2)
            self._rotation_tables = cos.repeat(1, 2), sin.repeat(1, 2), torch.cat([second, -first])
        return self._rotation_tables


def logits(config: ModelConfig, stored: Weights, tokens: Tensor) -> Tensor:
    """[batch, tokens] ids to [batch, tokens, vocabulary] logits."""
    positions = torch.arange(tokens.shape[-1], device=tokens.device)
    return forward(config, TorchOps(config, with_derived(config, stored), tokens, positions))
