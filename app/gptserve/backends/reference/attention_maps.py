"""Attention weights, which no fast kernel keeps. The interpreter computes them, outside the steps."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.graph.attention import AttentionLayer
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.weights import Converted, Readable


@dataclass(kw_only=True)
class _MapKeeper(Interpreter):
    """Keeps the weights of some heads in some attention nodes."""

    nodes: list[int]
    heads: list[int]
    maps: dict[int, Tensor] = field(default_factory=dict)

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if index in self.nodes:
            self.maps[index] = layer.weights(q, k)[self.heads]
        return super().attend(index, layer, q, k, v)


@torch.inference_mode()
def attention_maps(
    graph: Graph, tensors: Readable, tokens: list[int], layers: list[int], heads: list[int]
) -> NDArray[np.float32]:
    """[layer, head, query, key], in float32 on one CPU thread."""
    torch.set_num_threads(1)
    indices = list(graph.layers)
    nodes = [indices[layer] for layer in layers]
    weights = Converted(tensors, torch.float32, "cpu")
    keeper = _MapKeeper(graph, weights, torch.tensor(tokens), nodes=nodes, heads=heads)
    keeper.run(nodes)
    return torch.stack([keeper.maps[node] for node in nodes]).numpy()
