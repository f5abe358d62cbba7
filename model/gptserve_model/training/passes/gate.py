"""SwiGLU with a gradient of its own, which keeps two of a layer's widest values and not three."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Elementwise, Linear, Select, Span


def find_gates(graph: Graph) -> dict[int, tuple[int, ...]]:
    """Each product that is a SwiGLU of linear layers, with the nodes that `SwiGlu` takes for it."""
    gates = {}
    for index, node in enumerate(graph.nodes):
        if isinstance(node, Elementwise) and node.function == "mul":
            for activated, up in (node.inputs, node.inputs[::-1]):
                activation = graph.nodes[activated]
                is_silu = isinstance(activation, Elementwise) and activation.function == "silu"
                if is_silu and (sources := _sources(graph, index, activation.inputs[0], up)):
                    gates[index] = sources
    return gates


def _sources(graph: Graph, product: int, gate: int, up: int) -> tuple[int, ...]:
    nodes, width = graph.nodes, graph.widths[product]
    if isinstance(nodes[gate], Linear) and isinstance(nodes[up], Linear):
        # With one input, both have the same rows, even if that input is the same for every token.
        alike = nodes[gate].inputs == nodes[up].inputs and graph.widths[gate] == graph.widths[up]
        return (gate, up) if alike else ()
    fused = nodes[gate].inputs[:1]
    halves = [Select(fused, (Span(0, start, width),)) for start in (0, width)]
    return fused if [nodes[gate], nodes[up]] == halves and graph.widths[fused[0]] == 2 * width else ()


class SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`, of two tensors or of the halves of one, whose gradient then needs no join."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        gate, up = _halves(inputs)
        activated = F.silu(gate)
        # In 16 bits the activation is small and the products are fast, so it is better kept than redone.
        is_kept = gate.is_cpu and gate.dtype.itemsize == 2
        ctx.save_for_backward(activated if is_kept else None, *inputs)
        return activated * up if is_kept else activated.mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        activated, *inputs = ctx.saved_tensors
        results = tuple(map(torch.empty_like, inputs))
        (gate, up), (of_gate, of_up) = _halves(inputs), _halves(results)
        if activated is None:
            activated = torch.ops.aten.silu.out(gate, out=of_up)
        torch.mul(activated, gradient, out=of_up)
        torch.ops.aten.silu_backward.grad_input(
            torch.mul(gradient, up, out=of_gate), gate, grad_input=of_gate
        )
        return results


def _halves(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if len(tensors) == 2 else tensors[0].chunk(2, dim=-1)
