"""What the passes from graph to graph have in common."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.lowering.linears import AnyLinear, biases_of, outputs_of, with_weights
from gptserve.backends.lowering.tensors import TensorStore
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Node, matrices_of


def use_counts(graph: Graph) -> Counter[int]:
    """How often each node is read. One that is used once can be changed for its reader's sake.

    Embeddings read the final hidden state.
    """
    return Counter([graph.hidden, *(source for node in graph.nodes for source in node.inputs)])


def builder_for(graph: Graph, store: TensorStore) -> GraphBuilder:
    builder = GraphBuilder(graph.context)
    builder.tensors = store.specs  # The builder then knows each tensor as soon as the store defines it.
    return builder


def rewrite(graph: Graph, builder: GraphBuilder, add: Callable[[int, Node], int]) -> Graph:
    """Give `add` each node's old index and the node with its new inputs. It returns the new index."""
    moved: list[int] = []
    for index, node in enumerate(graph.nodes):
        moved.append(add(index, replace(node, inputs=tuple(moved[source] for source in node.inputs))))
    return builder.finish(moved[graph.logits], moved[graph.hidden])


def with_rows(node: AnyLinear, rows: NDArray[np.int64], store: TensorStore) -> AnyLinear:
    """The linear layer that gives only these outputs, in this order."""
    matrices = [store.rows(matrix, rows) for matrix in matrices_of(node)]
    biases = [store.new_vector(store.vector(bias)[torch.from_numpy(rows)]) for bias in biases_of(node)]
    return with_weights(node, matrices, biases)


def stacked(linears: Sequence[AnyLinear], store: TensorStore) -> AnyLinear:
    """One layer with the outputs of all of these, which have one input. It has biases, and whole tensors."""
    matrices = [store.stack(views) for views in zip(*map(matrices_of, linears), strict=True)]
    parts = [
        [store.vector(bias) for bias in biases_of(node)] or [torch.zeros(outputs_of(node))] * len(matrices)
        for node in linears
    ]
    biases = [store.new_vector(torch.cat(vectors)) for vectors in zip(*parts, strict=True)]
    return with_weights(linears[0], matrices, biases)
