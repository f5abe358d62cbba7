"""Reads from a graph which tensors training changes, and what kind of parameter each one is."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import (
    Elementwise,
    ExpertLinear,
    Gather,
    IntegerProgram,
    Linear,
    Lookup,
    Node,
    Route,
    Select,
    View,
    matrices_of,
    views_of,
)
from gptserve_model.training.lora.adapter import Adapter


@dataclass(frozen=True)
class Parameters:
    """A graph's trained tensors, by name and in the graph's order."""

    names: list[str]
    decayed: set[str]  # These are matrices and embeddings, as opposed to gains and biases.
    # Each tensor that holds only the matrices of the layers, with every [outputs, inputs] matrix in it.
    layer_matrices: dict[str, list[View]]


def parameters_of(graph: Graph) -> Parameters:
    """A tensor is trained if it is trainable and a gradient reaches it."""
    before_head = set(ancestors(graph.nodes, [graph.hidden]))
    decayed: set[str] = set()
    parts: dict[str, list[View]] = defaultdict(list)
    other_uses: set[str] = set()
    for index in reached_by_gradients(graph):
        node = graph.nodes[index]
        matrices = matrices_of(node)
        decayed.update(view.name for view in ([node.table] if isinstance(node, Lookup) else matrices))
        for view in views_of(node):
            if index in before_head and view in matrices:
                parts[view.name] += _unfused(graph, index, view)
            else:
                other_uses.add(view.name)
    reached = other_uses | parts.keys()
    names = [name for name, spec in graph.tensors.items() if spec.trainable and name in reached]
    distinct = {name: list(dict.fromkeys(parts[name])) for name in names if name not in other_uses}
    layer_matrices = {
        name: views for name, views in distinct.items() if _tile(views, math.prod(graph.tensors[name].shape))
    }
    return Parameters(names, decayed, layer_matrices)


def parameters_of_adapter(adapter: Adapter) -> Parameters:
    """Each factor is a matrix of the layers. None is decayed, as in peft's usual recipes."""
    whole = {name: [View.whole(name, tuple(weight.shape))] for name, weight in adapter.weights.items()}
    names = [name for pair in adapter.pairs.values() for name in (pair.down, pair.up)]
    return Parameters(names, set(), {name: whole[name] for name in names})


def reached_by_gradients(graph: Graph) -> list[int]:
    reached = {graph.logits}
    for index in reversed(range(graph.logits + 1)):
        if index in reached:
            reached.update(_differentiable_inputs(graph.nodes[index]))
    return sorted(reached)


def _differentiable_inputs(node: Node) -> tuple[int, ...]:
    match node:
        case Lookup() | IntegerProgram() | Route() | Elementwise(function="equal" | "less"):
            return ()
        case Gather() | ExpertLinear():
            return node.inputs[:1]
        case Elementwise(function="where"):
            return node.inputs[1:]
    return node.inputs


def _unfused(graph: Graph, index: int, matrix: View) -> list[View]:
    """A linear layer whose result is only ever sliced, as into queries, keys and values, is several."""
    readers = [graph.nodes[reader] for reader in graph.readers[index]]
    spans = [node.spans[0] for node in readers if isinstance(node, Select) and len(node.spans) == 1]
    sliced = len(spans) == len(readers) and all(span.stride == 1 for span in spans)
    if not (sliced and isinstance(graph.nodes[index], Linear) and len(matrix.shape) == 2):
        return [matrix]
    parts = [
        replace(matrix, shape=(count, matrix.columns), offset=matrix.offset + start * matrix.strides[0])
        for start, count in sorted({(span.start, span.count) for span in spans})
    ]
    return parts if sum(part.size for part in parts) == matrix.size else [matrix]


def _tile(views: list[View], size: int) -> bool:
    """Whether each element of a tensor is in exactly one of the views."""
    if sum(view.size for view in views) != size:
        return False
    covered = torch.zeros(size, dtype=torch.bool)
    for view in views:
        covered.as_strided(view.shape, view.strides, view.offset).fill_(True)
    return bool(covered.all())
