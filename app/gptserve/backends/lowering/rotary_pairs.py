"""Puts the pairs that a rotary embedding turns where a backend's attention wants them.

Attention gives the same result if the features of its queries and keys are permuted alike, and the
permutation costs nothing once it is in the rows of their matrices.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.lowering.rewriting import builder_for, rewrite, use_counts, with_rows
from gptserve.backends.lowering.tensors import TensorStore
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Attention, Linear, Node, Norm, Rotary, View

Order = NDArray[np.int64]


def arrange_rotary_pairs(graph: Graph, store: TensorStore, interleaved: bool) -> Graph:
    uses = use_counts(graph)
    orders: dict[int, Order] = {}
    for attention in graph.layers.values():
        orders |= _orders_for(graph, uses, attention, interleaved)
    if not orders:
        return graph
    builder = builder_for(graph, store)

    def permuted(view: View | None, order: Order) -> View | None:
        return view and store.new_vector(store.vector(view)[torch.from_numpy(_each_head(order, view.size))])

    def add(index: int, node: Node) -> int:
        if (order := orders.get(index)) is not None:
            if isinstance(node, Linear):
                node = with_rows(node, _each_head(order, node.matrix.rows), store)
            elif isinstance(node, Norm):
                node = replace(node, gain=permuted(node.gain, order), bias=permuted(node.bias, order))
            elif isinstance(node, Rotary):
                node = replace(node, interleaved=interleaved)
        return builder.add(node)

    return rewrite(graph, builder, add)


def _orders_for(
    graph: Graph, uses: Counter[int], attention: Attention, interleaved: bool
) -> dict[int, Order]:
    """The new order of a head's features in each node from the two linear layers to the attention."""
    head_size = graph.widths[attention.inputs[0]] // attention.heads
    path, turned = [], set()
    for index in attention.inputs[:2]:
        while True:
            node = graph.nodes[index]
            if uses[index] > 1:
                return {}
            path.append(index)
            if isinstance(node, Linear):
                break
            if isinstance(node, Rotary) and (node.head_size, node.interleaved) == (
                head_size,
                not interleaved,
            ):
                turned.add(node.table.columns)
            elif not (isinstance(node, Norm) and node.size % head_size == 0):
                return {}
            index = node.inputs[0]
    if len(turned) != 1:
        return {}
    (count,) = turned
    order = np.arange(head_size)
    order[:count] = np.arange(count).reshape((2, -1) if interleaved else (-1, 2)).T.flatten()
    return dict.fromkeys(path, order)


def _each_head(order: Order, width: int) -> Order:
    return np.arange(width).reshape(-1, len(order))[:, order].flatten()
