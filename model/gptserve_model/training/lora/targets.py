"""Reads from a graph which matrices get an adapter. They are those that peft calls "all-linear"."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import torch

from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import Route, View, matrices_of, views_of
from gptserve_model.training.parameters import reached_by_gradients


@dataclass(frozen=True)
class Targets:
    """The matrices of the layers, in the graph's order. Layers that share a matrix have it here once."""

    adapted: list[View]
    # Elements of these are also read another way, which a merged change would reach and training would not.
    entangled: list[View]


def targets_of(graph: Graph) -> Targets:
    """Every trained matrix before the final hidden state, but for the routers of experts."""
    layers = set(ancestors(graph.nodes, [graph.hidden])) - _routers(graph)
    matrices = dict.fromkeys(
        view
        for index in reached_by_gradients(graph)
        for view in matrices_of(graph.nodes[index])
        if index in layers and graph.tensors[view.name].trainable
    )
    other_uses = {
        view
        for index in ancestors(graph.nodes, [graph.logits, graph.hidden])
        for view in views_of(graph.nodes[index])
        if not (index in layers and view in matrices and view in matrices_of(graph.nodes[index]))
    }
    uses: dict[str, list[View]] = defaultdict(list)
    for view in (*matrices, *other_uses):
        uses[view.name].append(view)
    shared = set()
    for name in {view.name for view in matrices}:
        shared |= _overlapping(uses[name], math.prod(graph.tensors[name].shape))
    return Targets(
        adapted=[view for view in matrices if view not in shared],
        entangled=[view for view in matrices if view in shared],
    )


def _routers(graph: Graph) -> set[int]:
    """The linear layers whose results choose experts."""
    # The search ends at what a matrix is applied to. Beyond that lies the whole residual stream.
    seen = {node.inputs[0] for node in graph.nodes if matrices_of(node)}
    stack = [node.inputs[0] for node in graph.nodes if isinstance(node, Route)]
    routers = set()
    while stack:
        index = stack.pop()
        if index not in seen:
            seen.add(index)
            if matrices_of(graph.nodes[index]):
                routers.add(index)
            else:
                stack += graph.nodes[index].inputs
    return routers


def _overlapping(views: list[View], size: int) -> set[View]:
    """Those of a tensor's views that have an element twice, or one that another view has too."""
    if all(map(_is_dense, views)):  # This is the usual case, and needs no pass over the elements.
        spans = sorted((view.offset, view.offset + view.size) for view in views)
        if all(end <= start for (_, end), (start, _) in pairwise(spans)):
            return set()
    readers, elements = torch.zeros(size, dtype=torch.int32), torch.arange(size)
    for view in views:
        places = elements.as_strided(view.shape, view.strides, view.offset).flatten()
        readers.index_add_(0, places, torch.ones(len(places), dtype=torch.int32))
    return {view for view in views if readers.as_strided(view.shape, view.strides, view.offset).max() > 1}


def _is_dense(view: View) -> bool:
    """Whether it is one stretch of elements, with its axes in any order."""
    expected = 1
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
