"""Attention weights, which no fast kernel keeps. Plain torch computes them, outside the engine's steps."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve.backends.interface import Runner
from gptserve_model.config import ModelConfig
from gptserve_model.torch_ops import TorchOps
from gptserve_model.transformer import forward
from gptserve_model.weights import Converted


class _LastLayerSeenError(Exception):
    """The last layer that is wanted has been seen."""


@dataclass(kw_only=True)
class _MapKeepingOps(TorchOps):
    layers: list[int]
    heads: list[int]
    maps: dict[int, Tensor] = field(default_factory=dict)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        if layer in self.layers:
            group = self.config.heads // self.config.kv_heads
            scores = q[self.heads] @ k[[head // group for head in self.heads]].mT * self.config.score_scale
            self.maps[layer] = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
        if layer == max(self.layers):
            raise _LastLayerSeenError
        return super().mix(q, k, v, layer)


@torch.inference_mode()
def attention_maps(
    config: ModelConfig, runner: Runner, tokens: list[int], layers: list[int], heads: list[int]
) -> NDArray[np.float32]:
    """[layer, head, query, key], in float32 on one CPU thread, from the weights that are being served."""
    torch.set_num_threads(1)
    weights = Converted(runner.read_back, torch.float32, "cpu")
    ops = _MapKeepingOps(
        config, weights, torch.tensor(tokens), torch.arange(len(tokens)), layers=layers, heads=heads
    )
    with suppress(_LastLayerSeenError):
        forward(config, ops)
    return torch.stack([ops.maps[layer] for layer in layers]).numpy()
