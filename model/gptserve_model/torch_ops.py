"""The forward pass's operations in plain torch: differentiable, and the reference for the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.config import Activation, ModelConfig
from gptserve_model.transformer import forward
from gptserve_model.weights import Weights, with_derived

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


@dataclass
class TorchOps:
    """Runs whole sequences with no cache. A subclass adds one by replacing `mix` and `pick`."""

    config: ModelConfig
    weights: Weights  # with the derived ones
    tokens: Tensor  # [..., tokens]
    positions: Tensor  # [tokens]
    dropout: float = 0.0

    def embed(self) -> Tensor:
        x = F.embedding(self.tokens, self.weights["embedding.weight"]) * self.config.embedding_scale
        if "positions.weight" in self.weights:
            x = x + self.weights["positions.weight"][self.positions]
        return F.dropout(x, self.dropout)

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
        grouped = self.config.heads != self.config.kv_heads
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=self.config.score_scale, enable_gqa=grouped
        )

    def add_projection(self, x: Tensor, y: Tensor, linear: str) -> Tensor:
        return x + F.dropout(F.linear(y, *self._parameters(linear)), self.dropout)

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
            cos, sin = self.weights["rotary"][self.positions].to(x.dtype).chunk(2, dim=-1)
            first, second = x.chunk(2, dim=-1)
            x = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return x


def logits(config: ModelConfig, stored: Weights, tokens: Tensor, dropout: float = 0.0) -> Tensor:
    """[batch, tokens] ids to [batch, tokens, vocabulary] logits."""
    positions = torch.arange(tokens.shape[-1], device=tokens.device)
    return forward(config, TorchOps(config, with_derived(config, stored), tokens, positions, dropout))
